"""The plugin of a backend that calls another for what that does right. The engine derives the rest."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from accel_plugins.api.capabilities import Capabilities
from accel_plugins.api.communicator import Communicator, GroupInfo
from accel_plugins.api.errors import PluginError
from accel_plugins.api.plugin import NativePlugin, Plugin, Probe
from accel_plugins.loading.known_faults import applies, installed_versions
from accel_plugins.loading.registry import registry
from accel_plugins.wrap.trust import trusted


class WrapPlugin(Plugin):
    """Reads its declaration off the wrapped backend's, less all that a known fault may touch."""

    #: The name under which ``torch.distributed`` knows the finished backend.
    wraps: str
    #: What that backend does, as ``accel-plugins test --capabilities`` wrote it. By default, its plugin's.
    observed: Capabilities | None = None

    def load(self) -> None:
        """Make the wrapped backend known to ``torch.distributed``. By default its plugin does."""
        from accel_plugins.bridge.registration import load_native

        if plugin := self._wrapped():
            load_native(plugin)

    def installed(self) -> bool:
        return super().installed() and ((plugin := self._wrapped()) is None or plugin.installed())

    def probe(self) -> Probe:
        return plugin.probe() if (plugin := self._wrapped()) and super().installed() else super().probe()

    def versions(self) -> Mapping[str, str]:
        return plugin.versions() if (plugin := self._wrapped()) else {}

    @property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        return self._declared

    @functools.cached_property
    def communicator(self) -> type[Communicator]:  # type: ignore[override]
        from accel_plugins.wrap.communicator import WrapCommunicator

        def connect(communicator: WrapCommunicator, group: GroupInfo) -> None:
            self.load()
            WrapCommunicator.__init__(communicator, group, self.wraps, self._described)

        return type(WrapCommunicator.__name__, (WrapCommunicator,), {"__init__": connect})

    @functools.cached_property
    def _described(self) -> Capabilities:
        plugin = self._wrapped()
        if (described := self.observed or (plugin.capabilities if plugin else None)) is None:
            raise PluginError(
                self.name,
                f"no plugin describes {self.wraps!r} on {self.device_type}. Install one, or set `observed` "
                "to "
                "what `accel-plugins test --capabilities` writes.",
            )
        return described

    @functools.cached_property
    def _declared(self) -> Capabilities:
        faults = self._described.known_faults
        versions = installed_versions([self]) if any(fault.versions for fault in faults) else {}
        present = [fault.cases for fault in faults if applies(fault, self.wraps, versions)]
        return trusted(self._described, present, self.device_type)

    def _wrapped(self) -> NativePlugin | None:
        described = (each for each in registry.named(self.wraps) if isinstance(each, NativePlugin))
        return next((each for each in described if each.device_type == self.device_type), None)
