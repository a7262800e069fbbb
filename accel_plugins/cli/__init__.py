"""The ``accel-plugins`` command. Its modules import torch only inside a command, so ``--help`` is instant."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any

import click

from accel_plugins.api.errors import SetupError
from accel_plugins.cli import commands
from accel_plugins.cli.streams import forgiving_streams
from accel_plugins.launch import RankFailure


class _UnusableRequest(click.ClickException):
    """The call or the environment is wrong."""

    exit_code = 2


class _Commands(click.Group):
    """Each module in ``commands`` is the command of that name."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        with forgiving_streams():
            return super().main(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        name = cmd_name.replace("-", "_")
        return getattr(importlib.import_module(f"{commands.__name__}.{name}"), name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SetupError as error:
            raise _UnusableRequest(str(error)) from error
        except RankFailure as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="accel-plugins")
def main() -> None:
    """Build, prove and measure torch.distributed backends.

    Exit status: 0 all is well, 1 the backend failed something, 2 the call or the environment is wrong.
    """
