"""The few facts that torch passes to no backend, found by their types among the callers' variables.

Nothing here depends on a function's name, since vendors replace torch's functions and users reuse the names.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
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


def destroy_being_run() -> Callable[[], None] | None:
    """Return what repeats the call of ``destroy_process_group`` that this thread is in, if it is in one."""
    destroy = inspect.unwrap(distributed_c10d.destroy_process_group)
    frame = next((each for each in _frames() if each.f_code is destroy.__code__), None)
    return frame and functools.partial(destroy, frame.f_locals[destroy.__code__.co_varnames[0]])


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
