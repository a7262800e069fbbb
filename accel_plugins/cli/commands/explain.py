"""``accel-plugins explain``."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from accel_plugins.api.capabilities import DTYPES, OPERATIONS, RARE_DTYPES, REDUCE_OPS
from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import Plugin
from accel_plugins.cli import options, outputs
from accel_plugins.launch.target import device_plugin, import_modules
from accel_plugins.loading.registry import registry
from accel_plugins.support.units import parse_size

_SHOWN_STEPS = 24
_MOST_RANKS = 16384
_RANK = click.IntRange(min=0)


@click.command()
@click.argument("operation", type=click.Choice([op for op in OPERATIONS if op != "transfer"]))
@click.option("--backend", required=True, metavar="NAME", help="A backend that is built with the SDK.")
@options.device
@options.imports
@click.option(
    "--dtype", type=click.Choice(DTYPES + RARE_DTYPES), default="float32", metavar="NAME", show_default=True
)
@click.option(
    "--size",
    type=parse_size,
    default="4K",
    show_default=True,
    metavar="SIZE",
    help="The bytes of one rank's part.",
)
@click.option(
    "--world-size", type=click.IntRange(1, _MOST_RANKS), help="The group's size. Default: the islands', or 2."
)
@options.islands
@click.option("--op", "reduce_op", type=click.Choice(REDUCE_OPS), default="sum", show_default=True)
@click.option("--root", type=_RANK, default=0, show_default=True)
@click.option("--rank", type=_RANK, default=0, show_default=True, help="Whose steps to show.")
@options.json_file
def explain(
    backend: str, device: str | None, imports: Sequence[str], json_file: Path | None, **call: Any
) -> None:
    """Show the route that a collective would take, and why. It starts no rank, and needs no device."""
    ranks = sum(call["islands"])
    if ranks and call["world_size"] not in (None, ranks):
        raise SetupError(
            f"--islands has {ranks} ranks, but --world-size is {call['world_size']}. Leave one out."
        )
    if ranks > _MOST_RANKS:
        raise SetupError(f"--islands has {ranks} ranks. Give at most {_MOST_RANKS}.")
    call["world_size"] = ranks or call["world_size"] or 2
    import_modules(imports)
    plugin = registry.find(backend, device)
    if not isinstance(plugin, Plugin):
        raise SetupError(f"backend {backend!r} is not built with the SDK, so it chooses its own algorithms.")
    device = device or plugin.device_type
    if host := device_plugin(device, plugin):
        os.environ.update(host.rank_environment(1))  # it may be what adds the device to torch
    from accel_plugins.doctor.explain import describe, lines

    report = describe(plugin, device, **call)
    saved = outputs.save_text(json_file, lambda: json.dumps(report, indent=2) + "\n")
    click.echo("\n".join(lines(report, _SHOWN_STEPS)))
    sys.exit(0 if saved else 2)
