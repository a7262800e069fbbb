"""Puts backend names and device defaults into torch's tables. It runs during ``import torch``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.distributed import Backend

from accel_plugins.plugin import BasePlugin, Plugin
from accel_plugins.registry import Broken, registry

# torch reads "privateuseone" as whatever that slot has been renamed to.
_ANY_DEVICE = ("cpu", "cuda", "xpu", "hpu", "mtia", "mps", "xla", "privateuseone")
_our_names: set[str] = set()


def announce(name: str) -> None:
    """Bring torch up to date with the plugins called ``name``."""
    plugins = registry.named(name)
    built_with_sdk = [plugin for plugin in plugins if isinstance(plugin, Plugin)]
    if name in _our_names or not _is_taken(name):
        if built_with_sdk or not plugins:
            # A broken plugin keeps its name, so that using it gives the reason.
            devices = [device for plugin in built_with_sdk for device in _devices(plugin)] or ["cpu"]
            register_name(name, functools.partial(_create_backend, name), devices)
    else:
        for plugin in built_with_sdk:
            problem = "torch.distributed already uses that name. Give the plugin another `name`."
            registry.report(Broken(name, plugin.device_type, problem))
    for usable in registry.named(name):
        _fill_default(usable)


def register_name(name: str, creator: Callable[[Any, Any], Any], devices: list[str]) -> None:
    """Register a backend without making it any device's default."""
    defaults = Backend.default_device_backend_map
    before = dict(defaults)
    Backend.register_backend(name, creator, extended_api=True, devices=list(dict.fromkeys(devices)))
    defaults.clear()
    defaults.update(before)
    _our_names.add(name)


def _is_taken(name: str) -> bool:
    return name in Backend.backend_list or hasattr(Backend, name.upper())


def _devices(plugin: Plugin) -> tuple[str, ...]:
    return _ANY_DEVICE if plugin.any_device else (plugin.device_type,)


def _fill_default(plugin: BasePlugin) -> None:
    defaults = Backend.default_device_backend_map
    if not plugin.default_for_device or defaults.get(plugin.device_type, "fake") != "fake":
        return
    try:
        if plugin.installed():
            defaults[plugin.device_type] = plugin.name
    except Exception as error:
        registry.report(Broken(plugin.name, plugin.device_type, f"`installed` raised {error!r}. Fix it."))


def _create_backend(name: str, options: Any, pg_options: Any) -> Any:
    from accel_plugins.bridge.factory import create_backend

    return create_backend(name, options, pg_options)
