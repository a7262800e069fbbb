"""Options that mean the same in every command."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click


class OutputFile(click.Path):
    """A file to be written when the run ends, checked now so that no result is lost."""

    def __init__(self) -> None:
        super().__init__(dir_okay=False, writable=True, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = Path(os.fsdecode(super().convert(value, param, ctx)))
        if not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            self.fail(f"{path.parent} is not a folder that you can write to.", param, ctx)
        return path


backend = click.option("--backend", metavar="NAME", help="The backend. Default: the detected one.")
backends = click.option("--backend", "backends", multiple=True, metavar="NAME", help="A backend; may repeat.")
device = click.option("--device", metavar="TYPE", help="The device type, such as cpu or cuda.")
world_size = click.option("--world-size", type=click.IntRange(min=1), help="How many ranks to start.")
share_devices = click.option("--share-devices", is_flag=True, help="Allow more ranks than devices.")
json_file = click.option("--json", "json_file", type=OutputFile(), help="Write the results as JSON.")
imports = click.option(
    "--import",
    "imports",
    multiple=True,
    metavar="MODULE",
    help="Import this first in every rank, for a backend that registers itself on import; may repeat.",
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
