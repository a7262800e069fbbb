"""Judges a run: wrong values, figures below the user's limits, and unusually slow links."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from accel_plugins.api.errors import SetupError
from accel_plugins.bench.plan import Cell
from accel_plugins.bench.results import Report, Result

#: A link is slow when it has less than this share of the bandwidth of a good one.
SLOW_LINK = 0.5


def faults(report: Report) -> Iterator[str]:
    for result in report.results:
        if result.error:
            yield f"{result.backend}: {result.cell} failed: {result.error}"
        elif result.wrong:
            yield f"{result.backend}: {result.cell} gave {result.wrong} wrong element(s)"


def below_floor(report: Report, min_busbw: float) -> Iterator[str]:
    """Hold each collective to the floor at its largest size: small ones measure latency, not bandwidth."""
    moving_data = [result for result in _timed(report) if result.cell.size]
    largest: dict[tuple[str, str], int] = defaultdict(int)
    for result in moving_data:
        kind = result.cell.collective, result.cell.dtype
        largest[kind] = max(largest[kind], result.cell.size)
    for result in moving_data:
        if (
            result.cell.size == largest[result.cell.collective, result.cell.dtype]
            and result.busbw < min_busbw
        ):
            yield f"{result.backend}: {result.cell} reached {result.busbw:.3g} GB/s, below {min_busbw:g}"


def require_comparable(
    baseline: Report,
    device: str,
    world_size: int,
    backends: Sequence[str],
    cells: Sequence[Cell],
    nccl_tests: bool = False,
) -> None:
    """Refuse a baseline that lacks some of this run's rows, since those would pass unchecked."""
    if baseline.nccl_tests != nccl_tests:
        how = "with" if baseline.nccl_tests else "without"
        raise SetupError(f"the baseline has times taken {how} --nccl-tests. Run {how} it too.")
    if (baseline.device, baseline.world_size) != (device, world_size):
        raise SetupError(
            f"the baseline has {baseline.world_size} rank(s) on {baseline.device}, and this run has "
            f"{world_size} on {device}. Use the same --world-size and --device."
        )
    for backend in backends:
        known = {result.cell for result in _timed(baseline) if result.backend == backend}
        if missing := [cell for cell in cells if cell not in known]:
            raise SetupError(
                f"the baseline has no time for {len(missing)} of {backend}'s rows, such as {missing[0]}. "
                "Use the backend, collectives, sizes and types that it was written with."
            )


def behind_baseline(report: Report, baseline: Report, tolerance_percent: float) -> Iterator[str]:
    before = {(result.backend, result.cell): result.time_us for result in _timed(baseline)}
    for result in _timed(report):
        earlier = before[result.backend, result.cell]
        if result.time_us > earlier * (1 + tolerance_percent / 100):
            yield (
                f"{result.backend}: {result.cell} took {result.time_us:.1f} us, "
                f"{result.time_us / earlier:.2f}x the baseline's {earlier:.1f}"
            )


def slow_links(report: Report) -> Iterator[str]:
    """Compare links inside a host with each other, and links between hosts with each other."""
    kinds: dict[tuple[str, bool], dict[tuple[int, int], float]] = defaultdict(dict)
    for result in _timed(report):
        if pair := result.cell.pair:
            kinds[result.backend, report.hosts[pair[0]] == report.hosts[pair[1]]][pair] = result.busbw
    for (backend, _), links in kinds.items():
        # The upper quartile stays high when every link of one rank is slow.
        good = sorted(links.values())[3 * len(links) // 4]
        slow = [pair for pair, busbw in links.items() if busbw < SLOW_LINK * good]
        for pair in slow:
            ends = " and ".join(f"rank {rank} ({report.hosts[rank]})" for rank in pair)
            yield f"{backend}: slow link between {ends}: {links[pair]:.3g} GB/s where others reach {good:.3g}"
        if len(slow) > 1:
            for rank in set.intersection(*map(set, slow)):
                yield f"{backend}: all of these slow links end at rank {rank} ({report.hosts[rank]})"


def _timed(report: Report) -> list[Result]:
    return [result for result in report.results if not result.error]
