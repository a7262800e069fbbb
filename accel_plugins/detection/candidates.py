"""Every pair of a backend and a device that might serve this host, in order of preference."""

from __future__ import annotations

import torch
import torch.distributed as dist

from accel_plugins.api.plugin import BasePlugin, NativePlugin, Plugin, Probe, bind_device
from accel_plugins.bridge import registration
from accel_plugins.loading.registry import registry


class Undescribed(NativePlugin):
    """Stands for a backend that torch knows and no plugin describes, such as ``mpi``."""

    takes_device_id = False

    def __init__(self, name: str, device_type: str) -> None:
        self.name = name
        self.device_type = device_type

    def probe(self) -> Probe:
        if not dist.is_backend_available(self.name):
            reason = f"torch {torch.__version__} was built without {self.name}"
            return Probe(0, "not built in", reason, "install a build of torch that has it")
        return super().probe()


class Staged(BasePlugin):
    """Stands for a backend that takes any device's tensors, on a device that is not its own."""

    def __init__(self, carrier: Plugin, device_type: str) -> None:
        self.name = carrier.name
        self.device_type = device_type
        self.carrier = carrier

    def probe(self) -> Probe:
        found = self.carrier.probe() and super().probe()
        if found and not getattr(torch.get_device_module(self.device_type), "is_available", lambda: True)():
            return Probe(0, "no device", f"torch can't start the {self.device_type} driver", "update it")
        return found

    def bind(self, local_rank: int) -> torch.device:
        # Only the device's own plugin knows its quirks, even when that plugin's backend is unusable.
        for plugin in _by_preference(registry.plugins()):
            if plugin.device_type == self.device_type and plugin.installed():
                return plugin.bind(local_rank)
        return bind_device(self.device_type, local_rank)


def all_candidates(device_type: str | None = None) -> list[BasePlugin]:
    """Return accelerators with a backend of their own, then accelerators without, then the CPU."""
    plugins = registry.plugins()
    accelerator = device_type or _accelerator_type()
    described = {(plugin.name, plugin.device_type) for plugin in plugins}
    described.update((broken.name, broken.device_type or accelerator) for broken in registry.broken())
    for device in {accelerator, "cpu"}:
        name = registration.torch_default(device)
        if name and (name, device) not in described and not _carriers(name):
            plugins.append(Undescribed(name, device))
    ranked = _by_preference(plugins)
    staged = [Staged(carrier, accelerator) for carrier in _carriers() if accelerator != "cpu"]
    ordered = sorted([*ranked, *staged], key=lambda plugin: plugin.device_type == "cpu")
    return [plugin for plugin in ordered if device_type in (None, plugin.device_type)]


def candidates_named(name: str, device_type: str | None) -> list[BasePlugin]:
    """Return what a backend's name may mean here."""
    if carriers := _carriers(name):
        device = device_type or _accelerator_type()
        staged = [Staged(carrier, device) for carrier in carriers if carrier.device_type != device]
        return [*staged, *(carrier for carrier in carriers if device_type in (None, carrier.device_type))]
    plugins = registry.named(name)
    if matches := [plugin for plugin in plugins if device_type in (None, plugin.device_type)]:
        return _by_preference(matches)
    if any(broken.name == name for broken in registry.broken()):
        return []
    served = registration.torch_devices(name)
    wanted = [device_type] if device_type else dict.fromkeys([_accelerator_type(), "cpu", *served])
    return [Undescribed(name, device) for device in wanted if device in served]


def _by_preference(plugins: list[BasePlugin]) -> list[BasePlugin]:
    def preference(plugin: BasePlugin) -> tuple[int, str, bool, bool, int, str]:
        device = plugin.device_type
        return (
            -max(other.priority for other in plugins if other.device_type == device),
            device,
            plugin.name != registration.torch_default(device),
            not plugin.default_for_device,
            -plugin.priority,
            plugin.name,
        )

    return sorted(plugins, key=preference)


def _carriers(name: str | None = None) -> list[Plugin]:
    return [
        plugin
        for plugin in _by_preference(registry.plugins())
        if isinstance(plugin, Plugin) and plugin.any_device and name in (None, plugin.name)
    ]


def _accelerator_type() -> str:
    """Return the device that torch was built or extended for, present or not."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator.type if accelerator else "cpu"
