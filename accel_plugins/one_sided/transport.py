"""torch's one-sided transport, which needs no group, for any backend that has ``share_memory``.

Each endpoint has a table in shared memory with a slot for each tensor that peers may reach. A transfer maps
that table afresh, and so finds out whether the peer still lives and still has the tensor registered.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import threading
import uuid
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import Work
from torch.distributed._transport import Transport
from torch.futures import Future

from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import Plugin
from accel_plugins.loading.registry import registry
from accel_plugins.one_sided.memory import Segment, block_of, check_origin, tensor_on, with_index
from accel_plugins.one_sided.pool import Pools, new_segment
from accel_plugins.support.synchronizing import has_streams, synchronize

_SLOTS, _FORMAT = 1 << 16, 1
_Part = TypeVar("_Part", bound="_Range")


@dataclass(frozen=True)
class _Range:
    """Some bytes, which can be cut as torch's views and descriptors can."""

    start: int
    nbytes: int

    def size(self) -> int:
        return self.nbytes

    def __getitem__(self: _Part, key: slice) -> _Part:
        if not isinstance(key, slice):
            raise TypeError(f"{key!r} is no slice. Write [a:b].")
        if (part := range(self.nbytes)[key]).step != 1:
            raise ValueError("a slice of memory can have no step")
        return self.slice(part.start, len(part))

    def slice(self: _Part, offset: int | None = None, length: int | None = None) -> _Part:
        offset = offset or 0
        length = self.nbytes - offset if length is None else length
        if min(offset, length) < 0 or offset + length > self.nbytes:
            raise ValueError(f"{length} bytes at the offset {offset} are outside these {self.nbytes}")
        return dataclasses.replace(self, start=self.start + offset, nbytes=length)


@dataclass(frozen=True)
class View(_Range):
    """Part of a registered tensor."""

    memory: Memory


@dataclass(frozen=True)
class MutableView(View):
    """One that ``read`` may fill."""

    writable = True


@dataclass(frozen=True)
class RemoteBuffer(_Range):
    """Part of a peer's segment. It is valid while the peer's table has ``serial`` in ``slot``."""

    peer_id: str
    handle: str
    segment_bytes: int
    slot: int
    serial: int

    def serialize(self) -> bytes:
        return _encode(*dataclasses.astuple(self))

    @classmethod
    def deserialize(cls, data: bytes) -> RemoteBuffer:
        return cls(*_decode(data, "a remote buffer", int, int, str, str, int, int, int))


class Memory:
    """A registered tensor."""

    def __init__(self, transport: PoolTransport, tensor: Tensor) -> None:
        self.transport, self._nbytes = transport, tensor.nbytes
        #: ``None`` once it is unregistered.
        self.bytes: Tensor | None = tensor.data.view(-1).view(torch.uint8)
        self.remote: RemoteBuffer | None = None

    def to_view(self, offset: int | None = None, length: int | None = None) -> View:
        return View(0, self._nbytes, self).slice(offset, length)

    def to_mutable_view(self, offset: int | None = None, length: int | None = None) -> MutableView:
        return MutableView(0, self._nbytes, self).slice(offset, length)

    def to_remote_buffer(self, *, timeout: float | None = None) -> RemoteBuffer:
        return self.transport.expose(self)


