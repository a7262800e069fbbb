"""``accel-plugins test``"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
from rich.console import Console

from accel_plugins.api.errors import SetupError
from accel_plugins.cli import options, outputs, reports
from accel_plugins.conformance.baseline import Baseline
from accel_plugins.conformance.case import LEVELS, levels_named
from accel_plugins.conformance.plan import SuitePlan
from accel_plugins.conformance.report import terminal
from accel_plugins.conformance.results import Run
from accel_plugins.conformance.runner import INTERRUPTED, Request, run_suite
from accel_plugins.conformance.session import DEFAULT_TIMEOUT, Session
from accel_plugins.launch import Ranks, Target, resolve_target
from accel_plugins.launch.in_process import become_rank
from accel_plugins.launch.resolve import present_backends
from accel_plugins.launch.target import Placement
from accel_plugins.support import selection

_COUNT = click.IntRange(min=1)


@click.command()
@click.option(
    "--backend", "backends", multiple=True, metavar="NAME", help="May repeat. Default: all present."
)
@options.device
@options.world_size
@options.islands
@options.share_devices
@options.imports
@options.in_process
@click.option("--level", type=click.Choice([*LEVELS, "all"]), default="collectives", show_default=True)
@click.option(
    "--cases", "modules", multiple=True, metavar="MODULE", help="Add this module's cases; may repeat."
)
@click.option("--huge", is_flag=True, help="Add tensors of over 2^31 elements. Takes about 10 GiB a rank.")
@click.option(
    "--explore",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="Run random programs for this long, in place of the cases. Failures are shrunk and written as "
    "scripts.",
)
@click.option("--seed", default=0, metavar="N", help="Gives other data and other random programs.")
@click.option(
    "--repeat", type=_COUNT, default=1, metavar="N", help="Run N times, and keep the worst verdicts."
)
@click.option("--expect-devices", type=_COUNT, metavar="N", help="Fail if a host has fewer devices.")
@options.timeout(DEFAULT_TIMEOUT, "When a case counts as hung.")
@reports.shared_options
@click.option(
    "--capabilities",
    "capabilities_file",
    type=outputs.OutputFile(),
    help="Write the Capabilities that one backend showed, as Python.",
)
@click.option(
    "--scripts",
    type=outputs.OutputFolder(),
    help="Shrink one failure of each kind, and write it here as a script that needs only torch.",
)
@reports.stoppable()
def test(
    backends: Sequence[str],
    device: str | None,
    world_size: int | None,
    islands: tuple[int, ...],
    share_devices: bool,
    imports: Sequence[str],
    in_process: bool,
    level: str,
    expression: str,
    exit_first: bool,
    list_only: bool,
    modules: Sequence[str],
    huge: bool,
    explore: float | None,
    seed: int,
    repeat: int,
    expect_devices: int | None,
    baseline: Path | None,
    timeout: float,
    scripts: Path | None,
    **files: Path | None,
) -> None:
    """Run the conformance suite: a verdict for each case, and a support matrix."""
    if in_process:
        become_rank()
    selection.select(expression, ())  # a malformed one fails before any rank starts
    if files["capabilities_file"] and len(backends) != 1:
        raise SetupError("--capabilities describes one backend. Name it with --backend.")
    if explore is not None and (
        expression
        or list_only
        or baseline
        or modules
        or repeat > 1
        or files["capabilities_file"]
        or level != "collectives"
    ):
        raise SetupError(
            "--explore draws its own programs. Leave out the options that select or compare cases."
        )
    if islands and world_size not in (None, sum(islands)):
        raise SetupError(
            f"--islands has {sum(islands)} ranks, but --world-size is {world_size}. Leave one out."
        )
    world_size = sum(islands) or world_size
    request = Request(
        plan=SuitePlan(levels=levels_named(level), modules=tuple(modules), seed=seed, huge=huge),
        expression=expression,
        timeout=timeout,
        repeat=repeat,
        exit_first=exit_first,
        expect_devices=expect_devices,
        baseline=Baseline(baseline) if baseline else None,
        scripts=scripts,
        explore=explore,
    )
    place = Placement.from_launcher()
    is_reporting = place is None or place.rank == 0
    console = Console(quiet=not is_reporting, highlight=False)

    resolve = partial(resolve_target, world_size=world_size, imports=imports, share_devices=share_devices)
    runs: list[Run] = []
    if backends:
        targets = [resolve(backend, device) for backend in dict.fromkeys(backends)]
    else:
        targets, runs = _present_targets(resolve, device, world_size, imports)
    targets = [replace(target, islands=islands) for target in targets]
    if list_only:
        _list_cases(console, targets, request)
        return
    if request.baseline:
        runs += request.baseline.absent_runs(targets, every_backend=not (backends or device))
    for run in runs:
        terminal.show(console, run)
    runs += _run_all(console, targets, request)

    reports.finish(runs, files if is_reporting else {})


def _present_targets(
    resolve: Callable[[str, str], Target], device: str | None, world_size: int | None, imports: Sequence[str]
) -> tuple[list[Target], list[Run]]:
    """Return what can be tested, and an empty run for each backend that is there but can't be."""
    targets, not_run = [], []
    for backend, device_type, problem in present_backends(device, world_size, imports):
        try:
            if problem:
                raise SetupError(problem)
            targets.append(resolve(backend, device_type))
        except SetupError as error:
            not_run.append(Run(backend=backend, device=device_type, world_size=0, setup_error=str(error)))
    if not targets:
        raise SetupError("\n".join(dict.fromkeys(run.setup_error for run in not_run)))
    return targets, not_run


def _run_all(console: Console, targets: Sequence[Target], request: Request) -> list[Run]:
    runs = []
    on_accelerator = any(target.device_type != "cpu" for target in targets)
    with Ranks(targets[0]) as ranks:
        for target in targets:
            ranks.retarget(target)
            counts_devices = target.device_type != "cpu" or not on_accelerator
            with terminal.progress_bar(console, str(target)) as progress:
                runs.append(
                    run_suite(
                        ranks, request if counts_devices else replace(request, expect_devices=None), progress
                    )
                )
            terminal.show(console, runs[-1])
            if runs[-1].setup_error == INTERRUPTED or (request.exit_first and runs[-1].failed):
                break
    if len(runs) > 1:
        terminal.show_totals(console, runs)
    return runs


def _list_cases(console: Console, targets: Sequence[Target], request: Request) -> None:
    ids: dict[str, None] = {}
    with Ranks(targets[0]) as ranks:
        for target in targets:
            ranks.retarget(target)
            ids.update(
                dict.fromkeys(selection.require_some(request.expression, Session(ranks, request.plan).cases))
            )
    console.out("\n".join(ids), highlight=False)
