"""Loads the device's C++ part into torch, and queues Python functions on its streams."""

from __future__ import annotations

import atexit
import ctypes
import functools
import itertools
from collections.abc import Callable
from pathlib import Path

import torch

from accel_plugins import SetupError, build_extension
from accel_sim import settings

_SOURCE = Path(__file__).parent / "csrc" / "sim_device.cpp"

#: What the variables said when the device was installed.
device_count = 0
is_minimal = False

_host_functions: dict[int, Callable[[], object]] = {}
_numbers = itertools.count()


def is_installed() -> bool:
    return _slot_owner() == "sim"


def check_installable() -> None:
    """Raise if the device can't be added to this process. Compiles it, but leaves torch as it is."""
    settings.validate()
    if _slot_owner() not in ("privateuseone", "sim"):
        raise _slot_taken(f"the {_slot_owner()!r} device")
    _library()


def install() -> None:
    """Add the device to torch, once. This must come before the process's first backward pass."""
    global device_count, is_minimal
    if is_installed():
        return
    if settings.device_count() == 0:
        raise SetupError(
            f"the sim device is off. Set {settings.COUNT} to the number of devices that you want."
        )
    check_installable()
    device_count, is_minimal = settings.device_count(), settings.is_minimal()
    if not _library().sim_install(device_count, is_minimal, _call_host_function):
        raise _slot_taken("another package")
    from accel_sim import device_module

    torch.utils.rename_privateuse1_backend("sim")
    torch.utils.generate_methods_for_privateuse1_backend()
    torch._register_device_module("sim", device_module)
    if not is_minimal:
        exchange_schedule(settings.schedule())
    atexit.register(_library().sim_stop)


def exchange_schedule(name: str) -> str:
    """Switch to a schedule, and return the one that was in force."""
    return settings.SCHEDULES[_library().sim_exchange_schedule(settings.SCHEDULES.index(name))]


def launch(function: Callable[[], object], index: int) -> None:
    """Queue ``function`` on the current stream of a device that has streams."""
    number = next(_numbers)
    _host_functions[number] = function
    _library().sim_launch(index, ctypes.c_int64(number))


@ctypes.CFUNCTYPE(None, ctypes.c_int64)
def _call_host_function(number: int) -> None:
    try:
        _host_functions.pop(number)()
    except BaseException as error:
        message = f"work queued on a sim stream failed: {type(error).__name__}: {error}"
        _library().sim_fail(message.encode(errors="replace"))


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(build_extension(_SOURCE, alternative=f"unset {settings.COUNT}")))
    library.sim_install.restype = ctypes.c_bool
    return library


def _slot_owner() -> str:
    return torch._C._get_privateuse1_backend_name()


def _slot_taken(owner: str) -> SetupError:
    return SetupError(
        f"sim needs torch's one privateuseone slot, but {owner} holds it. "
        "Use an environment without that vendor's package."
    )
