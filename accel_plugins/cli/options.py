"""Options that mean the same in every command."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import click

from accel_plugins.cli.outputs import OutputFile

backend = click.option("--backend", metavar="NAME", help="The backend. Default: the detected one.")
backends = click.option("--backend", "backends", multiple=True, metavar="NAME", help="A backend; may repeat.")
device = click.option("--device", metavar="TYPE", help="The device type, such as cpu or cuda.")
world_size = click.option("--world-size", type=click.IntRange(min=1), help="How many ranks to start.")
share_devices = click.option("--share-devices", is_flag=True, help="Allow more ranks than devices.")
in_process = click.option(
    "--in-process",
    is_flag=True,
    help="Under a launcher, run in the processes that it started and never restart them, as MPI needs.",
)
json_file = click.option("--json", "json_file", type=OutputFile(), help="Write the results as JSON.")
imports = click.option(
    "--import",
    "imports",
    multiple=True,
    metavar="MODULE",
    help="Import this first in every rank, for a backend that registers itself on import; may repeat.",
)


def _island_sizes(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, ...]:
    if text and not re.fullmatch(r"[1-9][0-9]{0,5}(,[1-9][0-9]{0,5})*", text := text.replace(" ", "")):
        raise click.BadParameter("give each island's number of ranks, such as 4,4.")
    return tuple(map(int, text.split(","))) if text else ()


islands = click.option(
    "--islands",
    metavar="SIZES",
    callback=_island_sizes,
    help="Divide the ranks, in order, into islands of these sizes, such as 4,4, as if each were a host.",
)


def timeout(default: float, meaning: str) -> Callable[[Any], Any]:
    return click.option(
        "--timeout",
        type=click.FloatRange(min=0, min_open=True),
        default=default,
        show_default=True,
        metavar="SECONDS",
        help=meaning,
    )
