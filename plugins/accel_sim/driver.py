"""Calls into the device's C++ part, and queues Python functions on its streams."""

from __future__ import annotations

import atexit
import ctypes
import functools
import itertools
from collections.abc import Callable
from pathlib import Path

from accel_plugins import build_extension
from accel_sim import settings

_SOURCE = Path(__file__).parent / "csrc" / "sim_device.cpp"

#: What the variables said when the device was started.
device_count = 0
has_streams = True

_host_functions: dict[int, Callable[[], object]] = {}
_numbers = itertools.count()


@functools.cache
def load() -> ctypes.CDLL:
    """Compile and load the C++ part. This leaves torch as it is."""
    library = ctypes.CDLL(str(build_extension(_SOURCE, alternative=f"unset {settings.COUNT}")))
    library.sim_install.restype = ctypes.c_bool
    library.sim_contexts.restype = ctypes.c_uint64
    library.sim_graph_new.restype = ctypes.c_void_p
    for name in ("sim_launch", "sim_graph_begin", "sim_graph_end", "sim_graph_replay"):
        getattr(library, name).restype = ctypes.c_char_p
    return library


def check(error: bytes | None) -> None:
    """Raise the error that a C function has returned, if any."""
    if error is not None:
        raise RuntimeError(error.decode(errors="replace"))


def start() -> bool:
    """Give torch the device's allocator, streams and kernels. Returns false if it has another's."""
    global device_count, has_streams
    device_count, has_streams = settings.device_count(), settings.has_streams()
    if not load().sim_install(device_count, settings.is_minimal(), has_streams, _call_host_function):
        return False
    if has_streams:
        exchange_schedule(settings.schedule())
    atexit.register(load().sim_stop)
    return True


def exchange_schedule(name: str) -> str:
    """Switch to a schedule, and return the one that was in force."""
    return settings.SCHEDULES[load().sim_exchange_schedule(settings.SCHEDULES.index(name))]


def launch(function: Callable[[], object], index: int) -> None:
    """Queue ``function`` on the current stream of a device that has streams."""
    number = next(_numbers)
    _host_functions[number] = function
    check(load().sim_launch(index, ctypes.c_int64(number)))


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_bool, ctypes.c_bool)
def _call_host_function(number: int, runs: bool, forgets: bool) -> None:
    try:
        function = _host_functions.pop(number) if forgets else _host_functions[number]
        if runs:
            function()
    except BaseException as error:
        message = f"work queued on a sim stream failed: {type(error).__name__}: {error}"
        load().sim_fail(message.encode(errors="replace"))
