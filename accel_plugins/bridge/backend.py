"""The object behind a c10d ``Backend``: an Adapter's operations, and the group's life as torch sees it."""

from __future__ import annotations

import weakref
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import PrefixStore, ProcessGroup, Store

from accel_plugins.bridge import bridge_name
from accel_plugins.bridge.adapter import Adapter
from accel_plugins.communicator import GroupInfo
from accel_plugins.engine.group import Group

# torch can drop the Python half of a Backend that it still uses, as it does under TORCH_DISTRIBUTED_DEBUG.
_alive: dict[EngineBackend, Any] = {}


class EngineBackend(Adapter):
    def __init__(self, group: Group, pg_options: Any) -> None:
        super().__init__(group)
        self._pg_options = pg_options
        self._last_split: weakref.ref[EngineBackend] | None = None
        self._split_store: Store | None = None
        self.rank, self.size = group.rank, len(group.global_ranks)
        self.name = group.plugin.name
        self.timeout = timedelta(seconds=group.collectives.timeout)
        self.supports_coalescing = group.plugin.capabilities.supports_coalescing
        self.supports_splitting = group.plugin.capabilities.supports_splitting

    def for_torch(self) -> Any:
        """Return the c10d ``Backend`` that forwards to this object."""
        if self not in _alive:
            _alive[self] = wrap(self)
        return _alive[self]

    def split(self, store: Store, ranks: list[int], name: str, timeout: timedelta) -> Any:
        """Return the backend of a new group of these group ranks, or ``None`` on a rank outside it."""
        if not self.supports_splitting:
            raise RuntimeError(f"backend {self.name!r} does not support splitting. Use new_group instead.")
        if self.rank not in ranks:
            return None
        # torch asks once for each of the backend's devices.
        child = self._last_split() if self._last_split else None
        if child is not None and child._split_store is store:
            return child.for_torch()
        groups = []
        for parent in self.groups:
            info = GroupInfo(
                store=PrefixStore(f"{parent.plugin.name}/{ranks}", store),
                rank=ranks.index(self.rank),
                size=len(ranks),
                global_ranks=tuple(parent.global_ranks[rank] for rank in ranks),
                name=name,
                device=parent.device,
                timeout=timeout,
                channel="collectives",
                pg_options=self._pg_options,
            )
            groups.append(Group(parent.plugin, info, parent.world_size))
        child = EngineBackend(groups[0], self._pg_options)
        child.groups, child._split_store = groups, store
        self._last_split = weakref.ref(child)
        return child.for_torch()

    def abort(self) -> None:
        for group in self.groups:
            group.abort()
        self._forget()

    def shutdown(self) -> None:
        for group in self.groups:
            group.shutdown()
        self._forget()

    def _forget(self) -> None:
        self._split_store = None
        _alive.pop(self, None)


def wrap(target: Any) -> Any:
    """Make a c10d ``Backend`` of an object that has EngineBackend's attributes and c10d's method names."""
    if bridge_name() == "Python":
        from accel_plugins.bridge.python_backend import PythonBackend

        return PythonBackend(target)
    from accel_plugins.bridge.cpp_backend import backend_class

    return backend_class()(target)


def unwrap(process_group: ProcessGroup, device: torch.device) -> EngineBackend | None:
    """Return the SDK's backend for this device in a group, if that is what the group has."""
    backend = process_group._get_backend(device)
    target = getattr(getattr(backend, "wrapped_pg", backend), "target", None)
    return target if isinstance(target, EngineBackend) else None


def engine_backend(process_group: ProcessGroup) -> EngineBackend | None:
    """Return the SDK's backend in a group, whichever device it serves."""
    return next(filter(None, (unwrap(process_group, device) for device in process_group._device_types)), None)
