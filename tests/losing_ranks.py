"""What the tests of recovery share."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

from toy_backends import store

#: Only a liveness probe can end these tests in time.
NEVER = {"group_timeout": 3600, "timeout": 90}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def meet(name, rank, ranks):
    """Wait for these ranks, without the backend."""
    store().set(f"{name}{rank}", "")
    store().wait([f"{name}{each}" for each in ranks])


def gathered(value, group=None, device="cpu"):
    values = torch.empty(dist.get_world_size(group), device=device)
    dist.all_gather(list(values.chunk(len(values))), torch.full([1], float(value), device=device), group)
    return values.tolist()


def expect_failure(group=None):
    with pytest.raises(dist.DistBackendError):
        while True:
            dist.barrier(group)
