"""Sends and receives, through a small ring of cells for each ordered pair of ranks."""

from __future__ import annotations

import itertools
import struct
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from accel_plugins import Message
from accel_shm import libc
from accel_shm.segment import Layout, Segment

_CELLS = 2
# A cell starts with the number of the spare that holds its data, or with _NO_SPARE if it holds them itself.
_SPARE = struct.Struct("q")
_NO_SPARE = -1
# A message's first cell then says its tag, its number of elements and bytes, and its dtype.
_HEADER = struct.Struct("qqq32s")
_DATA_OFFSET = _SPARE.size + _HEADER.size
_SPARE_BYTES = 128 << 10


class Batch:
    """The handle of one ``transfer``. Data moves only while some batch is being waited for."""

    __slots__ = ("remaining", "rings")

    def __init__(self, rings: Rings, count: int) -> None:
        self.rings, self.remaining = rings, count

    def wait(self, timeout: float) -> bool:
        return not self.remaining or self.rings.drive(self, timeout)


@dataclass(slots=True, eq=False)
class Stream:
    """A message on its way through a ring. One that came before its receive has no ``batch`` yet."""

    tensor: Tensor
    header: tuple[int, int, int, bytes]
    batch: Batch | None
    moved: int = 0
    #: The receive that an early message is to be copied to.
    target: Tensor | None = None


class Ring:
    """One end of a ring. The sender turns ``free`` cells into ``filled`` ones, and the receiver back."""

    def __init__(self, layout: Layout, cell_bytes: int) -> None:
        self._offsets = layout.semaphore(_CELLS), layout.semaphore()
        self.cells = deque(layout.reserve(_DATA_OFFSET + cell_bytes) for _ in range(_CELLS))
        self.streams: deque[Stream] = deque()

    def attach(self, segment: Segment) -> Ring:
        self.free, self.filled = map(segment.semaphore, self._offsets)
        return self


class Spare:
    """A large buffer that a sender lends to any of its rings. The receiver sets it ``free`` again."""

    def __init__(self, layout: Layout) -> None:
        self._free_offset, self._offset = layout.semaphore(1), layout.reserve(_SPARE_BYTES)

    def attach(self, segment: Segment) -> None:
        self.free, self.address = segment.semaphore(self._free_offset), segment.address + self._offset


