"""Stands in for the wrappers of core/torch_overwrites.py, which lack the newer parameters that they claim."""

import functools
from datetime import timedelta

import torch.distributed as dist

_init, _new, _TIMEOUT = dist.init_process_group, dist.new_group, timedelta(minutes=30)


@functools.wraps(_init)
def init_process_group(
    backend,
    init_method=None,
    timeout=_TIMEOUT,
    world_size=-1,
    rank=-1,
    store=None,
    group_name="",
    pg_options=None,
):
    return _init(backend, init_method, timeout, world_size, rank, store, group_name, pg_options)


@functools.wraps(_new)
def new_group(ranks=None, timeout=_TIMEOUT, backend=None, pg_options=None):
    return _new(ranks, timeout, backend, pg_options)
