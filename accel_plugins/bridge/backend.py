"""The object behind a c10d ``Backend``: an Adapter's operations, and the group's life as torch sees it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch._C._distributed_c10d import ErrorType
from torch.distributed import PrefixStore, ProcessGroup, Store, Work, distributed_c10d

from accel_plugins.api.communicator import GroupInfo
from accel_plugins.bridge import callers, estimates
from accel_plugins.bridge.adapter import Adapter
from accel_plugins.bridge.membership import UNCONNECTED, Membership
from accel_plugins.bridge.release import bridge_name
from accel_plugins.bridge.work import EngineWork
from accel_plugins.engine.group.group import Group
from accel_plugins.loading import compiler

if TYPE_CHECKING:
    from accel_plugins.one_sided.peers import Peers

_SHRINK_ABORT = 1
_NO_COMPILER = "use torch 2.14 or later, which needs no compiler"
_SUSPENDED = "the group is suspended. Call resume() on all its ranks first."
# torch can drop the Python half of a Backend that it still uses, as it does under TORCH_DISTRIBUTED_DEBUG.
_alive: dict[EngineBackend, Any] = {}


class EngineBackend(Adapter):
    """Holds an engine group for each device, and replaces them on ``resume`` and ``reconfigure``.

    :param patience: How long ``shutdown`` waits for collectives that have been started.
    :param info: The group that torch asked for, if ``groups`` are not connected to it.
    """

    #: The patch that makes ``shrink_group`` right sets this.
    supports_shrinking = False
    supports_reconfigure = supports_abort_hooks = True

    def __init__(
        self, groups: list[Group], patience: float = float("inf"), info: GroupInfo | None = None
    ) -> None:
        super().__init__(groups)
        info, capabilities = info or groups[0].info, groups[0].plugin.capabilities
        self.membership = Membership(groups)
        #: Hexadecimal digits that the ranks of the last reconfigure share.
        self.token = ""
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
        self._last_child: weakref.ref[EngineBackend] | None = None
        self._made_in: Store | None = None
        self._abort_hooks: dict[int, Callable[[], None]] = {}
        self._is_suspended = False
        self._peers: dict[Group, Peers] = {}

    @property
    def supports_time_estimate(self) -> bool:
        return (self.name, self.groups[0].info.device.type) in estimates.cost_models

    @property
    def supports_window(self) -> bool:
        from accel_plugins.one_sided.peers import refusal

        return any(refusal(group) is None for group in self.groups)

    def peers(self, device: torch.device | None = None) -> Peers:
        """Return the one-sided part of a device's group. By default that is an accelerator's, if any."""
        from accel_plugins.one_sided.peers import Peers

        wanted = [each for each in self.groups if device and each.info.device.type == device.type]
        group = max(wanted or self.groups, key=lambda each: each.info.device.type != "cpu")
        if group not in self._peers:
            made = Peers(group, lambda output, input: self.all_gather_single(output, input).wait())
            return made if group.health.failure else self._peers.setdefault(group, made)
        return self._peers[group]

    def supports_tensor_alloc(self, device: object) -> bool:
        """C++ passes only an index, so for another type of device ``allocate_tensor`` is ``torch.empty``."""
        return any(group.plugin.capabilities.shares_memory for group in self.groups)

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        device = torch.device(device)
        return self.peers(device).empty(size, dtype, device)

    def new_window(self, tensor: torch.Tensor | None = None) -> Any:
        from accel_plugins.one_sided import extension
        from accel_plugins.one_sided.window import Window

        window = Window(self.peers(None if tensor is None else tensor.device))
        if tensor is not None:
            window.tensor_register(tensor)
        return extension.load().Window(window)

    def for_torch(self) -> Any:
        """Return the c10d ``Backend`` that forwards to this object."""
        if self not in _alive:
            _alive[self] = wrap(self)
        return _alive[self]

    def split(self, store: Store, ranks: list[int], name: str, timeout: timedelta, pg_options: Any) -> Any:
        """Return the backend of a new group of these group ranks, or ``None`` on a rank outside it."""
        if not self.supports_splitting:
            raise RuntimeError(f"backend {self.name!r} does not support splitting. Use new_group instead.")
        if self.groups[0].health.failure == UNCONNECTED:
            raise self.groups[0].health.error()
        if self.rank not in ranks:
            return None
        global_ranks = tuple(self.groups[0].info.global_ranks[rank] for rank in ranks)
        place = ranks.index(self.rank), global_ranks, self.groups[0].world_size
        return self._child(store, str(ranks), *place, name, timeout, pg_options)

    def merge(self, store: Store, name: str, timeout: timedelta, rank: int, size: int) -> Any:
        """Return the backend of a new world, whose ranks come from any groups."""
        if not 0 <= rank < size:
            raise ValueError(
                f"{self.groups[0].health.label}: {rank + 1} ranks have come to merge into a group of {size}. "
                "Give each merge a store or a prefix of its own, and the number of all its ranks."
            )
        return self._child(store, "merged", rank, tuple(range(size)), size, name, timeout, None)

    def shrink(self, excluded: list[int], flags: int = 0, pg_options: Any = None) -> Any:
        """End this group, and return the backend of a new one without these group ranks."""
        aborts, is_world = bool(flags & _SHRINK_ABORT), self._is_world()
        groups = self.membership.shrunk(excluded, aborts, is_world, self.timeout, pg_options)
        self._close_peers()
        return EngineBackend(groups, self._patience).for_torch()

    def get_reconfigure_handle(self) -> str:
        return self.membership.handle

    def reconfigure(self, options: Any, wrapper: Any) -> Work:
        """Connect to the ranks of ``options.handles``.

        :param wrapper: The ``Backend`` that torch holds, which an abort has made this module let go of.
        """
        times = options.timeout or self.timeout, self.timeout
        try:
            self.token = self.membership.reconfigure(options.uuid, options.handles, self._is_world(), *times)
        finally:
            self.rank, self.size = self.membership.place() or (self.rank, self.size)
            self._close_peers()
        _alive[self], self._is_suspended, self._finds_batches = wrapper, False, self._must_find_batches()
        for group in self.groups:
            group.health.abort_hooks = self._abort_hooks
        return EngineWork(self.groups[0], ())

    def torchs_group(self) -> ProcessGroup | None:
        """Return the group in torch's tables that has this backend."""
        groups = list(distributed_c10d._world.pg_map)
        return next((each for each in groups if engine_backend(each) is self), None)

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        for group in self.groups:
            group.set_timeout(timeout.total_seconds())

    def get_error(self) -> ErrorType:
        kinds = [group.health.kind for group in self.groups]
        for group in self.groups:
            group.health.is_reported |= group.health.kind != "SUCCESS"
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
            if unseen := group.shutdown(because=_SUSPENDED):
                raise unseen
        self._close_peers()

    def resume(self) -> None:
        """Connect again. Every rank must call this."""
        if not self._is_suspended:
            raise RuntimeError(
                f"{self.groups[0].health.label}: the group is not suspended. Call suspend() first."
            )
        for index, old in enumerate(self.groups):
            if old.health.failure == _SUSPENDED:  # otherwise an earlier attempt got this far
                self.groups[index] = Group(
                    old.plugin, replace(old.info, timeout=self.timeout), old.world_size, old.participant
                )
                self.groups[index].health.abort_hooks = self._abort_hooks
        self._is_suspended = False
        self.membership.enrol()

    def memory_stats(self) -> dict[str, int]:
        """A Communicator doesn't say how many bytes it holds, so this has only one of NCCL's keys."""
        return {"suspended": int(self._is_suspended)}

    def abort(self) -> None:
        self.membership.note_abort(self.timeout)
        for group in self.groups:
            group.abort()
        self._forget()

    def shutdown(self) -> None:
        unseen = [error for group in self.groups if (error := group.shutdown(self._patience))]
        self.membership.end()
        self._forget()
        if unseen:
            if destroy := callers.destroy_being_run():
                destroy()  # or the error would leave torch's tables half cleared
            raise unseen.pop(0)

    def _get_sequence_number_for_group(self) -> int:
        return sum(group.recorder.collectives.count for group in self.groups)

    def _wait_for_pending_works(self) -> None:
        for group in self.groups:
            group.wait_for_collectives()

    def _is_world(self) -> bool:
        """A group that torch doesn't know is a world of its own."""
        return self.torchs_group() in (None, distributed_c10d._world.default_pg)

    def _child(
        self,
        store: Store,
        prefix: str,
        rank: int,
        global_ranks: tuple[int, ...],
        world_size: int,
        name: str,
        timeout: timedelta,
        pg_options: Any,
    ) -> Any:
        # torch asks once for each of the backend's devices.
        child = self._last_child() if self._last_child else None
        if child is not None and child._made_in is store:
            return child.for_torch()
        groups: list[Group] = []
        for parent in self.groups:
            info = replace(
                parent.info,
                store=PrefixStore(f"{parent.plugin.name}/{prefix}", store),
                rank=rank,
                size=len(global_ranks),
                global_ranks=global_ranks,
                name=name,
                timeout=timeout,
                pg_options=parent.info.pg_options if pg_options is None else pg_options,
            )
            groups.append(Group(parent.plugin, info, world_size, groups[0].participant if groups else None))
        child = EngineBackend(groups, self._patience)
        child._made_in, self._last_child = store, weakref.ref(child)
        return child.for_torch()

    def _close_peers(self) -> None:
        """Those of the groups that have ended."""
        for group in [each for each in self._peers if each.health.failure is not None]:
            self._peers.pop(group).close()

    def _forget(self) -> None:
        self._close_peers()
        self._made_in, self._is_suspended, self._abort_hooks = None, False, {}
        _alive.pop(self, None)
        if self.plan_cache:
            self.plan_cache.clear()


