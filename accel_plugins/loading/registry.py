"""The plugins of this process: found by entry point, or registered by hand."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from accel_plugins.api.errors import PluginError, SetupError
from accel_plugins.api.plugin import BasePlugin, Plugin, definition_listeners
from accel_plugins.loading import validation

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "accel_plugins"
BLOCK_VARIABLE = "ACCEL_PLUGINS_BLOCK"
REPLACE_VARIABLE = "ACCEL_PLUGINS_REPLACE"


@dataclass(frozen=True)
class Broken:
    """A plugin that can't be used. ``device_type`` is ``None`` when it never got as far as saying."""

    name: str
    device_type: str | None
    problem: str


class Registry:
    """Loads the plugins on first use, and keeps the reason for each that can't be used."""

    def __init__(self) -> None:
        self._plugins: list[BasePlugin] = []
        self._unloaded: list[EntryPoint] | None = None
        self._failed: dict[str, Broken] = {}
        self._interrupted: dict[str, EntryPoint] = {}
        self._watcher: Callable[[str], None] | None = None
        #: The names of the entry points that were left unloaded at the user's wish.
        self.blocked: list[str] = []

    def plugins(self) -> list[BasePlugin]:
        """Return the usable plugins: those that loaded and have their name and device to themselves."""
        self._discover()
        return [plugin for plugin in self._plugins if len(self._claimants(plugin)) == 1]

    def broken(self) -> list[Broken]:
        """Return the plugins that failed to load, and the clashes."""
        self._discover()
        clashes = {}
        for plugin in self._plugins:
            if len(claimants := self._claimants(plugin)) > 1:
                classes = " and ".join(_class_path(type(claimant)) for claimant in claimants)
                problem = f"{classes} both claim it for {plugin.device_type}. Uninstall or rename one."
                clashes[plugin.name, plugin.device_type] = Broken(plugin.name, plugin.device_type, problem)
        return [*self._failed.values(), *clashes.values()]

    def named(self, name: str) -> list[BasePlugin]:
        """Return the usable plugins with this backend name, one for each device."""
        return [plugin for plugin in self.plugins() if plugin.name == name]

    def is_blocked(self, name: str) -> bool:
        return any(name == entry.partition(".")[0] for entry in self.blocked)

    def find(self, name: str, device_type: str | None = None) -> BasePlugin:
        """Return the plugin for a backend, or raise with the reason that there is none."""
        named = self.named(name)
        matches = [plugin for plugin in named if device_type in (None, plugin.device_type)]
        matches = matches or [plugin for plugin in named if isinstance(plugin, Plugin) and plugin.any_device]
        if len(matches) > 1:
            matches = [plugin for plugin in matches if plugin.installed()] or matches
        if len(matches) == 1:
            return matches[0]
        devices = " and ".join(plugin.device_type for plugin in named)
        if matches:
            raise SetupError(f"backend {name!r} exists for {devices}. Say which device you mean.")
        for broken in self.broken():
            if broken.name == name:
                raise PluginError(name, broken.problem)
        if self.is_blocked(name):
            raise SetupError(f"the plugin of backend {name!r} is blocked. Take it out of {BLOCK_VARIABLE}.")
        if named:
            raise SetupError(f"backend {name!r} serves {devices}, not {device_type}.")
        known = ", ".join(sorted({plugin.name for plugin in self.plugins()}))
        raise SetupError(f"no plugin provides the backend {name!r}. Installed: {known}.")

    def add(self, plugin_class: object, *, refuse_clash: bool = False) -> BasePlugin:
        """Validate a plugin class and add it, once. Two that clash are both unusable, if both get in."""
        for plugin in self._plugins:
            if type(plugin) is plugin_class:
                return plugin
        plugin = validation.instantiate(plugin_class)
        if refuse_clash and (rivals := self._claimants(plugin)):
            problem = (
                f"{_class_path(type(rivals[0]))} already has that name on {plugin.device_type}. Pick another."
            )
            raise PluginError(plugin.name, problem)
        self._plugins.append(plugin)
        self._announce(plugin.name)
        return plugin

    def watch(self, watcher: Callable[[str], None]) -> None:
        """Call ``watcher`` with each backend name, broken ones too, now and whenever its plugins change."""
        if self._watcher is None:
            self._discover()
            self._watcher = watcher
            names = [plugin.name for plugin in self._plugins] + [item.name for item in self._failed.values()]
            for name in dict.fromkeys(names):
                self._announce(name)

    def report(self, broken: Broken) -> None:
        """Withdraw a plugin that turned out to be unusable after it had loaded."""
        key = (broken.name, broken.device_type)
        self._plugins = [plugin for plugin in self._plugins if (plugin.name, plugin.device_type) != key]
        self._failed[f"{broken.name}.{broken.device_type}"] = broken

    def adopt(self, plugin_class: type[BasePlugin]) -> None:
        """Finish loading an entry point whose module was half imported, now that its class exists.

        That happens when the plugin's own ``import torch`` is the first in the process.
        """
        package = plugin_class.__module__.partition(".")[0]
        for entry in list(self._interrupted.values()):
            if entry.attr == plugin_class.__qualname__ and entry.module.partition(".")[0] == package:
                self._load(entry, lambda: plugin_class)

    def _discover(self) -> None:
        if self._unloaded is None:
            from importlib.metadata import entry_points

            entries = list(entry_points(group=ENTRY_POINT_GROUP))
            self.blocked = [entry.name for entry in entries if _is_blocked(entry.name)]
            self._unloaded = [entry for entry in entries if entry.name not in self.blocked]
        # Loading a plugin may import torch, whose hook comes back here and takes over the rest of the list.
        while self._unloaded:
            entry = self._unloaded.pop(0)
            self._load(entry, entry.load)
        for entry in list(self._interrupted.values()):
            if not _is_being_imported(entry.module):
                self._load(entry, entry.load)

    def _load(self, entry: EntryPoint, get_class: Callable[[], object]) -> None:
        self._interrupted.pop(entry.value, None)
        self._failed.pop(entry.value, None)
        try:
            self.add(get_class())
        except (Exception, SystemExit) as error:
            if isinstance(error, PluginError):
                problem = error.problem
            else:
                problem = f"loading {entry.value} raised {error!r}. Fix or uninstall its package."
                if _is_being_imported(entry.module):
                    self._interrupted[entry.value] = entry
            name, _, device_type = entry.name.partition(".")
            self._failed[entry.value] = Broken(name, device_type or None, problem)
            self._announce(name)

    def _announce(self, name: str) -> None:
        if self._watcher is not None:
            self._watcher(name)

    def _claimants(self, plugin: BasePlugin) -> list[BasePlugin]:
        key = (plugin.name, plugin.device_type)
        return [other for other in self._plugins if (other.name, other.device_type) == key]


def blocked_names() -> list[str]:
    return os.environ.get(BLOCK_VARIABLE, "").lower().replace(",", " ").split()


def _is_blocked(entry_name: str) -> bool:
    """An entry point is named after its backend, and may add a dot and its device."""
    return entry_name in blocked_names() or entry_name.partition(".")[0] in blocked_names()


def _class_path(plugin_class: type) -> str:
    return f"{plugin_class.__module__}:{plugin_class.__qualname__}"


def _is_being_imported(module: str) -> bool:
    parts = module.split(".")
    packages = (sys.modules.get(".".join(parts[:end])) for end in range(1, len(parts) + 1))
    return any(getattr(getattr(package, "__spec__", None), "_initializing", False) for package in packages)


registry = Registry()
definition_listeners.append(registry.adopt)
