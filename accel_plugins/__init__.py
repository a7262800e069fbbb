"""Give any accelerator a working, proven ``torch.distributed`` backend.

The names in ``__all__`` are the public API. Importing this package does not import torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from accel_plugins.api.capabilities import DTYPES, REDUCE_OPS, Capabilities, KnownFault, Support
from accel_plugins.api.communicator import CallInfo, Communicator, CompiledCalls, GroupInfo, Handle, Message
from accel_plugins.api.errors import PluginError, SetupError
from accel_plugins.api.mailbox import Mailbox
from accel_plugins.api.plugin import NativePlugin, Plugin, Probe
from accel_plugins.autoload import register

if TYPE_CHECKING:
    from accel_plugins.bridge.factory import get_communicator
    from accel_plugins.bridge.pool import empty
    from accel_plugins.bridge.recovery import lost_ranks
    from accel_plugins.bridge.standalone import create_group
    from accel_plugins.ccl.communicator import CclCommunicator
    from accel_plugins.ccl.plugin import CclPlugin
    from accel_plugins.ccl.table import CclTable
    from accel_plugins.conformance.case import Case
    from accel_plugins.conformance.context import Context
    from accel_plugins.conformance.pytest_entry import conformance_tests
    from accel_plugins.conformance.setting import Needs, Setting
    from accel_plugins.detection.choice import Detection, default_backend, detect, probe_backend
    from accel_plugins.detection.start import init_process_group
    from accel_plugins.engine.execution.arithmetic import reduce_into
    from accel_plugins.loading.compiler import build_extension, compiled_library
    from accel_plugins.wrap.plugin import WrapPlugin

# Loaded on first use: every `import torch` runs this module.
_LAZY_EXPORTS = {
    "CclCommunicator": "accel_plugins.ccl.communicator",
    "CclPlugin": "accel_plugins.ccl.plugin",
    "CclTable": "accel_plugins.ccl.table",
    "WrapPlugin": "accel_plugins.wrap.plugin",
    "build_extension": "accel_plugins.loading.compiler",
    "compiled_library": "accel_plugins.loading.compiler",
    "Case": "accel_plugins.conformance.case",
    "Context": "accel_plugins.conformance.context",
    "Needs": "accel_plugins.conformance.setting",
    "Setting": "accel_plugins.conformance.setting",
    "conformance_tests": "accel_plugins.conformance.pytest_entry",
    "create_group": "accel_plugins.bridge.standalone",
    "empty": "accel_plugins.bridge.pool",
    "reduce_into": "accel_plugins.engine.execution.arithmetic",
    "Detection": "accel_plugins.detection.choice",
    "default_backend": "accel_plugins.detection.choice",
    "detect": "accel_plugins.detection.choice",
    "get_communicator": "accel_plugins.bridge.factory",
    "lost_ranks": "accel_plugins.bridge.recovery",
    "probe_backend": "accel_plugins.detection.choice",
    "init_process_group": "accel_plugins.detection.start",
}

__all__ = [
    "DTYPES",
    "REDUCE_OPS",
    "CallInfo",
    "Capabilities",
    "Case",
    "CclCommunicator",
    "CclPlugin",
    "CclTable",
    "Communicator",
    "CompiledCalls",
    "Context",
    "Detection",
    "GroupInfo",
    "Handle",
    "KnownFault",
    "Mailbox",
    "Message",
    "NativePlugin",
    "Needs",
    "Plugin",
    "PluginError",
    "Probe",
    "Setting",
    "SetupError",
    "Support",
    "WrapPlugin",
    "build_extension",
    "compiled_library",
    "conformance_tests",
    "create_group",
    "default_backend",
    "detect",
    "empty",
    "get_communicator",
    "init_process_group",
    "lost_ranks",
    "probe_backend",
    "reduce_into",
    "register",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_EXPORTS[name]), name)
