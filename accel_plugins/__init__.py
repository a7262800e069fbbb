"""Give any accelerator a working, proven ``torch.distributed`` backend.

The names in ``__all__`` are the public API. Importing this package does not import torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from accel_plugins.capabilities import DTYPES, REDUCE_OPS, Capabilities, KnownFault, Support
from accel_plugins.communicator import Communicator, GroupInfo, Handle, Message
from accel_plugins.errors import PluginError, SetupError
from accel_plugins.plugin import NativePlugin, Plugin, Probe
from accel_plugins.registry import register

if TYPE_CHECKING:
    from accel_plugins.compiler import build_extension

# Loaded on first use: every `import torch` runs this module.
_LAZY_EXPORTS = {
    "build_extension": "accel_plugins.compiler",
}

__all__ = [
    "DTYPES",
    "REDUCE_OPS",
    "Capabilities",
    "Communicator",
    "GroupInfo",
    "Handle",
    "KnownFault",
    "Message",
    "NativePlugin",
    "Plugin",
    "PluginError",
    "Probe",
    "SetupError",
    "Support",
    "build_extension",
    "register",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_EXPORTS[name]), name)
