"""What torch can do with a device, and how one of the engine's threads takes it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable

import torch

from accel_plugins.engine.threads import EngineThread
from accel_plugins.loading.registry import registry
from accel_plugins.support.synchronizing import has_streams, is_accelerator

#: A smaller copy gains too little from pinned memory.
LEAST_PINNED_BYTES = 128 << 10
#: torch keeps pinned memory for reuse, and a message is staged whole.
_PINNED_MESSAGE_BYTES = range(LEAST_PINNED_BYTES, (64 << 20) + 1)


@functools.cache
def can_pin(device: torch.device) -> bool:
    """Say whether copies between the device and pinned memory can go on beside the host's work."""
    try:
        return has_streams(device) and torch.empty(1, device="cpu", pin_memory=True).is_pinned()
    except (RuntimeError, NotImplementedError):
        return False


def can_record_stream(stream: torch.Stream) -> bool:
    """Say whether the device's allocator can be told that another stream uses a tensor."""
    try:
        torch.empty(1, device=stream.device).record_stream(stream)
    except (RuntimeError, NotImplementedError):
        return False
    return True


def message_buffer(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return flat room on ``device`` for a message's values. It is pinned where that speeds their copy."""
    is_pinned = device.type == "cpu" and like.nbytes in _PINNED_MESSAGE_BYTES and can_pin(like.device)
    return torch.empty(like.numel(), dtype=like.dtype, device=device, pin_memory=is_pinned)


def make_current(device: torch.device) -> None:
    """Give this thread the device, if it is one of the engine's. A user's thread is left as it is.

    A new thread is on device 0, where dropping an event or leaving a stream would make a context.
    """
    thread = threading.current_thread()
    if isinstance(thread, EngineThread) and thread.device != device and is_accelerator(device):
        thread.device = device
        if device.index not in (None, torch.accelerator.current_device_index()):
            torch.accelerator.set_device_index(device.index)
        for plugin in registry.plugins():
            if plugin.device_type == device.type and plugin.installed():
                plugin.prepare_thread()


class GroupDevices:
    """A group's own device, and the others that its calls have used, as those of a CPU backend may.

    Any of its threads can be the last to hold a call, and so be the one to destroy that call's events.

    :param own: Returns the group's own, which its first call may decide.
    """

    def __init__(self, own: Callable[[], torch.device]) -> None:
        self._own = own
        self.others: list[torch.device] = []

    def make_current(self) -> None:
        for device in (self._own(), *self.others):
            make_current(device)


def is_capturing(device: torch.device) -> bool:
    """Say whether the device's current stream is being captured into a graph."""
    if hasattr(torch.Stream, "is_capturing"):
        return torch.accelerator.current_stream(device).is_capturing()
    return getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)()
