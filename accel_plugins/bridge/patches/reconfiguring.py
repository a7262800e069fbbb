"""Lets a Python backend's rank and size change.

torch reads them, in C++ too, from two members that only a C++ subclass can set. So they are set through
``ctypes``, at the place where a trial object shows them to be.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from typing import Any

import torch
from torch._C._distributed_c10d import Backend
from torch.distributed import ProcessGroup, Work

from accel_plugins.api.errors import SetupError
from accel_plugins.bridge import tables

#: They follow a table of virtual functions and the reference counts, and much else follows them.
_SEARCHED_BYTES = 64
_TRIAL = 0x1234567, 0x7654321


def let_rank_and_size_change() -> None:
    from accel_plugins.bridge.python_backend import PythonBackend

    original = PythonBackend.reconfigure

    @functools.wraps(original)
    def reconfigure(backend: PythonBackend, options: Any) -> Work:
        members, target = _rank_and_size(backend), backend.target
        group = target.torchs_group()
        try:
            work = original(backend, options)
        finally:
            members[:] = target.rank, target.size
        if group is not None:
            tables.set_members(group, target.groups[0].info.global_ranks, target.token)
            if group is torch.distributed.group.WORLD:
                tables.share_default_store(target.token)
        return work

    PythonBackend.reconfigure = reconfigure  # type: ignore[method-assign, assignment]


def _rank_and_size(backend: Backend) -> Any:
    if (offset := _offset()) > 0:
        members = (ctypes.c_int * 2).from_address(_address(backend) + offset)
        if list(members) == [Backend.rank(backend), Backend.size(backend)]:
            return members
    raise SetupError(
        f"accel-plugins can't find where torch {torch.__version__} keeps a backend's rank and size, so it "
        "can't reconfigure a group. Upgrade accel-plugins."
    )


@functools.cache
def _offset() -> int:
    trial = type("Trial", (Backend,), {})(*_TRIAL)
    return ctypes.string_at(_address(trial), _SEARCHED_BYTES).find(struct.pack("ii", *_TRIAL))


def _address(backend: Any) -> int:
    """Only a group tells it. A group also passes on its own bound device."""
    group, custom = ProcessGroup(0, 1), ProcessGroup.BackendType.CUSTOM  # type: ignore[call-arg, arg-type]
    group.bound_device_id = backend.bound_device_id
    group._register_backend(torch.device("cpu"), custom, backend)
    return group._backend_id(custom)
