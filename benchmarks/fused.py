"""``symm_mem``'s fused operators on ``shm``, against the collective and the product one after the other."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from figure import KIB, MIB, Figure
from turns import Run, Times, show, time_in_turns

from accel_plugins.bench.calls import _all_gather, _reduce_scatter
from accel_plugins.launch import Rank, resolve_target, run_on_ranks

#: Of the square matrix that is gathered or scattered. The dimension that doesn't travel is a quarter as long.
SIZES = (16 * KIB, 4 * MIB, 16 * MIB)


def measure() -> Iterator[Figure]:
    times = run_on_ranks("fused:rank_main", (), resolve_target("shm", "cpu", 2), timeout=600)[0]
    for cell, ratio in show(times, ["unfused", "fused"]).items():
        yield Figure(f"the fused operator's speedup over the unfused pair ({cell})", ratio)


def rank_main(rank: Rank) -> Times:
    import torch.distributed._symmetric_memory  # noqa: F401

    return time_in_turns(SIZES, [partial(_calls, False), partial(_calls, True)], dist.barrier)


def _calls(is_fused: bool, output: torch.Tensor, input: torch.Tensor) -> dict[str, Run]:
    side, name = math.isqrt(len(input)), dist.group.WORLD.group_name
    shard, narrow = input.view(side, side)[: side // 2], input.view(-1, side // 4)[:side]
    up, down = torch.ones(side, side // 4), torch.ones(side // 4, side)

    def gather() -> torch.Tensor:
        _all_gather(whole := torch.empty(side, side), shard)
        return whole @ up

    def scatter() -> torch.Tensor:
        _reduce_scatter(own := torch.empty(side // 2, side), narrow @ down)
        return own

    if is_fused:
        gather = partial(torch.ops.symm_mem.fused_all_gather_matmul, shard, [up], 0, name)
        scatter = partial(torch.ops.symm_mem.fused_matmul_reduce_scatter, narrow, down, "sum", 0, name)
    return {"gather, multiply": gather, "multiply, scatter": scatter}
