"""What the engine adds to a blocking all_reduce, on a Communicator that does nothing."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers torch's `fake`
from figure import Figure

import accel_plugins
from accel_plugins.bench.timing import time_calls
from accel_plugins.bridge.backend import wrap
from accel_plugins.bridge.release import bridge_name
from accel_plugins.launch import Rank, resolve_target, run_on_ranks


class Idle(accel_plugins.Communicator):
    def transfer(self, sends: Any, recvs: Any) -> None:
        pass

    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        pass

    def abort(self) -> None:
        pass


class IdlePlugin(accel_plugins.Plugin):
    name = "idle"
    device_type = "cpu"
    communicator = Idle
    capabilities = accel_plugins.Capabilities(ops={"all_reduce": accel_plugins.Support()}, abort=True)


class Finished(dist.Work):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


class Bare:
    """The least that can stand behind the bridge."""

    name = "bare"
    supports_coalescing = supports_splitting = False

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self._finished = Finished()

    def allreduce(self, tensors: Any, options: Any) -> dist.Work:
        return self._finished

    def _get_sequence_number_for_group(self) -> int:
        return 0

    def shutdown(self) -> None:
        pass


def measure() -> Iterator[Figure]:
    times = run_on_ranks("engine_overhead:rank_main", (), resolve_target("gloo", "cpu", 2), timeout=600)[0]
    print(
        f"{bridge_name()} bridge:", ", ".join(f"{name} {time * 1e6:.1f} us" for name, time in times.items())
    )
    yield Figure(
        "an idle Communicator's time over the bare bridge's", times["idle"] / times["bare"], at_most=2
    )


def rank_main(rank: Rank) -> dict[str, float]:
    original = vars(dist.ProcessGroup)["allreduce"]
    accel_plugins.register(IdlePlugin)
    dist.Backend.register_backend("bare", lambda *arguments: wrap(Bare(*arguments)), devices=["cpu"])
    groups = {name: dist.new_group(backend=name) for name in ("fake", "bare", "idle")}
    # The Python bridge wraps this method for every group. That is the SDK's cost, so the others go without.
    patched = vars(dist.ProcessGroup)["allreduce"]
    samples: dict[str, list[float]] = {name: [] for name in groups}
    for _ in range(20):
        for name, group in groups.items():
            dist.ProcessGroup.allreduce = patched if name == "idle" else original
            run = partial(dist.all_reduce, torch.ones(1), group=group)
            samples[name] += time_calls(run, lambda: None, iterations=20, calls_per_iteration=50)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
