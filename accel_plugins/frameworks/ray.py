"""An SDK backend for Ray's collectives, and for its direct transport. It needs the extra ``ray``."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.constants import default_pg_timeout

from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import Plugin, device_types
from accel_plugins.engine.stores import poll
from accel_plugins.frameworks.failures import confirm, handle_failures
from accel_plugins.frameworks.meeting import Host, Invitation
from accel_plugins.frameworks.upstream import Upstream
from accel_plugins.loading.registry import registry

_RAY = Upstream("ray", "2.61.0")
with _RAY.importing():
    import ray
    from ray.experimental import internal_kv, register_tensor_transport
    from ray.experimental.rdt.collective_tensor_transport import CollectiveTensorTransport
    from ray.experimental.rdt.util import transport_manager_info
    from ray.util import collective
    from ray.util.collective.backend_registry import register_collective_backend
    from ray.util.collective.collective_group.base_collective_group import BaseGroup

_RAY.check_call(register_collective_backend, "name", "group_cls")
_RAY.check_call(
    register_tensor_transport, "transport_name", "devices", "transport_manager_class", "data_type"
)

__all__ = ["register"]

#: Each registered backend's timeout and device.
_settings: dict[str, tuple[timedelta, torch.device | None]] = {}


def register(
    backend: str, timeout: timedelta = default_pg_timeout, device: str | torch.device | None = None
) -> None:
    """Give Ray a collective backend and a tensor transport of this name, in the driver and in each actor.

    :param timeout: For making a group, and for each operation. A later call changes it for later groups.
    :param device: The actor's. Default: the current one of the thread on which Ray makes the group, which
        need not be the thread that ran ``__init__``.
    :raises SetupError: If the backend is not built with the SDK, or Ray has its own of that name.
    """
    plugin = registry.find(backend)
    if not isinstance(plugin, Plugin):
        raise SetupError(f"only a backend that is built with the SDK can be given to Ray, not {backend!r}.")
    if not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
        raise SetupError(f"timeout is {timeout!r}. Pass a positive datetime.timedelta.")
    if (name := plugin.name) not in _settings:
        try:
            register_collective_backend(name, type(f"{name}Group", (_Group,), {"_backend": name}))
        except ValueError as error:
            raise SetupError(f"Ray already has a backend named {name!r}.") from error
        if name.upper() not in transport_manager_info:  # the driver may have passed its own on
            devices = [torch.device(each).type for each in device_types(plugin)]
            transport = type(f"{name}Transport", (_Transport,), {"_backend": name})
            register_tensor_transport(name, devices, transport, Tensor)
    _settings[name] = timeout, None if device is None else torch.device(device)


@_RAY.implemented_by
class _Group(BaseGroup):
    """Ray passes each argument in a list, with an entry for each of the actor's devices."""

    _backend: str

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        self.process_group = _meet(self._backend, group_name, rank, world_size)
        self.device = self.process_group.bound_device_id or _settings[self._backend][1]
        handle_failures(self.process_group)

    @classmethod
    def backend(cls) -> str:
        return cls._backend.upper()

    @classmethod
    def check_backend_availability(cls) -> bool:
        """The driver asks too, and needs no device. An actor without one is told why when it joins."""
        return True

    def destroy_group(self) -> None:
        self.process_group.shutdown()

    def allreduce(self, tensor: list[Any], allreduce_options: Any = None) -> None:
        self._call(dist.all_reduce, _only(tensor), _op(allreduce_options))

    def barrier(self, barrier_options: Any = None) -> None:
        self._call(dist.barrier)

    def reduce(self, tensor: list[Any], reduce_options: Any) -> None:
        self._call(dist.reduce, _only(tensor), op=_op(reduce_options), group_dst=reduce_options.root_rank)

    def allgather(self, tensor_list: list[Any], tensor: list[Any], allgather_options: Any = None) -> None:
        self._call(dist.all_gather, _only(tensor_list), _only(tensor))

    def broadcast(self, tensor: list[Any], broadcast_options: Any) -> None:
        self._call(dist.broadcast, _only(tensor), group_src=broadcast_options.root_rank)

    def reducescatter(
        self, tensor: list[Any], tensor_list: list[Any], reducescatter_options: Any = None
    ) -> None:
        self._call(dist.reduce_scatter, _only(tensor), _only(tensor_list), _op(reducescatter_options))

    def send(self, tensor: list[Any], send_options: Any) -> None:
        self._call(dist.send, _only(tensor), group_dst=send_options.dst_rank)

    def recv(self, tensor: list[Any], recv_options: Any) -> None:
        self._call(dist.recv, _only(tensor), group_src=recv_options.src_rank)

    def _call(self, function: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        function(*args, group=self.process_group, **kwargs)
        confirm(self.process_group)


@_RAY.implemented_by
class _Transport(CollectiveTensorTransport):
    """Ray's own transport over a collective group, but a failure costs only the group, not the actors."""

    _backend: str

    def tensor_transport_backend(self) -> str:
        return self._backend.upper()

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def abort_transport(self, obj_id: str, communicator_metadata: Any) -> None:
        if collective.is_group_initialized(communicator_metadata.communicator_name):
            _group(communicator_metadata).process_group.abort()

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Any,
        communicator_metadata: Any,
        target_buffers: list[Tensor] | None = None,
    ) -> list[Tensor]:
        # Ray calls this on a thread of its own, whose current device need not be the actor's.
        own = _group(communicator_metadata).device
        if not target_buffers and own is not None and own.type == tensor_transport_metadata.tensor_device:
            described = tensor_transport_metadata.tensor_meta
            target_buffers = [torch.empty(shape, dtype=dtype, device=own) for shape, dtype in described]
        return super().recv_multiple_tensors(
            obj_id, tensor_transport_metadata, communicator_metadata, target_buffers
        )


