"""For adapters whose process outlives a peer: turns a failure on a stream into an exception."""

from __future__ import annotations

import torch
from torch.distributed import ProcessGroup

from accel_plugins.bridge.backend import engine_backend
from accel_plugins.engine.group.group import Group
from accel_plugins.support.synchronizing import has_streams


def engine_groups(process_group: ProcessGroup | None) -> list[Group]:
    backend = None if process_group is None else engine_backend(process_group)
    return backend.groups if backend else []


def handle_failures(process_group: ProcessGroup) -> None:
    """Keep a failure from ending the process. The caller must then look for one before it uses a result."""
    for group in engine_groups(process_group):
        group.health.is_handled = True


def find_failure(process_group: ProcessGroup | None) -> Exception | None:
    """Return what has stopped the group, once the collectives that are only queued have ended."""
    for group in engine_groups(process_group):
        group.wait_for_collectives()
        try:
            # A kernel that failed has left its stream too, and the watchdog may not have looked yet.
            for channel in (group.collectives, *group.messages.channels):
                for transport in channel.transports:
                    transport.check()
        except Exception as error:
            group.health.fail_with(error, None)
        if group.health.failure is not None:
            group.health.is_reported = True
            return group.health.error()
    return None


def confirm(process_group: ProcessGroup) -> None:
    """Wait for this thread's blocking calls to leave their stream, and raise if one has failed."""
    device = process_group.bound_device_id
    try:
        if device is not None and has_streams(device):
            torch.accelerator.current_stream(device).synchronize()
    finally:
        if failure := find_failure(process_group):
            raise failure
