"""The bridge for torch 2.8 to 2.13: loads ``cpp_backend.cpp``, compiling it on first use."""

from __future__ import annotations

import functools
import importlib.util
import threading
from pathlib import Path
from typing import Any

from accel_plugins.compiler import build_extension

_lock = threading.Lock()


def backend_class() -> Any:
    with _lock:  # ranks may be threads, and the module can be loaded only once
        return _load()


@functools.cache
def _load() -> Any:
    library = build_extension(
        Path(__file__).with_suffix(".cpp"),
        python_module=True,
        alternative="use torch 2.14 or later, which needs no compiler",
    )
    spec = importlib.util.spec_from_file_location("accel_plugins_cpp_backend", library)
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.CppBackend
