"""Speaks this torch release's c10d. The rest of the data path knows nothing of its private API."""

from __future__ import annotations

import importlib
from typing import Literal


def torch_release() -> tuple[int, int]:
    import torch

    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


def bridge_name() -> Literal["Python", "C++"]:
    """From torch 2.14 a Python class can subclass c10d's ``Backend``. Before, a C++ one forwards to it."""
    return "Python" if torch_release() >= (2, 14) else "C++"


def prepare_bridge() -> None:
    """Do now whatever the first group would have to: the C++ bridge may need compiling."""
    if bridge_name() == "Python":
        from accel_plugins.bridge import patches

        patches.install()
    else:
        from accel_plugins.bridge.cpp_backend import backend_class

        backend_class()


# torch's hook imports `registration`, which needs the above, and must not be half imported at that moment.
importlib.import_module("torch")
