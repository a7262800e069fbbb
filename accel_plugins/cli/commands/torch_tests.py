"""``accel-plugins torch-tests``"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click
from rich.console import Console

from accel_plugins.api.errors import SetupError
from accel_plugins.cli import options, reports
from accel_plugins.conformance.baseline import Baseline
from accel_plugins.conformance.report import terminal
from accel_plugins.conformance.runner import Request
from accel_plugins.launch import resolve_target
from accel_plugins.launch.target import Placement
from accel_plugins.support import selection
from accel_plugins.torch_tests.runner import run_tests


@click.command("torch-tests")
@click.argument("paths", nargs=-1, type=click.Path(exists=True, path_type=Path))
@options.backend
@options.device
@options.world_size
@options.share_devices
@options.imports
@options.timeout(120, "When a test counts as hung.")
@reports.shared_options
@reports.stoppable()
def torch_tests(
    paths: Sequence[Path],
    backend: str | None,
    device: str | None,
    world_size: int | None,
    share_devices: bool,
    imports: Sequence[str],
    timeout: float,
    expression: str,
    exit_first: bool,
    list_only: bool,
    baseline: Path | None,
    **files: Path | None,
) -> None:
    """Run tests that are written on torch's test classes, unedited. Without PATHS, those in torch's wheel.

    A test passes only if it gave the backend tensors of the device. A failure is run again on relay.
    """
    if Placement.from_launcher():
        raise SetupError("these tests start their own ranks. Run the command without a launcher.")
    selection.select(expression, ())  # a malformed one fails before any process starts
    request = Request(
        expression=expression,
        timeout=timeout,
        exit_first=exit_first,
        baseline=Baseline(baseline) if baseline else None,
    )
    target = resolve_target(backend, device, world_size, imports, share_devices=share_devices)
    console = Console(highlight=False)
    if list_only:
        console.out("\n".join(case.id for case in run_tests(target, paths, request, None).cases))
        return
    if request.baseline:
        request.baseline.absent_runs([target], every_backend=False)
    with terminal.progress_bar(console, str(target)) as progress:
        run = run_tests(target, paths, request, progress)
    terminal.show(console, run)
    reports.finish([run], files)
