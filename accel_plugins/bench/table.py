"""Prints results with a row for each backend. Lines that hold no figures start with ``#``."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Sequence

from accel_plugins.bench.plan import Repeats
from accel_plugins.bench.results import Report, Result, speedups

_COLUMNS = {
    "size": "(B)",
    "count": "(elements)",
    "type": "",
    "redop": "",
    "root": "",
    "backend": "",
    "time": "(us)",
    "p99": "(us)",
    "algbw": "(GB/s)",
    "busbw": "(GB/s)",
    "#wrong": "",
}
_WIDTHS = (11, 11, 9, 6, 5, 9, 11, 11, 8, 8, 7, 8)


def lines(
    report: Report, cells: Iterable[Sequence[Result]], backends: Sequence[str], repeats: Repeats
) -> Iterator[str]:
    """Format each cell's results as they arrive, and then sum up the ``report`` that they went into."""
    hosts = len(set(report.hosts))
    yield f"# {report.world_size} rank(s) on {report.device}, {hosts} host(s), torch {report.torch}"
    yield f"# time is the median of {repeats.iterations} iterations, each as long as its slowest rank"
    collective = None
    for results in cells:
        cell = results[0].cell
        if cell.collective != collective:
            collective = cell.collective
            yield _heading(collective, backends, pairs=bool(cell.pair))
        yield from _rows(results, backends)
    yield from _summary(report)


def _heading(collective: str, backends: Sequence[str], *, pairs: bool) -> str:
    columns = {"pair" if pairs and name == "root" else name: unit for name, unit in _COLUMNS.items()}
    if len(backends) > 1:
        columns["speedup"] = "(x)"
    return f"#\n# {collective}\n#{_line(list(columns))[1:]}\n#{_line(list(columns.values()))[1:]}"


def _rows(results: Sequence[Result], backends: Sequence[str]) -> Iterator[str]:
    """Format one cell's results. Each speedup is against the first of ``backends``."""
    for result in results:
        cell = result.cell
        root = "-".join(map(str, cell.pair)) if cell.pair else -1 if cell.root is None else cell.root
        call = [cell.size, cell.count, cell.dtype, cell.reduce_op or "none", root, result.backend]
        if result.error:
            yield f"#{_line(call)[1:]}  failed"
            continue
        figures = [
            f"{figure:.2f}" for figure in (result.median_us, result.p99_us, result.algbw, result.busbw)
        ]
        figures.append("N/A" if result.wrong is None else str(result.wrong))
        if len(backends) > 1:
            speedup = speedups(results, result.backend, backends[0]).get(cell)
            figures.append("N/A" if speedup is None else f"{speedup:.2f}")
        yield _line(call + figures)


def _summary(report: Report) -> Iterator[str]:
    yield "#"
    for backend in report.backends:
        timed = [result for result in report.results if result.backend == backend and not result.error]
        if bandwidths := [result.busbw for result in timed if result.cell.size]:
            yield f"# Avg bus bandwidth of {backend}: {statistics.mean(bandwidths):.3g} GB/s"
    for backend in report.backends[1:]:
        reference = report.backends[0]
        if ratios := list(speedups(report.results, backend, reference).values()):
            yield (
                f"# Speedup of {backend} over {reference}: {statistics.geometric_mean(ratios):.2f}x "
                f"(geometric mean; {min(ratios):.2f}x to {max(ratios):.2f}x)"
            )


def _line(fields: Sequence[object]) -> str:
    return "".join(f" {field:>{width - 1}}" for field, width in zip(fields, _WIDTHS, strict=False)).rstrip()