def _meet(backend: str, group_name: str, rank: int, size: int) -> dist.ProcessGroup:
    """A dead group may have left its invitation. So a guest first deletes it, and rank 0 keeps posting it."""
    key = f"accel_plugins/{ray.get_runtime_context().namespace}/{group_name}"
    timeout, device = _settings[backend]
    if rank == 0:
        host = Host(backend, ray.util.get_node_ip_address(), timeout)
        text = json.dumps(asdict(invitation := host.invite()))
        try:
            return host.meet(
                invitation, size, device, meanwhile=lambda: internal_kv._internal_kv_put(key, text)
            )
        finally:
            internal_kv._internal_kv_del(key)

    def read() -> bool:
        nonlocal text
        text = internal_kv._internal_kv_get(key)
        return text is not None

    internal_kv._internal_kv_del(key)
    end = time.monotonic() + timeout.total_seconds()
    if not poll(read, size, lambda: time.monotonic() > end):
        raise dist.DistBackendError(
            f"rank 0 of the {backend} group {group_name!r} did not come in {timeout.total_seconds():g} s."
        )
    return Invitation(**json.loads(text)).accept(rank, size, device)


def _group(communicator_metadata: Any) -> _Group:
    return collective.get_group_handle(communicator_metadata.communicator_name)


def _only(arguments: list[Any]) -> Any:
    """Return the one tensor, or list of them. Ray also takes numpy's and cupy's arrays."""
    if len(arguments) != 1:
        raise ValueError(f"an actor has one device in a group, but this call is for {len(arguments)}.")
    (given,) = arguments
    return [*map(_as_tensor, given)] if isinstance(given, list) else _as_tensor(given)


def _as_tensor(array: Any) -> Tensor:
    return array if isinstance(array, Tensor) else torch.from_dlpack(array)


def _op(options: Any) -> Any:
    return getattr(dist.ReduceOp, options.reduceOp.name if options else "SUM")
