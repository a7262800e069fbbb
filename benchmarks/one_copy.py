"""``shm`` reading its peers' tensors, against the same through its buffers, taking turns in two ranks."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from figure import MIB, Figure
from turns import Times, mean, seven_calls, show, time_in_turns

from accel_plugins.launch import Rank, resolve_target, run_on_ranks

SIZES = (MIB, 4 * MIB, 16 * MIB, 64 * MIB)


def measure() -> Iterator[Figure]:
    times = run_on_ranks("one_copy:rank_main", (), resolve_target("shm", "cpu", 2), timeout=600)[0]
    ratios = show(times, ["buffers", "one copy"])
    yield Figure("one copy's speedup over shm's buffers, mean", mean(ratios), at_least=1)
    worst = min(ratios, key=ratios.__getitem__)
    yield Figure(f"one copy's speedup over shm's buffers, worst cell ({worst})", ratios[worst])


def rank_main(rank: Rank) -> Times:
    groups = []
    for setting in "01":
        os.environ["ACCEL_PLUGINS_SHM_ONE_COPY"] = setting
        groups.append(dist.new_group())
        for call in seven_calls(groups[-1], torch.ones(2), torch.ones(2)).values():
            call()  # connects it while the variable holds
    return time_in_turns(SIZES, [partial(seven_calls, group) for group in groups], dist.barrier)
