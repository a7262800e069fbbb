"""Puts backend names and device defaults into torch's tables. It runs during ``import torch``."""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
import traceback
from collections import UserList
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.distributed import Backend, ProcessGroup

from accel_plugins.api.errors import PluginError
from accel_plugins.api.plugin import BasePlugin, NativePlugin, Plugin, device_types
from accel_plugins.bridge import patches, replacement
from accel_plugins.bridge.patches import default_backend
from accel_plugins.loading.registry import Broken, registry

_our_names: set[str] = set()
# The creator that holds each native backend's name until the vendor's package registers the real one.
_placeholders: dict[str, Callable[[Any, Any], Any]] = {}
default_backend.hidden.append(lambda name: name in _our_names or _is_placeholder(name))


class _PresentDevices(UserList[str]):
    """Those of a backend's types of device that this host has. It looks when it is read, not on import."""

    def __init__(self, candidates: Iterable[str] = ()) -> None:
        self._candidates = list(candidates)

    @property
    def data(self) -> list[str]:  # type: ignore[override]
        slot = torch._C._get_privateuse1_backend_name()
        named = dict.fromkeys(slot if each == "privateuseone" else each for each in self._candidates)
        return [each for each in named if each == "cpu" or _is_present(each)]


class _BackendList(list[str]):
    """torch's list of names. To a vendor's package, one that is only held for it looks free."""

    def __contains__(self, name: object) -> bool:
        if isinstance(name, str) and _is_placeholder(name):
            packages = {package for plugin in registry.named(name) for package in plugin.requires}
            callers = (
                frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1))
            )
            outside_torch = next((each for each in callers if each.partition(".")[0] != "torch"), "")
            return outside_torch.partition(".")[0] not in packages
        return super().__contains__(name)

    def append(self, name: str) -> None:
        self.extend([] if super().__contains__(name) else [name])


def _is_present(device_type: str) -> bool:
    module = getattr(torch, device_type, None)
    if hasattr(module, "device_count"):  # unlike is_available, it starts no driver, which a fork would spoil
        return module.device_count() > 0  # type: ignore[union-attr]
    return module is not None or f"torch_{device_type}" in sys.modules


def announce(name: str, prepare: Callable[[NativePlugin], None]) -> None:
    """Bring torch up to date with the plugins called ``name``.

    :param prepare: Loads a native backend when torch first asks for it.
    """
    plugins = registry.named(name)
    built_with_sdk = [plugin for plugin in plugins if isinstance(plugin, Plugin)]
    if name in _our_names or not is_taken(name):
        if built_with_sdk or not plugins:
            # A broken plugin keeps its name, so that using it gives the reason.
            devices = [device for plugin in built_with_sdk for device in device_types(plugin)] or ["cpu"]
            register_name(name, functools.partial(_create_backend, name), devices)
            if any(plugin.any_device for plugin in built_with_sdk):
                Backend.backend_capability[name] = _PresentDevices(Backend.backend_capability[name])  # type: ignore[assignment]
    else:
        for plugin in built_with_sdk:
            problem = "torch.distributed already uses that name. Give the plugin another `name`."
            registry.report(Broken(name, plugin.device_type, problem))
    installed = [
        plugin
        for plugin in registry.named(name)
        if (plugin.default_for_device or isinstance(plugin, NativePlugin)) and _is_installed(plugin)
    ]
    if len(installed) == 1 and isinstance(installed[0], NativePlugin) and not is_taken(name):
        _placeholders[name] = functools.partial(_create_native_backend, installed[0], prepare)
        _register(name, _placeholders[name], [installed[0].device_type])
        Backend.backend_list = _BackendList(Backend.backend_list)
    if any(isinstance(usable, NativePlugin) for usable in installed) and _is_custom(name):
        default_backend.repaired.add(name)
        patches.apply("default_backend:set_for_vendors")
    for usable in installed:
        if usable.default_for_device and torch_default(usable.device_type, served=False) is None:
            Backend.default_device_backend_map[usable.device_type] = name


