"""Drives the ranks through the cells. When a backend fails, only its own rows are lost."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from accel_plugins.api.errors import SetupError
from accel_plugins.bench.plan import Cell, Repeats
from accel_plugins.bench.results import Report, Result
from accel_plugins.launch import RankFailure, Ranks, Target, resolve_target, values
from accel_plugins.launch.process import START_SECONDS
from accel_plugins.support.units import format_size

_TIMING, _NCCL_TIMING = "accel_plugins.bench.timing", "accel_plugins.bench.nccl_timing"
# An input, an output, and room for the backend's own copies of them.
_BUFFERS_PER_RANK = 4


def resolve_backends(
    backends: Sequence[str],
    device_type: str | None,
    world_size: int | None,
    imports: Sequence[str] = (),
    share_devices: bool = False,
) -> tuple[Target, list[str]]:
    """Return the ranks that can run all these backends side by side, and the backends' names."""
    resolve = partial(resolve_target, imports=imports, share_devices=share_devices, default_world_size=2)
    first = resolve(backends[0] if backends else None, device_type, world_size)
    targets = [first, *(resolve(name, first.device_type, first.world_size) for name in backends[1:])]
    environment = {name: value for target in targets for name, value in target.environment.items()}
    return replace(first, environment=environment), list(dict.fromkeys(target.backend for target in targets))


def require_memory(target: Target, cells: Sequence[Cell]) -> None:
    """Refuse sizes at which the kernel would kill a rank, or something else on this host."""
    ranks_here = target.world_size if target.placement is None else 1
    largest = max(cell.size for cell in cells)
    needed = largest * _BUFFERS_PER_RANK * ranks_here
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise SetupError(
            f"buffers of {format_size(largest)} need about {format_size(needed)} of host memory, and this "
            f"host has {format_size(memory)}. Lower --maxbytes."
        )


class Runner:
    """Measures cells on the ranks, each within ``timeout`` seconds, and collects them in ``report``."""

    def __init__(
        self, ranks: Ranks, backends: Sequence[str], timeout: float, nccl_tests: bool = False
    ) -> None:
        self._ranks = ranks
        self._backends = list(backends)
        self._timeout = timeout
        self._connected: list[str] = []
        ranks.start(group_timeout=None)
        described = values(ranks.call(f"{_TIMING}:describe", timeout=max(timeout, 60)))
        hosts = [host for host, _ in described]
        self.report = Report(ranks.target.device_type, described[0][1], hosts, [], nccl_tests)

    def run(self, cells: Sequence[Cell], repeats: Repeats) -> Iterator[list[Result]]:
        """Yield each cell's results and add them to the report. A failure rules out larger sizes."""
        failed = set()
        for cell in cells:
            series = replace(cell, size=0, count=0)
            if backends := [backend for backend in self._backends if (backend, series) not in failed]:
                results = self._measure(cell, backends, repeats)
                failed |= {(result.backend, series) for result in results if result.error}
                self.report.results.extend(results)
                yield results
            if self._ranks.lost:
                return

    def _measure(self, cell: Cell, backends: list[str], repeats: Repeats) -> list[Result]:
        timing = _NCCL_TIMING if repeats.nccl_tests else _TIMING
        try:
            self._connect(backends)
            by_rank = values(self._ranks.call(f"{timing}:measure", cell, repeats, timeout=self._timeout))
        except RankFailure as failure:
            self._ranks.kill()
            if len(backends) == 1 or self._ranks.lost:
                error = _causes(failure) + " (--in-process ends the run here)" * self._ranks.lost
                return [Result(backend, cell, self.report.world_size, error=error) for backend in backends]
            alone = [result for backend in backends for result in self._measure(cell, [backend], repeats)]
            if any(result.error for result in alone):
                return alone
            return [replace(result, error=f"only beside the others: {_causes(failure)}") for result in alone]
        if repeats.nccl_tests:
            return [Result.of_means(backends[0], cell, by_rank, repeats.nccl_tests.average)]
        results = []
        for backend, outcomes in zip(backends, zip(*by_rank, strict=True), strict=True):
            wrong = sum(wrong for _, wrong in outcomes) if repeats.checks else None
            results.append(Result.of_samples(backend, cell, [seconds for seconds, _ in outcomes], wrong))
        return results

    def _connect(self, backends: list[str]) -> None:
        if self._ranks.running and self._connected == backends:
            return
        if self._connected or not self._ranks.running:
            self._ranks.start(group_timeout=None)
        self._connected = backends
        # The first group of a backend may have to compile its bridge, which is no part of a cell's time.
        seconds = max(self._timeout, START_SECONDS)
        values(self._ranks.call(f"{_TIMING}:connect", backends, 2 * seconds, timeout=seconds))


def _causes(failure: RankFailure) -> str:
    """Name the ranks that died, or else those that raised or hung. Ranks that failed alike share a line."""
    for status in ("died", "raised", "hung"):
        stories: dict[str, list[str]] = {}
        for reply in failure.replies:
            if reply.status == status:
                stories.setdefault(reply.summary, []).append(str(reply.rank))
        if stories:
            break
    return "; ".join(f"rank {', '.join(ranks)} {summary}" for summary, ranks in stories.items())
