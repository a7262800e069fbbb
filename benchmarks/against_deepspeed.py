"""``shm``'s all_reduce against DeepSpeed's through shared memory, taking turns in the same two processes."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from figure import KIB, MIB, Figure
from turns import Times, show, time_in_turns

from accel_plugins import SetupError
from accel_plugins.launch import Rank, resolve_target, run_on_ranks

SIZES = (64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB)


def measure() -> Iterator[Figure]:
    if not importlib.util.find_spec("deepspeed"):
        raise SetupError("it needs `pip install deepspeed ninja`.")
    times = run_on_ranks("against_deepspeed:rank_main", (), resolve_target("shm", "cpu", 2), timeout=900)[0]
    for index, name in enumerate(("deepspeed.comm's", "DeepSpeed's bare operator's"), 1):
        ratios = show(
            {cell: [seconds[0], seconds[index]] for cell, seconds in times.items()}, ["shm", "DeepSpeed"]
        )
        worst = max(ratios, key=ratios.__getitem__)
        yield Figure(f"shm's time over {name}, worst cell ({worst})", ratios[worst], at_most=1)


def rank_main(rank: Rank) -> Times:
    os.environ.update(LOCAL_SIZE="2", DS_ACCELERATOR="cpu")
    import deepspeed

    deepspeed.init_distributed("gloo")
    functions = (
        dist.all_reduce,
        deepspeed.comm.inference_all_reduce,
        torch.ops.deepspeed.inference_all_reduce_,
    )
    for function in functions:
        function(ones := torch.ones(1000))
        assert ones.unique().tolist() == [2]
    sides = [
        lambda output, input, function=function: {"all_reduce": partial(function, input)}
        for function in functions
    ]
    return time_in_turns(SIZES, sides, dist.barrier)
