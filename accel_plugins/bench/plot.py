"""Draws a report with matplotlib, which is an optional dependency."""

from __future__ import annotations

import math
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from accel_plugins.api.errors import SetupError
from accel_plugins.bench.results import Report, Result
from accel_plugins.support.units import format_size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg", ".pdf")


def require_drawable(path: Path) -> None:
    """Raise now whatever would stop the plot from being written after the run."""
    if path.suffix.lower() not in SUFFIXES:
        raise SetupError(f"the plot's name must end in one of {', '.join(SUFFIXES)}, and {path} does not.")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise SetupError("--plot needs matplotlib. Install it with `pip install matplotlib`.") from error


def draw(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    figure.suptitle(f"{report.world_size} ranks on {report.device}, torch {report.torch}")
    if any(result.cell.pair for result in report.results):
        _draw_links(figure, report)
    else:
        _draw_sweeps(figure, report)
    figure.savefig(path)


def _draw_sweeps(figure: Figure, report: Report) -> None:
    collectives = list(dict.fromkeys(result.cell.collective for result in report.results if result.cell.size))
    figure.set_size_inches(11, 0.5 + 2.8 * len(collectives))
    panels = figure.subplots(len(collectives), 2, squeeze=False)
    for collective, (latency, bandwidth) in zip(collectives, panels, strict=True):
        for label, results in _curves(report, collective).items():
            sizes = [result.cell.size for result in results]
            times = [result.time_us for result in results]
            (line,) = latency.plot(sizes, times, marker="o", markersize=3, label=label)
            tails = [result.p99_us for result in results]
            latency.fill_between(sizes, times, tails, color=line.get_color(), alpha=0.15, linewidth=0)
            bandwidth.plot(sizes, [result.busbw for result in results], marker="o", markersize=3)
        measure = "mean" if report.nccl_tests else "median to p99"
        latency.set(title=collective, ylabel=f"{measure} (µs)", yscale="log")
        bandwidth.set(title=collective, ylabel="bus bandwidth (GB/s)", ylim=(0, None))
        if latency.lines:
            latency.legend()
        for axes in (latency, bandwidth):
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter(lambda size, _: format_size(round(size)))
            axes.grid(alpha=0.3)


def _curves(report: Report, collective: str) -> dict[str, list[Result]]:
    curves = defaultdict(list)
    for result in report.results:
        if result.cell.collective == collective and result.cell.size and not result.error:
            cell = result.cell
            root = None if cell.root is None else f"root {cell.root}"
            words = (result.backend, cell.dtype, cell.reduce_op, root, "in place" if cell.in_place else None)
            curves[" ".join(filter(None, words))].append(result)
    return curves


def _draw_links(figure: Figure, report: Report) -> None:
    figure.set_size_inches(5.5 * len(report.backends), 5)
    panels = figure.subplots(1, len(report.backends), squeeze=False)[0]
    for backend, axes in zip(report.backends, panels, strict=True):
        matrix = [[math.nan] * report.world_size for _ in report.hosts]
        for result in report.results:
            if result.backend == backend and result.cell.pair:
                first, second = result.cell.pair
                matrix[first][second] = matrix[second][first] = result.busbw
        figure.colorbar(axes.imshow(matrix, vmin=0), label="GB/s each way")
        axes.set(title=backend, xlabel="rank", ylabel="rank")
        axes.locator_params(integer=True)
