"""``accel-plugins bench``"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from accel_plugins.bench import nccl_table, plot, table, verdicts
from accel_plugins.bench.plan import (
    COLLECTIVES,
    COMMON_DTYPES,
    ITEM_SIZES,
    NCCL_TESTS_DTYPES,
    NCCL_TESTS_OPS,
    REDUCE_OPS,
    NcclTiming,
    Repeats,
    Sweep,
    size_range,
)
from accel_plugins.bench.results import Report
from accel_plugins.bench.runner import Runner, require_memory, resolve_backends
from accel_plugins.cli import options, outputs
from accel_plugins.launch import Ranks, values
from accel_plugins.launch.in_process import become_rank
from accel_plugins.launch.target import Placement
from accel_plugins.support.units import parse_size

#: The options' defaults that depend on the mode, by whether it is ``--nccl-tests``.
_DEFAULTS = {
    False: {"minbytes": 8, "maxbytes": 16 << 20, "stepfactor": 8, "warmup_iters": Repeats.warmup},
    True: {"minbytes": 32 << 20, "maxbytes": 32 << 20, "stepfactor": 1, "warmup_iters": 1},
}
_STEP_BYTES = 1 << 20


def _parse_smallest(text: str) -> int:
    return 0 if text == "0" else parse_size(text)


def _parse_root(text: str) -> list[int] | None:
    if text != "all" and not text.isdecimal():
        raise ValueError(f"{text!r} is neither a rank nor 'all'.")
    return None if text == "all" else [int(text)]


def _parse_amount(text: str) -> float:
    # A limit of NaN would let everything pass.
    if not float(text) >= 0:
        raise ValueError(f"{text} is not a number from 0 up.")
    return float(text)


def _count_option(*names: str, least: int, default: int | None, meaning: str) -> Any:
    count = click.IntRange(min=least)
    return click.option(*names, type=count, default=default, show_default=True, metavar="N", help=meaning)


@click.command()
@options.backends
@options.device
@options.world_size
@options.share_devices
@options.imports
@options.in_process
@click.option("--nccl-tests", is_flag=True, help="Time and print as nccl-tests does, with its defaults.")
@_count_option("-g", "--ngpus", least=1, default=None, meaning="Start this many ranks. Under a launcher, 1.")
@_count_option("-t", "--nthreads", least=1, default=None, meaning="The same. The two multiply.")
@click.option(
    "--collective",
    "collectives",
    type=click.Choice(list(COLLECTIVES)),
    multiple=True,
    help="What to time; may repeat. Default: all.",
)
@click.option(
    "-b", "--minbytes", type=_parse_smallest, metavar="SIZE", help="The smallest size.  [default: 8]"
)
@click.option("-e", "--maxbytes", type=parse_size, metavar="SIZE", help="The largest size.  [default: 16M]")
@_count_option(
    "-f", "--stepfactor", least=1, default=None, meaning="Multiply the size by this.  [default: 8]"
)
@click.option("-i", "--stepbytes", type=parse_size, metavar="SIZE", help="Add this to the size instead.")
@click.option("-o", "--op", type=click.Choice([*NCCL_TESTS_OPS, "all"]), default="sum", show_default=True)
@click.option(
    "-d",
    "--datatype",
    type=click.Choice([*(ITEM_SIZES | NCCL_TESTS_DTYPES), "all"]),
    default="float32",
    show_default=True,
)
@click.option("-r", "--root", "roots", type=_parse_root, default="0", show_default=True, metavar="RANK|all")
@click.option("--in-place", is_flag=True, help="Overlap the buffers of all_gather and of reduce_scatter.")
@_count_option("-n", "--iters", least=1, default=Repeats.iterations, meaning="Timed iterations.")
@_count_option(
    "-w",
    "--warmup-iters",
    "--warmup_iters",
    least=0,
    default=None,
    meaning="Untimed calls before those.  [default: 5]",
)
@_count_option(
    "-m",
    "--agg-iters",
    "--agg_iters",
    least=1,
    default=1,
    meaning="Calls between two device synchronisations; with --nccl-tests, in one group.",
)
@click.option(
    "-z",
    "--blocking",
    type=click.IntRange(0, 3),
    help="With --nccl-tests, after each iteration: 1 wait and barrier, 2 wait, 3 wait and untimed barrier.",
)
@click.option(
    "-a",
    "--average",
    type=click.IntRange(0, 3),
    help="With --nccl-tests, the time to report: 0 rank 0's, 1 the mean (default), 2 the least, 3 the most.",
)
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
    nccl_tests: bool,
    ngpus: int | None,
    nthreads: int | None,
    iters: int,
    warmup_iters: int | None,
    agg_iters: int,
    blocking: int | None,
    average: int | None,
    check: int,
    min_busbw: float | None,
    baseline: Path | None,
    tolerance: float,
    timeout: float,
    json_file: Path | None,
    plot_file: Path | None,
    **axes: Any,
) -> None:
    """Measure latency and bandwidth, with the flags of nccl-tests.

    Several backends take turns in one run, and each is compared with the first. With --nccl-tests, one
    backend's table can be laid beside one of theirs.
    """
    if in_process:
        become_rank()
    sweep, timing = _sweep(nccl_tests, **axes), None
    if nccl_tests:
        if len(set(backends)) > 1:
            raise click.UsageError("--nccl-tests has no column for the backend. Run it once for each.")
        average = 1 if average is None else average
        timing = NcclTiming(blocking=blocking or 0, average=average, buffer_bytes=max(sweep.sizes))
    elif (blocking, average) != (None, None):
        raise click.UsageError("-z and -a belong to nccl-tests' way of timing. Add --nccl-tests.")
    warmup = _DEFAULTS[nccl_tests]["warmup_iters"] if warmup_iters is None else warmup_iters
    repeats = Repeats(
        warmup=warmup, iterations=iters, calls_per_iteration=agg_iters, checks=check, nccl_tests=timing
    )
    if ngpus or nthreads:
        world_size = _world_size(world_size, (ngpus or 1) * (nthreads or 1))
    earlier = Report.read(baseline) if baseline else None
    if plot_file:
        plot.require_drawable(plot_file)
    target, backends = resolve_backends(backends, device, world_size, imports, share_devices)
    cells = sweep.cells(target.world_size)
    require_memory(target, cells)
    if earlier:
        verdicts.require_comparable(
            earlier, target.device_type, target.world_size, backends, cells, nccl_tests
        )
    if (plot_file or min_busbw is not None) and not any(cell.size for cell in cells):
        raise click.UsageError("--min-busbw and --plot need a collective that moves data.")

    with Ranks(target) as ranks:
        runner = Runner(ranks, backends, timeout, nccl_tests)
        report, layout = runner.report, nccl_table if nccl_tests else table
        for line in layout.lines(report, runner.run(cells, repeats), backends, repeats):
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


def _world_size(processes: int | None, devices_each: int) -> int | None:
    """nccl-tests drives several devices from one process. Here each has its own."""
    if Placement.from_launcher() is None:
        return (processes or 1) * devices_each
    if devices_each > 1:
        raise click.UsageError(
            "each rank drives one device. Have the launcher start one for each, with -g 1."
        )
    return processes


def _sweep(
    nccl_tests: bool,
    collectives: Sequence[str],
    minbytes: int | None,
    maxbytes: int | None,
    stepfactor: int | None,
    stepbytes: int | None,
    op: str,
    datatype: str,
    roots: list[int] | None,
    in_place: bool,
    pairs: bool,
) -> Sweep:
    if pairs and (collectives or datatype == "all"):
        raise click.UsageError("--pairs times one exchange for each pair. Leave out --collective and -d all.")
    if nccl_tests and (pairs or in_place or "barrier" in collectives):
        raise click.UsageError(
            "nccl-tests has no --pairs and no barrier, and always times in place too. Leave that out."
        )
    defaults = _DEFAULTS[nccl_tests]
    largest = maxbytes or max(minbytes or 0, defaults["maxbytes"])
    smallest = min(largest, defaults["minbytes"]) if minbytes is None else minbytes
    if (factor := stepfactor or defaults["stepfactor"]) == 1:
        stepbytes = stepbytes or _STEP_BYTES
    elif nccl_tests:  # there the factor wins
        stepbytes = None
    sizes = size_range(smallest, largest, factor=factor, step=stepbytes)
    all_dtypes = list(NCCL_TESTS_DTYPES.values() if nccl_tests else COMMON_DTYPES)
    return Sweep(
        collectives=list(dict.fromkeys(collectives))
        or [name for name in COLLECTIVES if not (nccl_tests and name == "barrier")],
        sizes=[largest] if pairs else sizes,
        dtypes=all_dtypes if datatype == "all" else [NCCL_TESTS_DTYPES.get(datatype, datatype)],
        reduce_ops=(NCCL_TESTS_OPS if nccl_tests else REDUCE_OPS) if op == "all" else [op],
        roots=roots,
        in_place=in_place,
        pairs=pairs,
        nccl_tests=nccl_tests,
    )


def _publish(report: Report, failures: Sequence[str], json_file: Path | None, plot_file: Path | None) -> bool:
    """Print the findings and write the files. Say whether all were written."""
    if any(result.cell.pair for result in report.results):
        for finding in list(verdicts.slow_links(report)) or ["No link is much slower than its like."]:
            click.echo(f"# {finding}")
    for failure in failures:
        click.echo(f"FAILED {failure}", err=True)
    return all([outputs.save(json_file, report.write), outputs.save(plot_file, partial(plot.draw, report))])
