"""Has ``_set_pg_timeout``, which is how frameworks shorten a timeout up to 2.13, reach an SDK backend."""

from __future__ import annotations

import functools
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import ProcessGroup, distributed_c10d

from accel_plugins.bridge.backend import engine_backend, unwrap


def reach_our_backends() -> None:
    original = distributed_c10d._set_pg_timeout

    @functools.wraps(original)
    def set_pg_timeout(timeout: timedelta, group: ProcessGroup | None = None) -> None:
        target = group or dist.group.WORLD
        if isinstance(target, ProcessGroup) and (backend := engine_backend(target)):
            backend.set_timeout(timeout)
            if all(unwrap(target, device) for device in target._device_types):
                return
        original(timeout, group)

    distributed_c10d._set_pg_timeout = set_pg_timeout
