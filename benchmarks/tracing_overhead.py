"""What being ready to record costs while nothing observes, on a Communicator that does nothing."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from engine_overhead import IdlePlugin
from figure import Figure

import accel_plugins
from accel_plugins.bench.timing import time_calls
from accel_plugins.engine.supervision import tracing
from accel_plugins.launch import Rank, resolve_target, run_on_ranks


def measure() -> Iterator[Figure]:
    target = resolve_target("gloo", "cpu", 2)
    shipped, never = run_on_ranks("tracing_overhead:rank_main", (), target, timeout=600)[0]
    print(f"all_reduce: {shipped * 1e6:.2f} us, and {never * 1e6:.2f} us if it never looks for an observer")
    yield Figure("an idle all_reduce's time over one that can't be traced", shipped / never, at_most=1.03)


def rank_main(rank: Rank) -> list[float]:
    accel_plugins.register(IdlePlugin)
    run = partial(dist.all_reduce, torch.ones(1), group=dist.new_group(backend="idle"))
    checks = (tracing.is_active, bool)  # bool() is the cheapest way to say no
    samples: list[list[float]] = [[] for _ in checks]
    for _ in range(200):
        for check, seconds in zip(checks, samples, strict=True):
            tracing.is_active = check
            seconds += time_calls(run, lambda: None, iterations=5, calls_per_iteration=50)
    return [statistics.median(seconds) for seconds in samples]
