"""``accel-plugins new``."""

from __future__ import annotations

from pathlib import Path

import click

from accel_plugins.cli import options


@click.command()
@click.argument("name")
@click.option(
    "--template",
    type=click.Choice(["transport", "ccl", "wrap", "native"]),
    default="transport",
    show_default=True,
    help="What you have: a way to move bytes, an NCCL-like C library, or a torch backend to complete or "
    "describe.",
)
@click.option(
    "--device", metavar="TYPE", help="The device that it serves. Default: cpu, or the wrapped backend's."
)
@click.option("--wraps", metavar="BACKEND", help="The finished backend that a `wrap` package calls.")
@click.option(
    "--capabilities",
    "observed",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="What `accel-plugins test --capabilities` wrote for that backend. Default: its plugin's "
    "declaration.",
)
@options.imports
def new(
    name: str,
    template: str,
    device: str | None,
    wraps: str | None,
    observed: Path | None,
    imports: tuple[str, ...],
) -> None:
    """Write a working vendor package into the folder NAME. Its backend is called NAME."""
    from accel_plugins.scaffold import write_package

    backend_file = write_package(name, template, device, wraps, observed, imports)
    click.echo(
        f"Wrote {backend_file}{'' if wraps else '; the parts to make your own are marked REPLACE'}. Next:\n"
    )
    click.echo(f"  pip install ./{name}\n  accel-plugins test --backend {name}")
