"""What a rank does: it joins a group of each backend, and times calls on them in turns."""

from __future__ import annotations

import gc
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from accel_plugins.api.plugin import NativePlugin
from accel_plugins.bench.calls import TimedCall
from accel_plugins.bench.plan import Cell, Repeats
from accel_plugins.launch.target import backend_plugin
from accel_plugins.support import synchronizing

if TYPE_CHECKING:
    from accel_plugins.launch import Rank

#: Backends take this many turns each, so that a disturbance of the machine hits them alike.
TURNS = 5


def describe(rank: Rank) -> tuple[str, str]:
    return socket.gethostname(), str(torch.__version__)


def connect(rank: Rank, backends: Sequence[str], timeout_seconds: float) -> None:
    timeout = timedelta(seconds=timeout_seconds)
    groups = rank.state["groups"] = []
    for backend in backends:
        if isinstance(plugin := backend_plugin(backend, rank.device.type), NativePlugin):
            plugin.load()
        if groups:
            groups.append(dist.new_group(backend=backend, timeout=timeout))
        else:
            rank.init_process_group(backend=backend, timeout=timeout)
            groups.append(dist.group.WORLD)
        # NCCL needs every rank in a group's first call, and a pair's exchange has only two.
        dist.barrier(groups[-1])


def measure(rank: Rank, cell: Cell, repeats: Repeats) -> list[tuple[list[float], int]]:
    """Return, for each backend, the seconds of each iteration and the number of wrong elements."""
    groups = rank.state["groups"]
    if cell.pair and rank.rank not in cell.pair:
        return [([], 0) for _ in groups]
    call = TimedCall(cell, rank.rank, rank.world_size, rank.device)
    runs = [call.bind(group) for group in groups]
    synchronize = synchronizer(rank.device)
    for run in runs:
        for _ in range(repeats.warmup):
            run()
        synchronize()
    samples: list[list[float]] = [[] for _ in groups]
    for turn in range(TURNS):
        iterations = len(range(turn, repeats.iterations, TURNS))
        for group, run, seconds in zip(groups, runs, samples, strict=True):
            if not cell.pair:
                dist.barrier(group)
            # The first time is dropped: that call waits for ranks that left the barrier late.
            seconds += time_calls(run, synchronize, 1 + iterations, repeats.calls_per_iteration)[1:]
    wrong = [sum(call.check(run, seed) for seed in range(1, repeats.checks + 1)) for run in runs]
    return list(zip(samples, wrong, strict=True))


def time_calls(
    run: Callable[[], object], synchronize: Callable[[], object], iterations: int, calls_per_iteration: int
) -> list[float]:
    """Return the seconds that one call took, in each iteration."""
    calls = range(calls_per_iteration)
    seconds = []
    gc.disable()
    try:
        for _ in range(iterations):
            start = time.perf_counter()
            for _ in calls:
                run()
            synchronize()
            seconds.append((time.perf_counter() - start) / calls_per_iteration)
    finally:
        gc.enable()
    return seconds


def synchronizer(device: torch.device) -> Callable[[], object]:
    return partial(synchronizing.synchronize, device)
