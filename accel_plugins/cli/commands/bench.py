"""``accel-plugins bench``"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from accel_plugins.bench import plot, table, verdicts
from accel_plugins.bench.plan import (
    COLLECTIVES,
    ITEM_SIZES,
    REDUCE_OPS,
    Repeats,
    Sweep,
    size_range,
)
from accel_plugins.bench.results import Report
from accel_plugins.bench.runner import Runner, require_memory, resolve_backends
from accel_plugins.cli import options, outputs
from accel_plugins.launch import Ranks, values
from accel_plugins.launch.in_process import become_rank
from accel_plugins.units import parse_size

_SMALLEST, _LARGEST = 8, 16 * 2**20
_NCCL_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}


def _parse_root(text: str) -> list[int] | None:
    if text != "all" and not text.isdecimal():
        raise ValueError(f"{text!r} is neither a rank nor 'all'.")
    return None if text == "all" else [int(text)]


def _parse_amount(text: str) -> float:
    # A limit of NaN would let everything pass.
    if not float(text) >= 0:
        raise ValueError(f"{text} is not a number from 0 up.")
    return float(text)


def _count_option(*names: str, least: int, default: int, meaning: str) -> Any:
    count = click.IntRange(min=least)
    return click.option(*names, type=count, default=default, show_default=True, metavar="N", help=meaning)


@click.command()
@options.backends
@options.device
@options.world_size
@options.share_devices
@options.imports
@options.in_process
@click.option(
    "--collective",
    "collectives",
    type=click.Choice(list(COLLECTIVES)),
    multiple=True,
    help="What to time; may repeat. Default: all.",
)
@click.option("-b", "--minbytes", type=parse_size, metavar="SIZE", help="The smallest size.  [default: 8]")
@click.option("-e", "--maxbytes", type=parse_size, metavar="SIZE", help="The largest size.  [default: 16M]")
@_count_option("-f", "--stepfactor", least=2, default=8, meaning="Multiply the size by this.")
@click.option("-i", "--stepbytes", type=parse_size, metavar="SIZE", help="Add this to the size instead.")
@click.option("-o", "--op", type=click.Choice([*REDUCE_OPS, "all"]), default="sum", show_default=True)
@click.option(
    "-d",
    "--datatype",
    type=click.Choice([*ITEM_SIZES, *_NCCL_DTYPES, "all"]),
    default="float32",
    show_default=True,
)
@click.option("-r", "--root", "roots", type=_parse_root, default="0", show_default=True, metavar="RANK|all")
@click.option("--in-place", is_flag=True, help="Overlap the buffers of all_gather and of reduce_scatter.")
@_count_option("-n", "--iters", least=1, default=Repeats.iterations, meaning="Timed iterations.")
@_count_option("-w", "--warmup-iters", least=0, default=Repeats.warmup, meaning="Untimed calls before those.")
@_count_option("-m", "--agg-iters", least=1, default=1, meaning="Calls between two device synchronisations.")
@_count_option("-c", "--check", least=0, default=Repeats.checks, meaning="Calls whose values are checked.")
@click.option("--pairs", is_flag=True, help="Time each pair of ranks at the largest size; name slow links.")
@click.option(
    "--min-busbw",
    type=_parse_amount,
    metavar="GB/S",
    help="Fail if a collective's bus bandwidth at its largest size is lower.",
)
@click.option(
    "--baseline",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Fail if a row is slower than in this earlier --json file.",
)
@click.option(
    "--tolerance",
    type=_parse_amount,
    default=25,
    show_default=True,
    metavar="PERCENT",
    help="How much longer than in the baseline a row may take.",
)
@options.timeout(120, "The time that one row may take.")
@options.json_file
@click.option("--plot", "plot_file", type=outputs.OutputFile(), help="Draw the results as PNG, SVG or PDF.")
def bench(
    backends: Sequence[str],
    device: str | None,
    world_size: int | None,
    share_devices: bool,
    imports: Sequence[str],
    in_process: bool,
    iters: int,
    warmup_iters: int,
    agg_iters: int,
    check: int,
    min_busbw: float | None,
    baseline: Path | None,
    tolerance: float,
    timeout: float,
    json_file: Path | None,
    plot_file: Path | None,
    **axes: Any,
) -> None:
    """Measure latency and bandwidth, with the flags and columns of nccl-tests.

    Several backends take turns in one run, and each is compared with the first.
    """
    if in_process:
        become_rank()
    sweep = _sweep(**axes)
    repeats = Repeats(warmup=warmup_iters, iterations=iters, calls_per_iteration=agg_iters, checks=check)
    earlier = Report.read(baseline) if baseline else None
    if plot_file:
        plot.require_drawable(plot_file)
    target, backends = resolve_backends(backends, device, world_size, imports, share_devices)
    cells = sweep.cells(target.world_size)
    require_memory(target, cells)
    if earlier:
        verdicts.require_comparable(earlier, target.device_type, target.world_size, backends, cells)
    if (plot_file or min_busbw is not None) and not any(cell.size for cell in cells):
        raise click.UsageError("--min-busbw and --plot need a collective that moves data.")

    with Ranks(target) as ranks:
        runner = Runner(ranks, backends, timeout)
        report = runner.report
        for line in table.lines(report, runner.run(cells, repeats), backends, repeats):
            if target.reports:
                click.echo(line)
        failures = list(verdicts.faults(report))
        if min_busbw is not None:
            failures += verdicts.below_floor(report, min_busbw)
        if earlier:
            failures += verdicts.behind_baseline(report, earlier, tolerance)
        saved = not target.reports or _publish(report, failures, json_file, plot_file)
        # The other ranks wait here until rank 0 has written: a launcher ends the job when one exits with 1.
        values(ranks.stop())
    sys.exit(1 if failures else 0 if saved else 2)


def _sweep(
    collectives: Sequence[str],
    minbytes: int | None,
    maxbytes: int | None,
    stepfactor: int,
    stepbytes: int | None,
    op: str,
    datatype: str,
    roots: list[int] | None,
    in_place: bool,
    pairs: bool,
) -> Sweep:
    if pairs and (collectives or datatype == "all"):
        raise click.UsageError("--pairs times one exchange for each pair. Leave out --collective and -d all.")
    largest = maxbytes or max(minbytes or 0, _LARGEST)
    sizes = size_range(minbytes or min(largest, _SMALLEST), largest, factor=stepfactor, step=stepbytes)
    return Sweep(
        collectives=collectives or list(COLLECTIVES),
        sizes=[largest] if pairs else sizes,
        dtypes=list(ITEM_SIZES) if datatype == "all" else [_NCCL_DTYPES.get(datatype, datatype)],
        reduce_ops=REDUCE_OPS if op == "all" else [op],
        roots=roots,
        in_place=in_place,
        pairs=pairs,
    )


def _publish(report: Report, failures: Sequence[str], json_file: Path | None, plot_file: Path | None) -> bool:
    """Print the findings and write the files. Say whether all were written."""
    if any(result.cell.pair for result in report.results):
        for finding in list(verdicts.slow_links(report)) or ["No link is much slower than its like."]:
            click.echo(f"# {finding}")
    for failure in failures:
        click.echo(f"FAILED {failure}", err=True)
    return all([outputs.save(json_file, report.write), outputs.save(plot_file, partial(plot.draw, report))])
