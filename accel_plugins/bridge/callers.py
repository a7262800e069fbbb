"""The few facts that torch passes to no backend, found by their types among the callers' variables.

Nothing here depends on a function's name, since vendors replace torch's functions and users reuse the names.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from types import FrameType

import torch.distributed as dist
from torch.distributed import GradBucket, P2POp, ProcessGroup, distributed_c10d

_NEARBY = 10


def group_being_made() -> tuple[ProcessGroup, dict[str, str]] | None:
    """Return the group for which torch is calling a creator, and the backend that each device is to have."""
    for frame in _frames():
        values = list(frame.f_locals.values())
        config = next((each for each in values if type(each) is distributed_c10d.BackendConfig), None)
        group = next((each for each in values if type(each) is ProcessGroup), None)
        if config is not None and group is not None:
            return group, dict(config.get_device_backend_map())
    return None


def batch_being_started() -> list[P2POp] | None:
    """Return the list whose calls torch is making one at a time, for a backend without coalescing."""
    # A user's own loop over such a list is no batch: it may wait for each call before it makes the next.
    replacement = getattr(dist.batch_isend_irecv, "__code__", None)
    for frame in itertools.islice(_frames(), _NEARBY):
        if frame.f_globals is vars(distributed_c10d) or frame.f_code is replacement:
            for value in frame.f_locals.values():
                if type(value) is list and value and isinstance(value[0], P2POp):
                    return value
    return None


def is_in_ddp_hook() -> bool:
    """DDP insists that a communication hook calls its second parameter ``bucket``."""
    return any(
        "bucket" in frame.f_code.co_varnames and isinstance(frame.f_locals.get("bucket"), GradBucket)
        for frame in itertools.islice(_frames(), _NEARBY)
    )


def is_torchs_own_hook() -> bool:
    """Say whether the nearest caller outside the SDK is one of the communication hooks that torch ships."""
    modules = (frame.f_globals.get("__name__", "") for frame in _frames())
    caller = next((module for module in modules if not module.startswith("accel_plugins.")), "")
    return caller.startswith("torch.distributed.algorithms.ddp_comm_hooks.")


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
