"""Stands in for torch-ccl, which registers a creator of four arguments. Gloo moves the data."""

import torch.distributed as dist

dist.Backend.register_backend("ccl", dist.ProcessGroupGloo, False, ["xpu", "cpu"])
