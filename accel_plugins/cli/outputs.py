"""The files that a command writes: checked before its run starts, and written one by one when it ends.

They are UTF-8 in every locale, and are written whatever happens to standard output. One that can't be, as on
a full disk, is named on standard error and turns status 0 into 2; the others are still written.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click


class OutputFile(click.Path):
    """An option's file, refused now if it can't be written, so that no run is wasted."""

    def __init__(self) -> None:
        super().__init__(dir_okay=False, readable=False, writable=True)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        name = os.fsdecode(super().convert(value, param, ctx))
        if not name:
            self.fail("the path is empty. Name a file.", param, ctx)
        if os.path.basename(name) in ("", ".", ".."):
            self.fail(f"{name} names a folder. Name a file in it.", param, ctx)
        try:
            file = _try_writing(name)
        except OSError as error:
            fix = "Name a file in a folder that you can write to."
            self.fail(f"{name} can't be written: {error.strerror}. {fix}", param, ctx)
        if file and param and ctx:
            first = ctx.meta.setdefault(__name__, {}).setdefault(file, param)
            if first is not param:
                self.fail(f"{first.opts[0]} writes {name} too. Give each output its own file.", param, ctx)
        return Path(name)


class OutputFolder(click.Path):
    """An option's folder, made now, so that no run is wasted."""

    def __init__(self) -> None:
        super().__init__(file_okay=False, readable=False, writable=True, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        folder = Path(os.fsdecode(super().convert(value, param, ctx)))
        try:
            folder.mkdir(exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            fix = "Name a folder that you can write to."
            self.fail(f"{folder} can't be written: {error.strerror}. {fix}", param, ctx)
        return folder


def _try_writing(name: str) -> str | None:
    """Raise what writing would, and change nothing. Return the real path, unless it is a device or a pipe."""
    try:
        os.stat(name)
    except FileNotFoundError:
        os.stat(os.path.dirname(name) or ".")
        # Not under its own name: a launcher runs a copy of the command for each rank.
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(name))).close()
    else:
        if not os.path.isfile(name):
            return None
        os.close(os.open(name, os.O_WRONLY))
    return os.path.realpath(name)


def save(path: Path | None, write: Callable[[Path], object]) -> bool:
    """Call ``write(path)`` if there is a path. If it fails, say why and return ``False``.

    Nothing is raised, so that the command's other outputs are still written.
    """
    try:
        if path:
            write(path)
    except Exception as error:
        cause = getattr(error, "strerror", None) or repr(error)
        click.echo(f"Error: {path} could not be written: {cause}.", err=True)
        return False
    return True


def save_text(path: Path | None, render: Callable[[], str]) -> bool:
    """Like ``save``, for text. It is UTF-8 in every locale."""
    return save(path, lambda path: path.write_text(render(), encoding="utf-8", errors="replace"))
