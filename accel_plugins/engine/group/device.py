"""A rank's device, which its program may choose before a group is made, or else until its first call."""

from __future__ import annotations

import contextvars
import threading
import weakref

import torch

from accel_plugins.api.plugin import Plugin, is_guessing
from accel_plugins.support.placement import local_rank_in_job

_lock = threading.RLock()
#: By type of device. The groups that were given no device share one.
_choices: weakref.WeakValueDictionary[str, DeviceChoice] = weakref.WeakValueDictionary()


class DeviceChoice:
    """``device`` has no index until it is settled, and then never changes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        module = None if self.is_settled else torch.get_device_module(device)
        #: ``None`` if the device's module doesn't say. Asking for the current device would make it true.
        self._was_in_use: bool | None = getattr(module, "is_initialized", lambda: None)()
        #: The index that is current unless the program has chosen.
        self._default, self._has_guessed = 0, False

    @classmethod
    def of(cls, device: torch.device) -> DeviceChoice:
        """Return the choice for a group's device, which has no index if the group was given none."""
        if device.type == "cpu" or device.index is not None:
            return cls(device)
        with _lock:
            return _choices.get(device.type) or _choices.setdefault(device.type, cls(device))

    @property
    def is_settled(self) -> bool:
        return self.device.type == "cpu" or self.device.index is not None

    def has_chosen(self) -> bool:
        return self.is_settled or torch.accelerator.current_device_index() != self._default

    def begin(self, plugin: Plugin, global_rank: int, world_size: int, any_has_chosen: bool) -> None:
        """Guess, unless the program has chosen. Device 0 counts if it has used the device's module at all."""
        if self.is_settled:
            return
        # A launcher may show each rank only its own device.
        local_index = local_rank_in_job(global_rank, world_size) % plugin.probe().devices
        is_kept = any_has_chosen if self._was_in_use is None else self._was_in_use
        if not (self.has_chosen() or is_kept or self._has_guessed):
            context = contextvars.copy_context()
            context.run(is_guessing.set, not any_has_chosen)
            self._default, self._has_guessed = context.run(plugin.bind, local_index).index, True
        if any_has_chosen:
            self.settle(None)

    def settle(self, wanted: torch.device | None) -> None:
        """Take the device of a call's tensors, or else the current one, unless one has been taken."""
        with _lock:
            if not self.is_settled:
                self.device = wanted if wanted and wanted.type == self.device.type else self._current()

    def _current(self) -> torch.device:
        return torch.device(self.device.type, torch.accelerator.current_device_index())
