"""``accel-plugins test``"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

import click
from rich.console import Console

from accel_plugins.cli import options
from accel_plugins.conformance.case import LEVELS
from accel_plugins.conformance.plan import Plan
from accel_plugins.conformance.report import terminal
from accel_plugins.conformance.results import exit_status, write_json
from accel_plugins.conformance.runner import Request, run_suite
from accel_plugins.conformance.session import DEFAULT_TIMEOUT
from accel_plugins.launch import Ranks, resolve_target


@click.command()
@options.backend
@options.device
@options.world_size
@options.share_devices
@options.imports
@click.option("--level", type=click.Choice([*LEVELS, "all"]), default="collectives", show_default=True)
@click.option("-k", "expression", default="", metavar="EXPR", help="Select cases: 'all_reduce and not int8'.")
@click.option("-x", "--exitfirst", "exit_first", is_flag=True, help="Stop at the first failure.")
@options.timeout(DEFAULT_TIMEOUT, "When a case counts as hung.")
@options.json_file
def test(
    backend: str | None,
    device: str | None,
    world_size: int | None,
    share_devices: bool,
    imports: Sequence[str],
    level: str,
    expression: str,
    exit_first: bool,
    timeout: float,
    json_file: Path | None,
) -> None:
    """Run the conformance suite."""
    plan = Plan(levels=LEVELS if level == "all" else (level,))
    request = Request(plan=plan, expression=expression, timeout=timeout, exit_first=exit_first)
    target = resolve_target(backend, device, world_size, imports, share_devices=share_devices)
    console = Console(quiet=not target.reports, highlight=False)
    with Ranks(target) as ranks, terminal.progress_bar(console, str(target)) as progress:
        run = run_suite(ranks, request, progress)
    terminal.show(console, run)
    if json_file and target.reports:
        write_json([run], json_file)
    sys.exit(exit_status([run]))
