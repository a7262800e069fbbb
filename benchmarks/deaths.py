"""How long a survivor with 100 used groups takes to raise, once its peer is killed."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from figure import Figure

from accel_plugins.launch import Rank, Ranks, resolve_target

GROUPS, RECORDS = 100, 2000


def measure() -> Iterator[Figure]:
    for backend in ("shm", "relay", "simccl"):
        with Ranks(resolve_target(backend, None, 2)) as ranks:
            ranks.start()
            seconds = ranks.call("deaths:rank_main", timeout=900, grace=60)[0].value
        yield Figure(f"{backend}, from a kill to the last error of {GROUPS} groups", seconds, " s", at_most=2)


def rank_main(rank: Rank) -> float:
    groups, tensor = [dist.new_group() for _ in range(GROUPS)], torch.ones(1, device=rank.device)
    for group in groups:
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
        for _ in range(RECORDS // 2):  # fills the flight recorder, as any real job does, without the peer
            group.send([tensor], rank.rank, 0), group.recv([tensor], rank.rank, 0)
    dist.barrier()
    if rank.rank == 1:
        rank.store.set("death", str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    for group in groups:
        try:
            dist.barrier(group)
        except dist.DistBackendError:
            continue
        raise AssertionError("a barrier ended without its peer")
    return time.monotonic() - float(rank.store.get("death"))