def live_backends() -> list[EngineBackend]:
    """Return those that torch has been given and that have not ended, the oldest first."""
    return list(_alive)


def wrap(target: Any) -> Any:
    """Make a c10d ``Backend`` of an object that has EngineBackend's attributes and c10d's method names."""
    if bridge_name() == "Python":
        from accel_plugins.bridge.python_backend import PythonBackend

        return PythonBackend(target)
    if plan_cache := getattr(target, "plan_cache", None):
        return target.groups[0].compiled.BackendWithPlanCache(target, plan_cache)
    return cpp_bridge().CppBackend(target)


@functools.cache
def cpp_bridge() -> ModuleType:
    """Load the bridge for torch 2.8 to 2.13, compiling it on first use. The compiled path has it too."""
    return compiler.load_module(compiler.COMPILED_PATH.optional() or compiler.CPP_BRIDGE.make(_NO_COMPILER))


def require_bridge() -> None:
    """Raise what making a group would, if the bridge is not built and can't be. It builds nothing."""
    builds = compiler.CPP_BRIDGE, *[compiler.COMPILED_PATH] * (compiler.compiled_path_setting() is not False)
    if bridge_name() == "C++" and not any(each.is_built() for each in builds):
        compiler.CPP_BRIDGE.find_compiler(_NO_COMPILER)


def unwrap(process_group: ProcessGroup, device: torch.device) -> EngineBackend | None:
    """Return the SDK's backend for this device in a group, if that is what the group has."""
    backend = process_group._get_backend(device)
    target = getattr(getattr(backend, "wrapped_pg", backend), "target", None)
    return target if isinstance(target, EngineBackend) else None


def engine_backend(process_group: ProcessGroup) -> EngineBackend | None:
    """Return the SDK's backend in a group, whichever device it serves."""
    return next(filter(None, (unwrap(process_group, device) for device in process_group._device_types)), None)
