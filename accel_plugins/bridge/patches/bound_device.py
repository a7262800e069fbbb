"""torch passes the world's ``device_id`` to every new group, even one that has no backend for that device."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, distributed_c10d

#: The worlds that ``accel_plugins.init_process_group`` has bound. Any other stays as torch has it.
worlds: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


def keep_from_other_backends() -> None:
    """This goes round the caller of the function that torch-npu replaces, and so outlasts that."""
    new_group = distributed_c10d._new_group_with_tag

    @functools.wraps(new_group)
    def new_unbound_group(*args: Any, **kwargs: Any) -> Any:
        world, backend = dist.group.WORLD, args[2] if len(args) > 2 else kwargs.get("backend")
        device = world.bound_device_id if world is not None and world in worlds else None
        if world is None or device is None or not backend or _is_the_worlds(backend, device):
            return new_group(*args, **kwargs)
        # Unbound, the ranks outside the group also don't wait in a split that its members never make.
        world.bound_device_id = None
        try:
            return new_group(*args, **kwargs)
        finally:
            world.bound_device_id = device

    distributed_c10d._new_group_with_tag = new_unbound_group


def _is_the_worlds(backend: str, device: torch.device) -> bool:
    """Say whether the device would have the same backend in the new group as it has in the world."""
    worlds_own = _backend_for(device, dist.get_backend_config())
    return _backend_for(device, str(distributed_c10d.BackendConfig(dist.Backend(backend)))) == worlds_own


def _backend_for(device: torch.device, config: str) -> str | None:
    pairs = (pair.partition(":") for pair in config.split(","))
    backends = {device_type: name for device_type, _, name in pairs}
    is_renamed = device.type == torch._C._get_privateuse1_backend_name()
    return backends.get(device.type, backends.get("privateuseone") if is_renamed else None)
