"""What a command runs on: a backend, a kind of device and a number of ranks."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import BasePlugin, bind_device
from accel_plugins.loading.registry import registry
from accel_plugins.support import launcher_variables
from accel_plugins.support.placement import find_placement

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Placement:
    """The place that torchrun, srun or mpirun gave this process.

    :param owns_lone_device: If it sees just one device, that one is its own, whatever its local rank.
    """

    rank: int
    local_rank: int
    world_size: int
    owns_lone_device: bool = False

    @classmethod
    def from_launcher(cls) -> Placement | None:
        if not launcher_variables.rank_variable():
            return None
        place = find_placement(-1, -1, None, None)
        return cls(place.rank, place.local_rank, place.world_size, place.owns_lone_device)


@dataclass(frozen=True, kw_only=True)
class Target:
    """Made by ``resolve_target``.

    :param devices: How many devices this host has.
    :param environment: What the plugins want set before a rank imports torch.
    :param placement: Set under a launcher, where the command itself runs once for each rank.
    :param islands: The sizes of the islands into which the ranks are divided, in place of their hosts.
    """

    backend: str
    device_type: str
    world_size: int
    imports: tuple[str, ...] = ()
    devices: int = 1
    share_devices: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)
    placement: Placement | None = None
    islands: tuple[int, ...] = ()

    @property
    def reports(self) -> bool:
        """Whether this process is the one that prints and writes the results."""
        return self.placement is None or self.placement.rank == 0

    def device_index(self, local_rank: int) -> int:
        """Return which of the visible devices a rank takes. It may lie beyond them."""
        if self.share_devices:
            return local_rank % self.devices
        is_lone = self.device_type != "cpu" and self.devices == 1
        return 0 if is_lone and self.placement and self.placement.owns_lone_device else local_rank

    def environment_of(self, rank: int) -> dict[str, str]:
        return {name: text.replace("{rank}", str(rank)) for name, text in self.environment.items()}

    def __str__(self) -> str:
        return f"{self.backend} on {self.device_type}, {self.world_size} rank{'s' * (self.world_size > 1)}"


def import_modules(modules: Sequence[str]) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise SetupError(f"--import {module} failed: {type(error).__name__}: {error}") from error


def backend_plugin(backend: str, device_type: str | None) -> BasePlugin | None:
    """Return the backend's plugin, or ``None`` if nothing describes it on this device."""
    named = registry.named(backend)
    serves = any(
        device_type in (None, each.device_type) or getattr(each, "any_device", False) for each in named
    )
    if serves or any(broken.name == backend for broken in registry.broken()):
        return registry.find(backend, device_type)
    return None


def device_plugin(device_type: str, backend: BasePlugin | None = None) -> BasePlugin | None:
    """Return the plugin that counts and binds devices: the backend's own, unless it is a guest on them."""
    if backend is not None and backend.device_type == device_type:
        return backend
    hosts = [
        plugin
        for plugin in registry.plugins()
        if plugin.device_type == device_type and plugin.default_for_device
    ]
    return max(hosts, key=lambda plugin: (plugin.installed(), plugin.priority), default=None)


def bind(device_type: str, index: int, backend: BasePlugin | None = None) -> torch.device:
    host = device_plugin(device_type, backend)
    return host.bind(index) if host else bind_device(device_type, index)
