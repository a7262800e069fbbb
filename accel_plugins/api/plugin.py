"""What a vendor declares about a backend: its name, its device, and how to find and bind that device."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from accel_plugins.api.capabilities import Capabilities
from accel_plugins.api.errors import SetupError

if TYPE_CHECKING:
    from contextlib import AbstractContextManager
    from pathlib import Path

    import torch

    from accel_plugins.api.communicator import Communicator

#: The newest version of the plugin interface that this release implements.
API_VERSION = 2

Problem = Literal["package missing", "wrong torch", "no device", "not built in", "probe failed"]
Evidence = Literal["hardware", "cpu library", "simulator", "source"]

#: Told of each plugin class as it is defined; see ``Registry.adopt``.
definition_listeners: list[Callable[[type[BasePlugin]], None]] = []
#: Set while the engine binds a device that the user may yet change, and that must get no context.
is_guessing = ContextVar("is_guessing", default=False)


@dataclass(frozen=True)
class Probe:
    """What a plugin found on this host: ``Probe(devices=8)``, or no device and why.

    :param devices: How many devices are usable. The CPU counts as one, which any number of ranks can share.
    :param problem: The kind of obstacle.
    :param reason: What was found.
    :param remedy: What the user can do about it.
    """

    devices: int = 0
    problem: Problem | None = None
    reason: str = ""
    remedy: str = ""

    def __bool__(self) -> bool:
        return self.devices > 0


class BasePlugin:
    """The members that ``Plugin`` and ``NativePlugin`` share.

    Every ``import torch`` imports the module that defines a plugin, so keep vendor libraries out of its top.
    """

    #: The name given to ``init_process_group``. A backend is this name together with ``device_type``.
    name: str
    device_type: str
    capabilities: Capabilities = Capabilities()
    #: The version of this interface that the plugin was written for.
    api_version: int = API_VERSION
    #: Top-level modules that the backend needs. They are looked for, not imported.
    requires: Sequence[str] = ()
    #: Become the device's default backend if torch has none for it.
    default_for_device: bool = True
    #: Among accelerators that are present, detection prefers the highest.
    priority: int = 0
    #: ``accel_plugins.init_process_group`` passes the bound device on to torch as ``device_id``.
    takes_device_id: bool = True
    #: Environment variables that affect the backend. Reports record them.
    environment: Sequence[str] = ()
    #: Variables that let several ranks use one device. ``--share-devices`` sets them, and fills in
    #: ``{rank}``.
    sharing_environment: Mapping[str, str] = {}
    #: What the declaration has been checked against, for the support matrix.
    evidence: Evidence = "source"

    def __init_subclass__(cls) -> None:
        for listener in definition_listeners:
            listener(cls)

    def installed(self) -> bool:
        """Say whether the vendor's software is there. Runs during ``import torch``: import nothing."""
        return not self._missing_modules()

    def probe(self) -> Probe:
        """Count the usable devices without acquiring one."""
        if missing := self._missing_modules():
            names = ", ".join(missing)
            return Probe(0, "package missing", f"{names} is not installed", f"install {names}")
        if self.device_type == "cpu":
            return Probe(devices=1)
        import torch

        module = getattr(torch, self.device_type, None)
        if module is None:
            reason = f"torch has no {self.device_type!r} device"
            return Probe(0, "package missing", reason, "install the package that adds the device to torch")
        if count := module.device_count():
            return Probe(devices=count)
        return Probe(0, "no device", f"no {self.device_type} device is visible", "check the driver")

    def bind(self, local_rank: int) -> torch.device:
        """Make this rank's device the current one, and return it."""
        return bind_device(self.device_type, local_rank)

    def prepare_thread(self) -> None:
        """Called on each of the engine's threads before it uses a device of this type, for any backend.

        If the device has graphs, keep this thread's queries and waits from spoiling another's capture.
        """

    def rank_environment(self, world_size: int) -> Mapping[str, str]:
        """Return variables that a rank started by ``accel-plugins`` needs before it imports torch."""
        return {}

    def versions(self) -> Mapping[str, str]:
        """Return the versions of the driver and the libraries, for reports and known faults."""
        return {}

    def stream_schedules(self) -> Mapping[str, Callable[[], AbstractContextManager[object]]]:
        """Return the orders in which a simulated device can run its streams, as named context managers.

        The suite runs its stream cases under every one.
        """
        return {}

    def _missing_modules(self) -> list[str]:
        return [name for name in self.requires if not (name in sys.modules or importlib.util.find_spec(name))]


class Plugin(BasePlugin):
    """A backend built with the SDK: the engine turns a ``Communicator`` into all of ``torch.distributed``."""

    #: The class, or ``"module:Class"`` so that it is imported only when a group is made.
    communicator: type[Communicator] | str
    #: For a plugin on the CPU: also serve every other device, whose tensors the engine stages in host memory.
    any_device: bool = False
    #: With ``multi_host=False``: the SDK backend that joins its islands. By default, the one for any device.
    between_islands: str | None = None
    #: The C++ behind its Communicator's ``compiled_calls``, which ``accel-plugins build`` compiles. It is
    #: empty if the package brings that library ready, and ``None`` if there are no compiled calls.
    compiled_sources: Sequence[Path] | None = None


class NativePlugin(BasePlugin):
    """A backend that torch or a vendor's package implements. The SDK is not in its data path."""

    def load(self) -> None:
        """Make the backend known to ``torch.distributed``, usually by importing the vendor's package."""


def device_types(plugin: BasePlugin) -> tuple[str, ...]:
    """Return the types of device whose tensors a backend takes."""
    if not getattr(plugin, "any_device", False):
        return (plugin.device_type,)
    # torch reads "privateuseone" as whatever that slot has been renamed to.
    return ("cpu", "cuda", "xpu", "hpu", "mtia", "mps", "xla", "privateuseone")


def bind_device(device_type: str, index: int) -> torch.device:
    """Make a device current through torch's device module."""
    import torch

    if device_type == "cpu":
        return torch.device("cpu")
    module = torch.get_device_module(device_type)
    if index >= (count := module.device_count()):
        raise SetupError(
            f"local rank {index} needs {device_type}:{index}, but {count} {device_type} device(s) are "
            f"visible. Start at most {count} rank(s) on this host."
        )
    if is_guessing.get() and (defer := getattr(torch._C, "_accelerator_maybeExchangeDevice", None)):
        defer(index)
    elif hasattr(module, "set_device"):  # without it, only each tensor says where it is
        module.set_device(index)
    return torch.device(device_type, index)
