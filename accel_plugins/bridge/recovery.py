"""``lost_ranks``."""

from __future__ import annotations

import torch.distributed as dist
from torch.distributed import ProcessGroup

from accel_plugins.api.errors import SetupError
from accel_plugins.bridge.backend import engine_backend


def lost_ranks(group: ProcessGroup | None = None) -> list[int]:
    """Return the group ranks that are dead or absent, in order, as ``shrink_group`` takes them.

    A rank is dead if its process has ended, has been silent for the group's timeout, or has destroyed the
    group. It is absent if a collective timed out that it never came to. One that is only busy, holds the GIL
    or has aborted the group is neither. No other rank has to make this call, and those that do get the same
    answer.

    :param group: By default, the world.
    :raises SetupError: If the group's backend was not built with the SDK.
    :raises DistBackendError: If the store is gone, or this rank has destroyed the group.
    """
    group = group or dist.group.WORLD
    if not isinstance(group, ProcessGroup):
        raise SetupError("this rank is in no such group. Call init_process_group first, or ask on a member.")
    if (backend := engine_backend(group)) is None:
        raise SetupError(
            f"the group's backend ({group.name()}) is not built with the SDK, so it has no liveness probe."
        )
    return backend.membership.lost_ranks()
