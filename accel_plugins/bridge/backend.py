"""The object behind a c10d ``Backend``: an Adapter's operations, and the group's life as torch sees it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import ErrorType
from torch.distributed import PrefixStore, ProcessGroup, Store

from accel_plugins.bridge import estimates
from accel_plugins.bridge.adapter import Adapter
from accel_plugins.bridge.release import bridge_name
from accel_plugins.engine.group.group import Group

_SUSPENDED = "the group is suspended. Call resume() on all its ranks first."
# torch can drop the Python half of a Backend that it still uses, as it does under TORCH_DISTRIBUTED_DEBUG.
_alive: dict[EngineBackend, Any] = {}


class EngineBackend(Adapter):
    """Holds an engine group for each device, and replaces them on ``resume``.

    :param patience: How long ``shutdown`` waits for collectives that have been started.
    """

    def __init__(self, groups: list[Group], patience: float = float("inf")) -> None:
        super().__init__(groups)
        info, capabilities = groups[0].info, groups[0].plugin.capabilities
        self.rank, self.size, self.name, self.timeout = (
            info.rank,
            info.size,
            groups[0].plugin.name,
            info.timeout,
        )
        self.supports_coalescing = capabilities.supports_coalescing
        self.supports_splitting = capabilities.supports_splitting
        #: The user's ``pg_options`` for the next split, where torch can't carry them.
        self.split_options: Any = None
        self._patience = patience
        self._last_split: weakref.ref[EngineBackend] | None = None
        self._split_store: Store | None = None
        self._abort_hooks: dict[int, Callable[[], None]] = {}
        self._is_suspended = False

    @property
    def supports_time_estimate(self) -> bool:
        return (self.name, self.groups[0].info.device.type) in estimates.cost_models

    def for_torch(self) -> Any:
        """Return the c10d ``Backend`` that forwards to this object."""
        if self not in _alive:
            _alive[self] = wrap(self)
        return _alive[self]

    def split(self, store: Store, ranks: list[int], name: str, timeout: timedelta, pg_options: Any) -> Any:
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
            info = replace(
                parent.info,
                store=PrefixStore(f"{parent.plugin.name}/{ranks}", store),
                rank=ranks.index(self.rank),
                size=len(ranks),
                global_ranks=tuple(parent.info.global_ranks[rank] for rank in ranks),
                name=name,
                timeout=timeout,
                pg_options=parent.info.pg_options if pg_options is None else pg_options,
            )
            groups.append(Group(parent.plugin, info, parent.world_size))
        child = EngineBackend(groups, self._patience)
        child._split_store, self._last_split = store, weakref.ref(child)
        return child.for_torch()

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        for group in self.groups:
            group.set_timeout(timeout.total_seconds())

    def get_error(self) -> ErrorType:
        kinds = [group.health.kind for group in self.groups]
        return getattr(ErrorType, next((kind for kind in kinds if kind != "SUCCESS"), "SUCCESS"))

    def register_abort_hook(self, hook_id: int, hook: Callable[[], None]) -> None:
        self._abort_hooks[hook_id] = hook
        for group in self.groups:
            group.health.abort_hooks = self._abort_hooks

    def unregister_abort_hook(self, hook_id: int) -> None:
        self._abort_hooks.pop(hook_id, None)

    def suspend(self) -> None:
        """Close the Communicators, and so give back all that they hold."""
        for group in () if self._is_suspended else self.groups:
            if group.health.failure is not None:
                raise group.health.error()
            if group.messages.running():
                raise RuntimeError(
                    f"{group.health.label}: a message is pending. Wait for it before suspend()."
                )
        self._is_suspended = True
        for group in self.groups:
            group.shutdown(because=_SUSPENDED)

    def resume(self) -> None:
        """Connect again. Every rank must call this."""
        if not self._is_suspended:
            raise RuntimeError(
                f"{self.groups[0].health.label}: the group is not suspended. Call suspend() first."
            )
        for index, old in enumerate(self.groups):
            if old.health.failure == _SUSPENDED:  # otherwise an earlier attempt got this far
                self.groups[index] = Group(
                    old.plugin, replace(old.info, timeout=self.timeout), old.world_size
                )
                self.groups[index].health.abort_hooks = self._abort_hooks
        self._is_suspended = False

    def memory_stats(self) -> dict[str, int]:
        """A Communicator doesn't say how many bytes it holds, so this has only one of NCCL's keys."""
        return {"suspended": int(self._is_suspended)}

    def abort(self) -> None:
        for group in self.groups:
            group.abort()
        self._forget()

    def shutdown(self) -> None:
        for group in self.groups:
            group.shutdown(self._patience)
        self._forget()

    def _get_sequence_number_for_group(self) -> int:
        return sum(group.recorder.collectives for group in self.groups)

    def _wait_for_pending_works(self) -> None:
        for group in self.groups:
            group.wait_for_collectives()

    def _forget(self) -> None:
        self._split_store, self._is_suspended, self._abort_hooks = None, False, {}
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