class PoolTransport(Transport):
    """A transfer is a copy that the caller makes. It has ended when the call returns, so nothing times out.

    :param plugin: The backend whose memory it uses. By default, the first that has some on ``device``.
    """

    def __init__(self, device: torch.device | str | None = None, plugin: str | None = None) -> None:
        super().__init__(device)
        self._plugin = _find_plugin(plugin, self.device)
        self._device = with_index(self.device or torch.device(self._plugin.device_type))
        self._id, self._pools, self._lock = uuid.uuid4().hex, Pools(self._plugin), threading.RLock()
        self._table: Segment | None = new_segment(self._plugin, self._device, 4 * _SLOTS)
        _slots(self._table).copy_(torch.zeros(_SLOTS, dtype=torch.int32, device="cpu"))
        self._serials, self._free_slots = itertools.count(1), list(range(_SLOTS))
        self._registered: dict[tuple[torch.device, int, int], Memory] = {}
        #: By a peer's id: the handle of its table, and its segments that are mapped, by slot and serial.
        self._peers: dict[str, tuple[bytes, dict[tuple[int, int], Segment]]] = {}

    @staticmethod
    def supported() -> bool:
        return True

    @property
    def peer_id(self) -> str:
        return self._id

    def empty(self, *size: Any, dtype: torch.dtype | None = None) -> Tensor:
        """Like ``accel_plugins.empty``, for a process that has no group."""
        self._open_table()
        like = torch.empty(*size, dtype=dtype, device="meta")
        return self._pools.empty(like.numel(), like.dtype, self._device).view(like.shape).detach()

    def bind(self, *, timeout: float | None = None) -> bytes:
        return _encode(self._id, self._plugin.name, self._open_table().handle.hex())

    def connect(self, peer_url: bytes, *, timeout: float | None = None) -> int:
        self._open_table()
        peer, name, handle = _decode(peer_url, "what bind() returns", str, str, str)
        if name != self._plugin.name:
            raise ValueError(f"the peer's memory is from the backend {name!r}, and not {self._plugin.name!r}")
        self._read_table(peer, bytes.fromhex(handle))
        self._peers.setdefault(peer, (bytes.fromhex(handle), {}))
        return 0

    def connected(self) -> bool:
        return bool(self._peers)

    def register_memory(self, tensor: Tensor, *, timeout: float | None = None) -> Memory:
        """Any tensor can be the local side of a transfer."""
        self._open_table()
        self._check_device(tensor.device)
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            raise ValueError("the tensor must be contiguous, and have no lazy conjugate or negative bit")
        key = tensor.device, tensor.data_ptr(), tensor.nbytes
        return self._registered.setdefault(key, Memory(self, tensor))

    def expose(self, memory: Memory) -> RemoteBuffer:
        with self._lock:
            tensor = self._bytes_of(memory)
            if memory.remote is None:
                if (block := block_of(tensor)) is None:
                    raise ValueError(
                        "peers can reach only a tensor from accel_plugins.empty or the transport's empty"
                    )
                check_origin(block.segment, self._plugin, self._device)
                if not self._free_slots:
                    raise RuntimeError(f"peers can reach at most {_SLOTS} tensors. Unregister some.")
                block.is_exposed, segment = True, block.segment
                slot, serial = self._free_slots.pop(), next(self._serials)
                synchronize(self._device)
                self._set_slot(slot, serial)
                place = block.start + int(tensor.storage_offset()), tensor.nbytes
                memory.remote = RemoteBuffer(
                    *place, self._id, segment.handle.hex(), segment.nbytes, slot, serial
                )
            return memory.remote

    def unregister_memory(self, memory: Memory, *, timeout: float | None = None) -> None:
        with self._lock:
            self._open_table()
            if memory.bytes is not None:
                tensor, memory.bytes = self._bytes_of(memory), None
                del self._registered[tensor.device, tensor.data_ptr(), tensor.nbytes]
                if memory.remote is not None:
                    self._set_slot(memory.remote.slot, 0)
                    self._free_slots.append(memory.remote.slot)

    def write(self, local_buffer: View, remote_buffer: RemoteBuffer, **options: Any) -> int | Work:
        return self._transfer(local_buffer, remote_buffer, False, **options)

    def read(self, local_buffer: MutableView, remote_buffer: RemoteBuffer, **options: Any) -> int | Work:
        if not isinstance(local_buffer, MutableView):
            raise TypeError("read needs a view from to_mutable_view")
        return self._transfer(local_buffer, remote_buffer, True, **options)

    def close(self, *, timeout: float | None = None) -> None:
        with self._lock:
            for memory in list(self._registered.values()):
                self.unregister_memory(memory)
            self._table, self._peers, self._pools = None, {}, Pools(self._plugin)

    async def close_async(self, *, timeout: float | None = None) -> None:
        self.close()

    def _transfer(
        self,
        view: View,
        remote: RemoteBuffer,
        reads: bool,
        *,
        async_op: bool = False,
        timeout: float | None = None,
        notification: bytes | None = None,
    ) -> int | Work:
        if timeout is not None and not 0 <= timeout < math.inf:
            raise ValueError(f"timeout is {timeout!r}. Pass a number of seconds, or None.")
        if notification is not None:
            raise NotImplementedError("this transport has no notifications")
        if view.nbytes > remote.nbytes:
            raise ValueError(
                f"the local view has {view.nbytes} bytes, but the remote buffer only {remote.nbytes}"
            )
        ours = self._bytes_of(view.memory)[view.start : view.start + view.nbytes]
        theirs = tensor_on(self._map(remote).storage(), torch.uint8, [view.nbytes], remote.start)
        with torch.inference_mode():
            ours.copy_(theirs) if reads else theirs.copy_(ours)
        for device in {ours.device, theirs.device}:
            torch.accelerator.current_stream(device).synchronize() if has_streams(device) else synchronize(
                device
            )
        return _Finished() if async_op else 0

    def _map(self, remote: RemoteBuffer) -> Segment:
        with self._lock:
            if remote.peer_id not in self._peers:
                raise ValueError("the remote buffer's peer is not connected. Call connect with its bind().")
            (table, mapped), key = self._peers[remote.peer_id], (remote.slot, remote.serial)
            try:
                serials = self._read_table(remote.peer_id, table).numpy()
            except ConnectionError:
                mapped.clear()
                raise
            if key not in mapped or serials[remote.slot] != remote.serial:
                for stale in [(slot, serial) for slot, serial in mapped if serials[slot] != serial]:
                    del mapped[stale]
                if not (0 <= remote.slot < _SLOTS and serials[remote.slot] == remote.serial):
                    raise ValueError("the peer has unregistered the remote buffer's memory")
                handle = bytes.fromhex(remote.handle)
                same = next((each for each in mapped.values() if each.handle == handle), None)
                mapped[key] = same or Segment(self._plugin, self._device, remote.segment_bytes, handle)
            return mapped[key]

    def _read_table(self, peer: str, handle: bytes) -> Tensor:
        try:
            table = (
                self._open_table()
                if peer == self._id
                else Segment(self._plugin, self._device, 4 * _SLOTS, handle)
            )
        except Exception as error:
            raise ConnectionError(f"the peer has died, has closed, or is out of reach: {error}") from error
        return _slots(table).cpu()

    def _set_slot(self, slot: int, serial: int) -> None:
        with torch.inference_mode():
            _slots(self._open_table())[slot].copy_(torch.tensor(serial, dtype=torch.int32, device="cpu"))

    def _bytes_of(self, memory: Memory) -> Tensor:
        self._open_table()
        if memory.transport is not self or memory.bytes is None:
            raise ValueError("the memory is not registered with this transport")
        return memory.bytes

    def _open_table(self) -> Segment:
        if self._table is None:
            raise RuntimeError("the transport is closed")
        return self._table


