"""Gives sim the gaps of devices that can't be installed."""

import os

import torch

_view_as_real, _neg_view = torch.view_as_real, torch._neg_view
torch.view_as_real = lambda tensor: _view_as_real(tensor) if tensor.is_cpu else _view_as_real(tensor).clone()
torch._neg_view = lambda tensor: _neg_view(tensor) if tensor.is_cpu else os.abort()
del torch.sim.Stream, torch.sim.synchronize
