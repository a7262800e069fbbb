"""``accel-plugins test``"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
from rich.console import Console

from accel_plugins.api.errors import SetupError
from accel_plugins.cli import options, outputs
from accel_plugins.conformance import selection
from accel_plugins.conformance.baseline import Baseline
from accel_plugins.conformance.case import LEVELS, levels_named
from accel_plugins.conformance.plan import SuitePlan
from accel_plugins.conformance.report import html, markdown, observed, terminal
from accel_plugins.conformance.results import Run, exit_status, to_json
from accel_plugins.conformance.runner import INTERRUPTED, Request, run_suite
from accel_plugins.conformance.session import DEFAULT_TIMEOUT, Session
from accel_plugins.launch import Ranks, Target, resolve_target
from accel_plugins.launch.in_process import become_rank
from accel_plugins.launch.resolve import present_backends
from accel_plugins.launch.target import Placement

_COUNT = click.IntRange(min=1)
_INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_STATUS_AFTER_CTRL_C = 130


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
@click.option("-k", "expression", default="", metavar="EXPR", help="Select cases: 'all_reduce and not int8'.")
@click.option("-x", "--exitfirst", "exit_first", is_flag=True, help="Stop at the first failure.")
@click.option("--list", "list_only", is_flag=True, help="Print the selected cases instead of running them.")
@click.option(
    "--cases", "modules", multiple=True, metavar="MODULE", help="Add this module's cases; may repeat."
)
@click.option("--huge", is_flag=True, help="Add tensors of over 2^31 elements. Takes about 10 GiB a rank.")
@click.option("--seed", default=0, metavar="N", help="Gives other data and other random programs.")
@click.option(
    "--repeat", type=_COUNT, default=1, metavar="N", help="Run N times, and keep the worst verdicts."
)
@click.option("--expect-devices", type=_COUNT, metavar="N", help="Fail if a host has fewer devices.")
@click.option(
    "--baseline", type=_INPUT_FILE, help="Fail if a case passed in this JSON report and doesn't now."
)
@options.timeout(DEFAULT_TIMEOUT, "When a case counts as hung.")
@options.json_file
@click.option("--html", "html_file", type=outputs.OutputFile(), help="Write the report as one page.")
@click.option("--markdown", "markdown_file", type=outputs.OutputFile(), help="Write the support matrix.")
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
    seed: int,
    repeat: int,
    expect_devices: int | None,
    baseline: Path | None,
    timeout: float,
    json_file: Path | None,
    html_file: Path | None,
    markdown_file: Path | None,
    capabilities_file: Path | None,
    scripts: Path | None,
) -> None:
    """Run the conformance suite: a verdict for each case, and a support matrix."""
    if in_process:
        become_rank()
    selection.select(expression, ())  # a malformed one fails before any rank starts
    if capabilities_file and len(backends) != 1:
        raise SetupError("--capabilities describes one backend. Name it with --backend.")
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
    )
    place = Placement.from_launcher()
    reports = place is None or place.rank == 0
    console = Console(quiet=not reports, highlight=False)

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

    renderers = (
        (json_file, to_json),
        (html_file, html.to_html),
        (markdown_file, markdown.to_markdown),
        (capabilities_file, lambda runs: observed.to_python(runs[0])),
    )
    saved = []
    # A run that never began must not replace an earlier report.
    if reports and any(run.cases for run in runs):
        saved = [outputs.save_text(path, partial(render, runs)) for path, render in renderers]
    if runs[-1].setup_error == INTERRUPTED:
        sys.exit(_STATUS_AFTER_CTRL_C)
    if exit_status(runs) == 2:
        reasons = [f"{run.title}: {run.setup_error}" for run in runs if run.setup_error]
        raise SetupError("\n".join(reasons) or "every selected case was skipped.")
    sys.exit(exit_status(runs) or (0 if all(saved) else 2))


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
