"""Makes a backend of torch's or a vendor's, outside torch's tables of groups."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions

from accel_plugins.api.communicator import GroupInfo
from accel_plugins.api.errors import SetupError


def make_native(name: str, info: GroupInfo, owner: dist.ProcessGroup | None = None) -> Any:
    """Return what ``init_process_group`` would make for this name: a ``Backend``, or a whole group."""
    place = info.store, info.rank, info.size
    getattr(dist.Backend, "_ensure_backend_registered", str)(name)
    if (registered := dist.Backend._plugins.get(name.upper())) is None:
        return _built_in(name, place, info)
    creator, takes_options = registered
    if not takes_options:
        return creator(*place, info.timeout)
    options: Any = _DistributedBackendOptions()
    options.store, options.group_rank, options.group_size = place
    options.timeout, options.group_id = info.timeout, info.name
    options.global_ranks_in_group = list(info.global_ranks)
    if hasattr(options, "process_group"):
        owner = owner or dist.ProcessGroup(*place)
        if info.device.index is not None:
            owner.bound_device_id = info.device
        options.process_group = owner
    return creator(options, info.pg_options)


def _built_in(name: str, place: tuple[Any, int, int], info: GroupInfo) -> Any:
    """Before 2.14 torch has no creators for its own."""
    if name not in ("gloo", "nccl", "xccl") or not dist.is_backend_available(name):
        raise SetupError(f"torch.distributed can't make a backend called {name!r} here. Import its package.")
    kind = getattr(dist, f"ProcessGroup{'Gloo' if name == 'gloo' else name.upper()}")
    if name == "gloo":
        return kind(*place, info.timeout)
    if not hasattr(kind, "Options"):
        return kind(*place)
    options = info.pg_options or kind.Options()
    options._timeout = info.timeout
    return kind(*place, options)