class Rings:
    """Many ranks make for small cells, so a user's large message then goes through spares, if any is free."""

    def __init__(self, layout: Layout, size: int, for_users: bool) -> None:
        spares = _CELLS if for_users and size > 4 else 0
        self._spares = [[Spare(layout) for _ in range(spares)] for _ in range(size)]
        budget = (512 if size <= 4 else 128 if spares else 256) << 10
        self._cell_bytes = max(budget // max(size - 1, 1) // _CELLS // 64 * 64, 1024)
        self._bell_offsets = [layout.semaphore() for _ in range(size)]
        pairs = [(source, target) for source in range(size) for target in range(size) if source != target]
        self._rings = {pair: Ring(layout, self._cell_bytes) for pair in pairs}
        self._receives: list[tuple[Message, Batch]] = []
        self._awaited: Counter[int] = Counter()
        self._early: list[tuple[int, Stream]] = []

    def attach(self, segment: Segment, global_ranks: Sequence[int]) -> None:
        self._segment, self._global_ranks = segment, global_ranks
        #: A rank's bell rings for every cell that is filled or freed for it: one thing to sleep on.
        self._bells = [segment.semaphore(offset) for offset in self._bell_offsets]
        self._outgoing = {peer: self._rings[segment.rank, peer].attach(segment) for peer in segment.peers}
        self._incoming = {peer: self._rings[peer, segment.rank].attach(segment) for peer in segment.peers}
        del self._rings
        for spare in itertools.chain(*self._spares):
            spare.attach(segment)

    def detach(self) -> None:
        """Pending batches refer back to this object, and would keep the memory mapped."""
        del self._segment

    def start(self, sends: Sequence[Message], recvs: Sequence[Message]) -> Batch:
        batch = Batch(self, len(sends) + len(recvs))
        for message in sends:
            ring = self._outgoing[message.peer]
            ring.streams.append(Stream(message.tensor, _header(message), batch))
            self._push(message.peer, ring)
        for message in recvs:
            if not (self._early and self._claim_early(message, batch)):
                self._receives.append((message, batch))
                self._awaited[message.peer] += 1
        return batch

    def drive(self, batch: Batch, timeout: float) -> bool:
        segment = self._segment  # keeps the memory mapped while this thread sleeps in it
        bell, deadline = self._bells[segment.rank], time.monotonic() + timeout
        while True:
            self._move(bell)
            if not batch.remaining:
                return True
            if not timeout:
                return False
            remaining = deadline - time.monotonic()
            if remaining <= 0 or not libc.take(bell, remaining, segment.spin):
                self._raise_if_hopeless(bell)
                return not batch.remaining

    def _move(self, bell: libc.Semaphore) -> None:
        while not libc.try_take(bell):
            pass
        for peer, ring in self._outgoing.items():
            if ring.streams:
                self._push(peer, ring)
        for peer, ring in self._incoming.items():
            # At most one lap, so that a fast sender doesn't keep this rank from its own sends.
            for _ in range(_CELLS):
                if not (ring.streams or self._expects(peer)) or libc.try_take(ring.filled):
                    break
                self._pull(peer, ring)

    def _push(self, peer: int, ring: Ring) -> None:
        for _ in range(_CELLS):
            if not ring.streams or libc.try_take(ring.free):
                return
            stream, cell = ring.streams[0], ring.cells[0]
            ring.cells.rotate()
            if not stream.moved:
                _HEADER.pack_into(self._segment.memory, cell + _SPARE.size, *stream.header)
            spare = self._borrow_spare() if stream.header[2] - stream.moved > self._cell_bytes else _NO_SPARE
            _SPARE.pack_into(self._segment.memory, cell, spare)
            address, length = self._chunk(stream, cell, self._segment.rank, spare)
            libc.copy(address, stream.tensor.data_ptr() + stream.moved, length)
            libc.post(ring.filled)
            libc.post(self._bells[peer])
            self._advance(ring, length)

    def _borrow_spare(self) -> int:
        for index, spare in enumerate(self._spares[self._segment.rank]):
            if not libc.try_take(spare.free):
                return index
        return _NO_SPARE

    def _chunk(self, stream: Stream, cell: int, sender: int, spare: int) -> tuple[int, int]:
        """Return the shared address and the length of the stream's next piece."""
        rest = stream.header[2] - stream.moved
        if spare == _NO_SPARE:
            return self._segment.address + cell + _DATA_OFFSET, min(rest, self._cell_bytes)
        return self._spares[sender][spare].address, min(rest, _SPARE_BYTES)

    def _pull(self, peer: int, ring: Ring) -> None:
        cell = ring.cells[0]
        ring.cells.rotate()
        if not ring.streams:
            header = _HEADER.unpack_from(self._segment.memory, cell + _SPARE.size)
            ring.streams.append(self._match(peer, header))
        stream, (spare,) = ring.streams[0], _SPARE.unpack_from(self._segment.memory, cell)
        address, length = self._chunk(stream, cell, peer, spare)
        libc.copy(stream.tensor.data_ptr() + stream.moved, address, length)
        if spare != _NO_SPARE:
            libc.post(self._spares[peer][spare].free)
        libc.post(ring.free)
        libc.post(self._bells[peer])
        self._advance(ring, length)

    def _advance(self, ring: Ring, length: int) -> None:
        stream = ring.streams[0]
        stream.moved += length
        if stream.moved == stream.header[2]:
            _complete(ring.streams.popleft())

    def _expects(self, peer: int) -> bool:
        return bool(self._awaited.get(peer) or self._awaited.get(-1))

    def _match(self, peer: int, header: tuple[int, int, int, bytes]) -> Stream:
        for index, (message, batch) in enumerate(self._receives):
            if message.tag == header[0] and message.peer in (peer, -1):
                del self._receives[index]
                self._awaited[message.peer] -= 1
                self._accept(message, peer, header)
                return Stream(message.tensor, header, batch)
        # It is in the way of a message that is wanted, so it is put aside.
        stream = Stream(torch.empty(header[2], dtype=torch.uint8, device="cpu"), header, None)
        self._early.append((peer, stream))
        return stream

    def _claim_early(self, message: Message, batch: Batch) -> bool:
        for index, (peer, stream) in enumerate(self._early):
            if message.tag == stream.header[0] and message.peer in (peer, -1):
                del self._early[index]
                self._accept(message, peer, stream.header)
                stream.batch, stream.target = batch, message.tensor
                if stream.moved == stream.header[2]:
                    _complete(stream)
                return True
        return False

    def _accept(self, message: Message, peer: int, header: tuple[int, int, int, bytes]) -> None:
        if header != (expected := _header(message)):
            sent, room = (f"{each[3].decode().strip()}[{each[1]}]" for each in (header, expected))
            sender = self._global_ranks[peer]
            raise ValueError(
                f"size or dtype mismatch: rank {sender} sent {sent}, but the receive buffer is {room}"
            )
        message.peer = peer

    def _raise_if_hopeless(self, bell: libc.Semaphore) -> None:
        segment = self._segment
        if segment.is_aborted:
            raise ConnectionAbortedError("the group was aborted")
        gone = [peer for peer in segment.peers if segment.rounds_before_leaving(peer) is not None]
        if not gone:
            return
        self._move(bell)  # what they sent before leaving is still there
        awaited = +self._awaited
        for peer in gone:
            is_awaited = peer in awaited or (-1 in awaited and gone == segment.peers)
            if is_awaited or self._outgoing[peer].streams or self._incoming[peer].streams:
                raise segment.departure(peer)


_dtype_names: dict[torch.dtype, bytes] = {}


def _header(message: Message) -> tuple[int, int, int, bytes]:
    tensor = message.tensor
    if (dtype := _dtype_names.get(tensor.dtype)) is None:
        dtype = _dtype_names[tensor.dtype] = str(tensor.dtype).removeprefix("torch.").encode().ljust(32)
    return message.tag, tensor.numel(), tensor.nbytes, dtype


def _complete(stream: Stream) -> None:
    if stream.batch is not None:
        if stream.target is not None:
            libc.copy(stream.target.data_ptr(), stream.tensor.data_ptr(), stream.moved)
        stream.batch.remaining -= 1
