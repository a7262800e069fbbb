"""``shm`` reading its peers' tensors, against the same through its buffers, taking turns in two ranks."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from statistics import geometric_mean, median

import torch
import torch.distributed as dist
from figure import MIB, Figure

from accel_plugins.launch import Rank, resolve_target, run_on_ranks
from accel_plugins.units import format_size

SIZES = (MIB, 4 * MIB, 16 * MIB, 64 * MIB)
TURNS = 11


def measure() -> Iterator[Figure]:
    ranks = run_on_ranks("one_copy:rank_main", (), resolve_target("shm", "cpu", 2), timeout=600)
    print(f"{'microseconds':28}{'buffers':>10}{'one copy':>10}  speedup")
    speedups = {}
    for cell in ranks[0]:
        # A call takes as long as its slowest rank.
        buffers, one_copy = (median(map(max, *(each[cell][way] for each in ranks))) for way in range(2))
        speedups[cell] = buffers / one_copy
        print(f"{cell:28}{buffers * 1e6:10.0f}{one_copy * 1e6:10.0f}{speedups[cell]:9.2f}")
    yield Figure("one copy's speedup over shm's buffers, mean", geometric_mean(speedups.values()), at_least=1)
    worst = min(speedups, key=speedups.__getitem__)
    yield Figure(f"one copy's speedup over shm's buffers, worst cell ({worst})", speedups[worst])


def rank_main(rank: Rank) -> dict[str, list[list[float]]]:
    groups, samples = [], {}
    for setting in "01":
        os.environ["ACCEL_PLUGINS_SHM_ONE_COPY"] = setting
        groups.append(dist.new_group())
        for call in calls(torch.ones(2), 1 - rank.rank).values():  # connects it while the variable holds
            call(groups[-1])
    for size in SIZES:
        for name, call in calls(input := torch.empty(size // 4), 1 - rank.rank).items():
            ways = samples[f"{name} {format_size(size)}"] = [[], []]
            for _ in range(TURNS):
                for group, seconds in zip(groups, ways, strict=True):
                    input.fill_(1)  # or else it would stay in its reader's cache
                    dist.barrier()
                    start = time.perf_counter()
                    call(group)
                    seconds.append(time.perf_counter() - start)
    return samples


def calls(input: torch.Tensor, peer: int) -> dict[str, Callable[[dist.ProcessGroup], object]]:
    output, half = torch.zeros_like(input), len(input) // 2

    def exchange(group: dist.ProcessGroup) -> None:
        batch = [dist.P2POp(dist.isend, input, peer, group), dist.P2POp(dist.irecv, output, peer, group)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    return {
        "all_reduce": lambda group: dist.all_reduce(input, group=group),
        "all_gather": lambda group: dist.all_gather_into_tensor(output, input[:half], group),
        "reduce_scatter": lambda group: dist.reduce_scatter_tensor(output[:half], input, group=group),
        "all_to_all": lambda group: dist.all_to_all_single(output, input, group=group),
        "broadcast": lambda group: dist.broadcast(input, 0, group),
        "batch_isend_irecv": exchange,
    }
