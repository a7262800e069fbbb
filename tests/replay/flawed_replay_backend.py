"""Imported into the ranks: gloo, but for one wrong element in each rank's second all_reduce."""

import itertools

import torch.distributed as dist

_all_reduce = dist.all_reduce
_calls = itertools.count(1)


def all_reduce(tensor, *, async_op, **options):
    _all_reduce(tensor, **options)
    tensor[3] += next(_calls) == 2


dist.all_reduce = all_reduce
