"""The C++ classes that torch asks for. Each only forwards to an object in Python."""

from __future__ import annotations

import functools
from types import ModuleType

from accel_plugins.loading import compiler


@functools.cache
def load() -> ModuleType:
    return compiler.load_module(compiler.ONE_SIDED.make("do without symmetric memory and windows"))
