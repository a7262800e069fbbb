"""``accel-plugins build``."""

from __future__ import annotations

import time

import click

from accel_plugins.cli import options


@click.command()
@options.imports
def build(imports: tuple[str, ...]) -> None:
    """Compile the optional C++ parts for the installed torch. From then on they are used.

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
            builds += compiler.builds_for(plugin) if plugin.installed() else []
        except Exception as error:  # one broken plugin must not keep the others slow
            click.echo(f"Passing over {plugin.name}: {error}", err=True)
    for each in dict.fromkeys(builds):
        was_built, start = each.problem(each.library) is None, time.monotonic()
        if not was_built:
            click.echo(f"Compiling {each.source.name}")
        library = each.make("do without: every backend also runs in Python")
        click.echo(
            f"Up to date: {library}" if was_built else f"Built in {time.monotonic() - start:.0f} s: {library}"
        )
