"""``torch.sim``: what torch expects of a device's module, and the simulator's own controls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch

from accel_sim import driver, graphs, settings

Device = torch.device | str | int | None

Stream = torch.Stream
Event = torch.Event
graph = graphs.graph
thread_capture_mode = graphs.thread_capture_mode

#: A device without streams lacks these, as a young one does.
NEED_STREAMS = ("Stream", "Event", "current_stream", "default_stream", "set_stream", "stream")

_is_used = False


def schedules() -> tuple[str, ...]:
    """Return the orders in which the device can run its streams."""
    return settings.SCHEDULES if driver.has_streams else ()


@contextlib.contextmanager
def schedule(name: str) -> Iterator[None]:
    """Run the streams of every device in the order ``name``, one of ``schedules()``."""
    if name not in schedules():
        raise ValueError(
            f"this sim device has no schedule {name!r}. It has: {', '.join(schedules()) or 'none'}."
        )
    previous = driver.exchange_schedule(name)
    try:
        yield
    finally:
        driver.exchange_schedule(previous)


def launch(kernel: Callable[..., object], *tensors: torch.Tensor) -> None:
    """Queue ``kernel`` on the current stream. It is called with a CPU view of each tensor's memory.

    Like a real kernel it does not keep the tensors allocated, and must not use the device itself. If it
    raises, so does the next call that waits for the stream. Without streams it runs at once. During a
    capture it does not run, and each replay calls it.
    """
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        raise RuntimeError(
            f"a kernel's tensors must be on one device, but are on {sorted(map(str, devices))}."
        )
    with torch.no_grad():
        call = functools.partial(kernel, *map(torch.ops.accel_sim.host_view, tensors))
    if driver.has_streams:
        driver.launch(call, _index(devices.pop() if devices else None))
    else:
        call()


def memory_allocated(device: Device = None) -> int:
    """Return the bytes that tensors hold on a device."""
    return torch.ops.accel_sim.memory_allocated(_device(device))


def contexts() -> list[int]:
    """Return the indices of the devices on which this process has made a context."""
    bits = driver.load().sim_contexts()
    return [index for index in range(driver.device_count) if bits >> index & 1]


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    """Say whether the process has used or chosen a device."""
    return _is_used


def device_count() -> int:
    return driver.device_count


def current_device() -> int:
    return torch.accelerator.current_device_index()


def set_device(device: Device) -> None:
    torch.accelerator.set_device_index(_index(device))


def device(device: Device) -> AbstractContextManager[None]:
    return torch.accelerator.device_index(_index(device))


def synchronize(device: Device = None) -> None:
    torch.accelerator.synchronize(_index(device))


def current_stream(device: Device = None) -> torch.Stream:
    return torch.accelerator.current_stream(_index(device))


def is_current_stream_capturing() -> bool:
    return bool(driver.load().sim_is_capturing(current_device()))


def default_stream(device: Device = None) -> torch.Stream:
    current = current_stream(device)
    return torch.Stream(stream_id=0, device_index=current.device_index, device_type=current.device_type)


def set_stream(stream: torch.Stream) -> None:
    torch.accelerator.set_stream(stream)


@contextlib.contextmanager
def stream(stream: torch.Stream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    # A Stream keeps the state of `with` in itself, so each use needs its own.
    with torch.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    ):
        yield


def manual_seed(seed: int) -> None:
    _generator(None).manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for index in range(driver.device_count):
        _generator(index).manual_seed(seed)


def initial_seed() -> int:
    return _generator(None).initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    _generator(device).set_state(new_state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def _lazy_init() -> None:
    """torch calls this before the device's first use."""
    global _is_used
    _is_used = True


def _is_in_bad_fork() -> bool:
    return False


def _index(device: Device) -> int:
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "sim":
            raise ValueError(f"expected a sim device, but got {device}.")
        device = device.index
    return current_device() if device is None else device


def _device(device: Device) -> torch.device:
    return torch.device("sim", _index(device))


def _generator(device: Device) -> torch.Generator:
    return _default_generators()[_index(device)]


@functools.cache
def _default_generators() -> list[torch.Generator]:
    # torch.compile reads the RNG state under modes that would trace this operator.
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return [torch.ops.accel_sim.default_generator(_device(index)) for index in range(driver.device_count)]
