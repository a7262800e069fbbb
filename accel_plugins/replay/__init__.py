"""Replays a job's communication from its traces: ``reading``, then ``plan``, then ``player`` in each rank.

Only ``player`` and ``values`` import torch.
"""
