"""FSDP and distributed checkpoint ask a device's module for streams and events, which a young one lacks."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

from accel_plugins.support.synchronizing import has_streams, synchronize, synchronize_accelerator


def supply_streams() -> None:
    """Add what the module lacks, and replace nothing. The device is left alone until one is used."""
    module = torch.get_device_module(torch._C._get_privateuse1_backend_name())
    # A vendor's own kind of stream may not go with torch's.
    can_mix = not hasattr(module, "Stream") or module.Stream is torch.Stream
    supplies = {"Stream": Stream, "Event": Event, "current_stream": current_stream, "stream": stream}
    for name, value in {**(supplies if can_mix else {}), "synchronize": synchronize_accelerator}.items():
        if not hasattr(module, name):
            setattr(module, name, value)


class Event:
    """torch's own where the device has streams. On one queue, all that follows an event is behind it."""

    def __new__(cls, enable_timing: bool = False, **options: Any) -> Any:
        if has_streams(device := _device(None)):
            return torch.Event(device, enable_timing=enable_timing, **options)
        return super().__new__(cls)

    def record(self, stream: object = None) -> None:
        pass

    wait = record

    def synchronize(self) -> None:
        synchronize(_device(None))

    def query(self) -> bool:
        self.synchronize()
        return True


class Stream(torch.Stream):
    """torch's own where the device has streams, and otherwise its one queue."""

    def __new__(cls, device: Any = None, priority: int = 0) -> Any:
        if has_streams(device := _device(device)):
            return torch.Stream(device, priority=priority)
        _allow_record_stream()
        kind = torch._C._autograd.DeviceType.PrivateUse1.value
        return super().__new__(cls, stream_id=0, device_index=device.index, device_type=kind)  # type: ignore[call-arg]

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        pass

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def wait_event(self, event: object) -> None:
        pass

    wait_stream = wait_event  # type: ignore[assignment]
    synchronize, query = Event.synchronize, Event.query  # type: ignore[assignment]

    def record_event(self, event: Any = None) -> Any:
        return event or Event()


def current_stream(device: Any = None) -> torch.Stream:
    return (
        torch.accelerator.current_stream(device) if has_streams(device := _device(device)) else Stream(device)
    )


def stream(chosen: torch.Stream | None) -> contextlib.AbstractContextManager[Any]:
    if chosen is None or isinstance(chosen, Stream):
        return contextlib.nullcontext()
    # A Stream keeps the state of `with` in itself, so each use needs its own.
    return torch.Stream(
        stream_id=chosen.stream_id, device_index=chosen.device_index, device_type=chosen.device_type
    )


def _device(given: torch.device | str | int | None) -> torch.device:
    name = torch._C._get_privateuse1_backend_name()
    index = given if given is None or isinstance(given, int) else torch.device(given).index
    if index is None:
        index = getattr(torch.get_device_module(name), "current_device", int)()
    return torch.device(name, index)


@functools.cache
def _allow_record_stream() -> torch.library.Library:
    """On one queue no memory is reused too early. The kernel lasts as long as the library."""
    library = torch.library.Library("aten", "IMPL")
    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::record_stream", "PrivateUse1"):
        library.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
    return library
