"""When a connection closes, gloo wakes every wait but those for messages that are partly sent or received.

Only ``Work::abort`` ends such a wait, and torch has no Python binding for it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable

import torch
from torch.distributed import Work

_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)


def wake(work: Work) -> None:
    """Make the wait for gloo's send or receive return False. Nothing happens to any other Work."""
    instance = _pointer_at(id(work) + object.__basicsize__)  # where pybind11 keeps the C++ object's address
    if abort := _aborts().get(_pointer_at(instance)):
        abort(instance)


@functools.cache
def _aborts() -> dict[int, Callable[[int], None]]:
    """Return each class's method, by the pointer to its virtual table with which its objects start."""
    library = ctypes.CDLL(torch._C.__file__)
    found: dict[int, Callable[[int], None]] = {}
    for name in ("N4c10d16ProcessGroupGloo8SendWork", "N4c10d16ProcessGroupGloo8RecvWork"):
        with contextlib.suppress(AttributeError, ValueError):  # this build of torch doesn't export it
            table = ctypes.addressof(ctypes.c_char.in_dll(library, f"_ZTV{name}E"))
            abort = ctypes.CFUNCTYPE(None, ctypes.c_void_p)((f"_Z{name}5abortEv", library))
            found[table + 2 * _POINTER_BYTES] = abort
    return found


def _pointer_at(address: int) -> int:
    return ctypes.c_void_p.from_address(address).value or 0