class _Finished(Work):
    """A transfer's."""

    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Future:
        future: Future = Future()
        future.set_result([])
        return future


def _find_plugin(name: str | None, device: torch.device | None) -> Plugin:
    device_type = device.type if device else None
    candidates = [registry.find(name, device_type)] if name else registry.plugins()
    device_type = device_type or (candidates[0].device_type if name else "cpu")
    for plugin in candidates:
        is_fit = isinstance(plugin, Plugin) and plugin.device_type == device_type and plugin.installed()
        if is_fit and plugin.capabilities.shares_memory:
            return plugin  # type: ignore[return-value]
    raise SetupError(
        f"{f'backend {name!r} has no' if name else 'no backend has'} memory on {device_type} that peers can "
        "map. "
        "It would need `Communicator.share_memory`, and `shares_memory` in its capabilities."
    )


def _slots(table: Segment) -> Tensor:
    return tensor_on(table.storage(), torch.int32, [_SLOTS])


def _encode(*fields: object) -> bytes:
    return json.dumps([_FORMAT, *fields]).encode()


def _decode(data: bytes, what: str, *types: type) -> list[Any]:
    try:
        version, *fields = json.loads(data)
    except (TypeError, ValueError):
        version, fields = None, []
    if version != _FORMAT or tuple(map(type, fields)) != types:
        raise ValueError(f"these bytes are not {what}, as this release of accel-plugins writes it")
    return fields
