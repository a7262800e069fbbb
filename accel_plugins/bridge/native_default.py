"""Lets DDP use a vendor's own backend that torch picked by itself, or from a list of backends.

Up to 2.13 torch then records gloo, or nothing, as the group's main backend, and DDP can't find that.
The creator is the vendor's, so the repair has to go round torch's function that calls it.
"""

from __future__ import annotations

import functools
from typing import Any

from torch.distributed import ProcessGroup, distributed_c10d

from accel_plugins.bridge import torch_release

_repaired_names: set[str] = set()


def repair_default_backend(name: str) -> None:
    """Repair every later group that has this backend. Other groups stay as torch makes them."""
    if not _repaired_names and torch_release() <= (2, 13):
        distributed_c10d._new_process_group_helper = _repairing(distributed_c10d._new_process_group_helper)
    _repaired_names.add(name)


def _repairing(make_group: Any) -> Any:
    @functools.wraps(make_group)
    def make_and_repair(*args: Any, **kwargs: Any) -> Any:
        group, store = make_group(*args, **kwargs)
        if type(group) is ProcessGroup:
            pairs = distributed_c10d._world.pg_backend_config.get(group, "").split(",")
            names = {pair.partition(":")[2] for pair in pairs}
            if names & _repaired_names and "nccl" not in names:
                group._set_default_backend(ProcessGroup.BackendType.CUSTOM)
        return group, store

    return make_and_repair