def install_replacements() -> None:
    """Put ``ACCEL_PLUGINS_REPLACE`` into effect, if it is set. The first request checks its value."""
    if replacement.is_requested():
        patches.apply("replacement:redirect_requests")
        patches.apply("replacement:allow_monitored_barrier")


def register_name(name: str, creator: Callable[[Any, Any], Any], devices: list[str]) -> None:
    """Register a backend without making it any device's default."""
    _register(name, creator, devices)
    _our_names.add(name)


def load_native(plugin: NativePlugin) -> None:
    """Have the vendor's package register its backend."""
    with name_released(plugin.name):
        plugin.load()
        if plugin.device_type not in torch_devices(plugin.name):
            raise PluginError(
                plugin.name,
                f"after `load()` torch.distributed has no such backend for {plugin.device_type}. Make `load` "
                "call Backend.register_backend, and check that no other vendor's package uses the name.",
            )


@contextlib.contextmanager
def name_released(name: str) -> Iterator[None]:
    """Let vendor code find its backend's name free. If it leaves it so, hold the name again."""
    if not _is_placeholder(name):
        yield
        return
    devices = torch_devices(name)
    del Backend._plugins[name.upper()]
    Backend.backend_list[:] = [each for each in Backend.backend_list if each != name]
    delattr(Backend, name.upper())
    try:
        yield
    finally:
        if not is_taken(name):
            _register(name, _placeholders[name], devices)


def torch_devices(name: str) -> list[str]:
    """Return the device types for which torch knows this backend."""
    return list(Backend.backend_capability.get(name, ())) if name in Backend.backend_list else []


def torch_default(device_type: str, served: bool = True) -> str | None:
    """Return torch's default backend for a device. ``fake`` counts as none.

    :param served: So does a backend that can't take the device's tensors, as gloo can't those of ``mps``.
    """
    name = Backend.default_device_backend_map.get(device_type, "fake")
    return None if name == "fake" or (served and device_type not in torch_devices(name)) else name


def _register(name: str, creator: Callable[[Any, Any], Any], devices: list[str]) -> None:
    patches.apply("default_backend:hide_our_names")
    defaults = Backend.default_device_backend_map
    before = dict(defaults)
    Backend.register_backend(name, creator, extended_api=True, devices=list(dict.fromkeys(devices)))
    defaults.clear()
    defaults.update(before)


def _is_custom(name: str) -> bool:
    return Backend.backend_type_map.get(name) == ProcessGroup.BackendType.CUSTOM


def _is_placeholder(name: str) -> bool:
    registered = Backend._plugins.get(name.upper())
    return registered is not None and registered.creator_fn is _placeholders.get(name)


def is_taken(name: str) -> bool:
    """Say whether torch has a use for this name."""
    return name in Backend.backend_list or hasattr(Backend, name.upper())


def _is_installed(plugin: BasePlugin) -> bool:
    try:
        return plugin.installed()
    except Exception as error:
        registry.report(Broken(plugin.name, plugin.device_type, f"`installed` raised {error!r}. Fix it."))
        return False


def _create_native_backend(
    plugin: NativePlugin, prepare: Callable[..., None], options: Any, pg_options: Any
) -> Any:
    prepare(plugin)
    creator, extended_api = Backend._plugins[plugin.name.upper()]
    if extended_api:
        return creator(options, pg_options)
    return creator(options.store, options.group_rank, options.group_size, options.timeout)


def _create_backend(name: str, options: Any, pg_options: Any) -> Any:
    from accel_plugins.bridge.factory import create_backend

    # The slot may have been renamed since, and `split_group(backend=name)` knows it only by its new name.
    slot, devices = torch._C._get_privateuse1_backend_name(), Backend.backend_capability[name]
    if isinstance(devices, list):
        devices[:] = dict.fromkeys(slot if each == "privateuseone" else each for each in devices)
    return create_backend(name, options, pg_options)


@atexit.register
def _shut_down_groups() -> None:
    """Registered this early so that it runs after the user's own exit handlers, which may use a group."""
    if lifetime := sys.modules.get("accel_plugins.engine.group.lifetime"):
        lifetime.shut_down_all()
