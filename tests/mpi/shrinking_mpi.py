"""A case for ``--cases``, in which MPI's rank 1 becomes torch's rank 0."""

import torch
import torch.distributed as dist

from accel_plugins import Case


def cases(setting):
    yield Case(op="renumbered", run=go_on_alone, ends_group=True)


def go_on_alone(context):
    if dist.get_rank() == 1:
        dist.shrink_group([0])
        dist.all_reduce(value := torch.ones(1))
        assert (dist.get_rank(), value.item()) == (0, 1)
