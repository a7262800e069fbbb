"""Tells torch about the plugins: at the end of its own import, and whenever one is registered by hand."""

from __future__ import annotations

import functools
import warnings
from typing import TypeVar

from accel_plugins.api.plugin import BasePlugin, NativePlugin
from accel_plugins.loading.registry import registry

PluginClass = TypeVar("PluginClass", bound=type[BasePlugin])


def register_backends() -> None:
    """The ``torch.backends`` hook. An exception here would break ``import torch``."""
    try:
        import torch.distributed

        if torch.distributed.is_available():
            _keep_torch_informed()
    except Exception as error:
        warnings.warn(f"accel-plugins could not register its backends: {error!r}", stacklevel=1)


def register(plugin_class: PluginClass) -> PluginClass:
    """Register a plugin in this process, without an entry point. Works as a class decorator.

    :raises PluginError: If the declaration is wrong, or the backend's name is taken.
    """
    _keep_torch_informed()
    plugin = registry.add(plugin_class, refuse_clash=True)
    registry.find(plugin.name, plugin.device_type)
    return plugin_class


def _keep_torch_informed() -> None:
    from accel_plugins.bridge.registration import announce, install_replacements

    install_replacements()
    registry.watch(functools.partial(announce, prepare=_prepare_native))


def _prepare_native(plugin: NativePlugin) -> None:
    from accel_plugins.detection.start import prepare_on_first_use

    prepare_on_first_use(plugin)
