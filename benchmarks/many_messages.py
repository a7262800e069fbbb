"""The receiver's processor time for N outstanding messages, whose tags arrive in the reverse order."""

from __future__ import annotations

import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from figure import Figure

from accel_plugins.launch import Rank, resolve_target, run_on_ranks


def measure() -> Iterator[Figure]:
    for backend in ("shm", "relay"):
        target = resolve_target(backend, "cpu", 2)
        few, many = (
            run_on_ranks("many_messages:rank_main", (count,), target, timeout=600)[0] / count
            for count in (10_000, 100_000)
        )
        print(
            f"{backend}: {few * 1e6:.0f} us for each of 10,000 messages, {many * 1e6:.0f} us for each of 100,000"
        )
        yield Figure(
            f"{backend}'s time for each of 100,000 messages over each of 10,000", many / few, at_most=1.5
        )


def rank_main(rank: Rank, count: int) -> float:
    values, start = torch.arange(count) * rank.rank, time.process_time()
    if rank.rank == 0:
        works = [dist.irecv(values[tag : tag + 1], 1, tag=tag) for tag in range(count)]
    dist.barrier()
    if rank.rank == 1:
        works = [dist.isend(values[tag : tag + 1], 0, tag=tag) for tag in reversed(range(count))]
    for work in works:
        work.wait()
    assert torch.equal(values, torch.arange(count))
    return time.process_time() - start
