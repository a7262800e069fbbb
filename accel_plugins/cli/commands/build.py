"""``accel-plugins build``."""

from __future__ import annotations

import shutil
import time
from pathlib import Path

import click

from accel_plugins.cli import options, outputs


@click.command()
@options.imports
@click.option(
    "--into",
    type=outputs.OutputFolder(),
    help="Also copy them here. A plugin's wheel can carry them in the folder `built` beside its module.",
)
def build(imports: tuple[str, ...], into: Path | None) -> None:
    """Compile the optional C++ parts for the installed torch now, and not beside the first job.

    They go into ACCEL_PLUGINS_CACHE, by default ~/.cache/accel-plugins. Run this again after upgrading torch
    or a plugin.
    """
    from accel_plugins.autoload import register_backends
    from accel_plugins.ccl.compiled import SOURCE as TABLE_SOURCE
    from accel_plugins.launch.target import import_modules
    from accel_plugins.loading import compiler
    from accel_plugins.loading.registry import registry

    register_backends()
    import_modules(imports)
    builds = [compiler.Build(TABLE_SOURCE, is_tuned=True)]  # also for a table that a script registers
    for plugin in registry.plugins():
        try:
            if plugin.installed():
                builds += compiler.builds_for(plugin)
                builds += [compiler.ONE_SIDED] * plugin.capabilities.shares_memory
        except Exception as error:  # one broken plugin must not keep the others slow
            click.echo(f"Passing over {plugin.name}: {error}", err=True)
    for each in dict.fromkeys(builds):
        was_built, start = each.is_built(), time.monotonic()
        if not was_built:
            click.echo(f"Compiling {each.source.name}")
        library = each.make("do without: every backend also runs in Python")
        if into and library.parent.resolve() != into.resolve():
            shutil.copy(library, into)
        click.echo(
            f"Up to date: {library}" if was_built else f"Built in {time.monotonic() - start:.0f} s: {library}"
        )
