"""``accel-plugins calibrate``."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click
from rich.console import Console
from rich.progress import Progress

from accel_plugins.api.errors import SetupError
from accel_plugins.cli import options, outputs
from accel_plugins.cost import calibration
from accel_plugins.cost.model import OPERATIONS
from accel_plugins.launch import Ranks, resolve_target
from accel_plugins.support.units import parse_size

_DEFAULT_FILE = Path("cost-model.json")


@click.command()
@options.backend
@options.device
@options.world_size
@options.share_devices
@options.imports
@click.option(
    "--max-bytes",
    type=parse_size,
    default="16M",
    show_default=True,
    metavar="SIZE",
    help="The largest message to measure. Larger ones are priced at its bandwidth.",
)
@click.option(
    "--iterations",
    type=click.IntRange(min=1),
    default=25,
    show_default=True,
    help="Timed calls of each size.",
)
@options.timeout(600, "How long all sizes of one operation may take.")
@click.option(
    "--json", "json_file", type=outputs.OutputFile(), help=f"Where to save the model. [{_DEFAULT_FILE}]"
)
def calibrate(
    backend: str | None,
    device: str | None,
    world_size: int | None,
    share_devices: bool,
    imports: Sequence[str],
    max_bytes: int,
    iterations: int,
    timeout: float,
    json_file: Path | None,
) -> None:
    """Measure a backend, and save a cost model for Inductor's overlap scheduler.

    A training script puts the model to use with accel_plugins.cost.install(FILE).
    """
    if json_file is None and os.path.exists(_DEFAULT_FILE):
        raise SetupError(f"{_DEFAULT_FILE} exists. Name it with --json to replace it, or name another file.")
    path = json_file or outputs.OutputFile().convert(_DEFAULT_FILE, None, None)
    target = resolve_target(
        backend, device, world_size, imports, share_devices=share_devices, default_world_size=2
    )
    if target.world_size < 2:
        raise SetupError("one rank has no communication to measure. Start two or more.")
    console = Console(stderr=True)
    hidden = not (target.reports and console.is_terminal)
    with Ranks(target) as ranks, Progress(console=console, transient=True, disable=hidden) as progress:
        curves = len(OPERATIONS) * len(calibration.group_sizes(target.world_size))
        task = progress.add_task(f"Measuring {target}", total=curves)
        model, trials = calibration.calibrate(
            ranks, max_bytes, iterations, timeout, lambda: progress.advance(task)
        )
        ranks.stop()
    if target.reports:
        errors = calibration.median_errors(trials)
        evidence = {"median_errors": errors, "left_out": [asdict(trial) for trial in trials]}
        saved = outputs.save_text(path, lambda: json.dumps(model.to_json() | evidence) + "\n")
        click.echo("\n".join([str(target), *calibration.summary(model, errors)]))
        if not saved:
            sys.exit(2)
        click.echo(f"Saved the model as {path}.")
