"""``accel-plugins new``."""

from __future__ import annotations

import click


@click.command()
@click.argument("name")
@click.option(
    "--template",
    type=click.Choice(["transport", "ccl", "native"]),
    default="transport",
    show_default=True,
    help="What you have: a way to move bytes, an NCCL-like C library, or a finished torch backend.",
)
@click.option("--device", default="cpu", show_default=True, metavar="TYPE", help="The device that it serves.")
def new(name: str, template: str, device: str) -> None:
    """Write a working vendor package into the folder NAME. Its backend is called NAME."""
    from accel_plugins.scaffold import write_package

    backend_file = write_package(name, template, device)
    click.echo(f"Wrote {backend_file}; the parts to make your own are marked REPLACE. Next:\n")
    click.echo(f"  pip install ./{name}\n  accel-plugins test --backend {name}")
