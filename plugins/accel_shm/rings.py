"""Sends and receives, through a small ring of cells for each ordered pair of ranks.

A message that is too large for its ring is lent, where the receiver may read the sender's memory: one cell
says where it is. The receiver says when it has ``read`` it, and the sender answers that it ``stood`` by it.
"""

from __future__ import annotations

import itertools
import struct
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from accel_plugins import Mailbox, Message
from accel_shm import libc
from accel_shm.peer_memory import READ_BYTES, PeerMemory
from accel_shm.segment import Layout, Segment

_CELLS = 2
# A cell starts with the number of the spare that holds its data, or with _NO_SPARE if it holds them itself,
# or with _LENT if it holds only their address.
_SPARE = struct.Struct("q")
_NO_SPARE, _LENT = -1, -2
_ADDRESS = struct.Struct("Q")
# A message's first cell then says its tag, its number of elements and bytes, and its dtype.
_HEADER = struct.Struct("qqq32s")
_DATA_OFFSET = _SPARE.size + _HEADER.size
_SPARE_BYTES = 128 << 10
#: C++ lays the same memory out with more headers, and must have room for as much data.
_RECORD_BYTES = 1024
_NOWHERE = torch.empty(0, device="cpu")


class Transfer:
    """The handle of one ``transfer``. Data moves only while some transfer is being waited for."""

    __slots__ = ("remaining", "rings")

    def __init__(self, rings: Rings, count: int) -> None:
        self.rings, self.remaining = rings, count

    def wait(self, timeout: float) -> bool:
        return not self.remaining or self.rings.drive(self, timeout)


@dataclass(slots=True, eq=False)
class Parcel:
    """A message on its way through a ring. One that came before its receive has no ``transfer`` yet."""

    tensor: Tensor
    header: tuple[int, int, int, bytes]
    transfer: Transfer | None
    moved: int = 0
    #: The receive that an early message is to be copied to.
    target: Tensor | None = None
    #: Where a lent message is in its sender's memory.
    source: int = 0
    is_whole: bool = False


class Ring:
    """One end of a ring. The sender turns ``free`` cells into ``filled`` ones, and the receiver back."""

    def __init__(self, layout: Layout, cell_bytes: int) -> None:
        self._offsets = [layout.semaphore(value) for value in (_CELLS, 0, 0, 0)]
        self.cells = deque(layout.reserve(_DATA_OFFSET + cell_bytes) for _ in range(_CELLS))
        layout.reserve(_RECORD_BYTES)
        self.parcels: deque[Parcel] = deque()
        #: Lent messages that wait for the other end's word, oldest first.
        self.lent: deque[Parcel] = deque()

    def attach(self, segment: Segment) -> Ring:
        self.free, self.filled, self.read, self.stood = map(segment.semaphore, self._offsets)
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
        self.has_spares = for_users and size > 4
        spares = _CELLS * self.has_spares
        self._spares = [[Spare(layout) for _ in range(spares)] for _ in range(size)]
        budget = (512 if size <= 4 else 128 if spares else 256) << 10
        self._cell_bytes = max(budget // max(size - 1, 1) // _CELLS // 64 * 64, 1024)
        #: A send that fits in the ring ends without its receiver, so it is never lent.
        self._most_copied = _CELLS * max(self._cell_bytes, _SPARE_BYTES)
        layout.reserve(_RECORD_BYTES)
        self._bell_offsets = [layout.semaphore() for _ in range(size)]
        pairs = [(source, target) for source in range(size) for target in range(size) if source != target]
        self._rings = {pair: Ring(layout, self._cell_bytes) for pair in pairs}
        self._mailbox: Mailbox[tuple[Message, Transfer], tuple[int, Parcel]] = Mailbox()

    def attach(self, segment: Segment, memory: PeerMemory) -> None:
        self._segment, self._memory = segment, memory
        #: A rank's bell rings for every cell that is filled or freed for it: one thing to sleep on.
        self._bells = [segment.semaphore(offset) for offset in self._bell_offsets]
        self._outgoing = {peer: self._rings[segment.rank, peer].attach(segment) for peer in segment.peers}
        self._incoming = {peer: self._rings[peer, segment.rank].attach(segment) for peer in segment.peers}
        del self._rings
        for spare in itertools.chain(*self._spares):
            spare.attach(segment)

    def close(self) -> None:
        """Pending transfers refer back to this object, and would keep the memory and their tensors alive."""
        del self._segment, self._memory, self._mailbox, self._outgoing, self._incoming

    def start(self, sends: Sequence[Message], recvs: Sequence[Message]) -> Transfer:
        self._segment.raise_if_aborted()
        transfer = Transfer(self, len(sends) + len(recvs))
        for message in sends:
            ring = self._outgoing[message.peer]
            ring.parcels.append(Parcel(message.tensor, _header(message), transfer))
            self._push(message.peer, ring)
        for message in recvs:
            if early := self._mailbox.post(message.peer, message.tag, (message, transfer)):
                peer, parcel = early
                self._accept(message, peer, parcel.header)
                parcel.transfer, parcel.target = transfer, message.tensor
                if parcel.is_whole:
                    _complete(parcel)
        return transfer

    def drive(self, transfer: Transfer, timeout: float) -> bool:
        segment = self._segment  # keeps the memory mapped while this thread sleeps in it
        bell, deadline = self._bells[segment.rank], time.monotonic() + timeout
        while True:
            self._move(bell)
            if not transfer.remaining:
                return True
            if not timeout:
                return False
            remaining = deadline - time.monotonic()
            if remaining <= 0 or not libc.take(bell, remaining, segment.spin):
                self._raise_if_hopeless(bell)
                return not transfer.remaining

    def _move(self, bell: libc.Semaphore) -> None:
        self._segment.raise_if_aborted()
        while not libc.try_take(bell):
            pass
        for peer, ring in self._outgoing.items():
            if ring.parcels:
                self._push(peer, ring)
            while ring.lent and not libc.try_take(ring.read):
                self._segment.raise_if_aborted()  # the user may have had the tensor back, and changed it
                libc.post(ring.stood)
                libc.post(self._bells[peer])
                _complete(ring.lent.popleft())
        for peer, ring in self._incoming.items():
            while ring.lent and not libc.try_take(ring.stood):
                _complete(ring.lent.popleft())
            # At most one lap, so that a fast sender doesn't keep this rank from its own sends.
            for _ in range(_CELLS):
                if ring.parcels and ring.parcels[0].source:
                    self._read(peer, ring)
                    break
                if not (ring.parcels or self._expects(peer)) or libc.try_take(ring.filled):
                    break
                self._pull(peer, ring)

    def _push(self, peer: int, ring: Ring) -> None:
        for _ in range(_CELLS):
            if not ring.parcels or libc.try_take(ring.free):
                return
            parcel, cell = ring.parcels[0], ring.cells[0]
            ring.cells.rotate()
            if not parcel.moved:
                _HEADER.pack_into(self._segment.memory, cell + _SPARE.size, *parcel.header)
                if parcel.header[2] > self._most_copied and self._lend(peer, ring, cell):
                    continue
            spare = self._borrow_spare() if parcel.header[2] - parcel.moved > self._cell_bytes else _NO_SPARE
            _SPARE.pack_into(self._segment.memory, cell, spare)
            address, length = self._chunk(parcel, cell, self._segment.rank, spare)
            libc.copy(address, parcel.tensor.data_ptr() + parcel.moved, length)
            self._segment.raise_if_aborted()
            libc.post(ring.filled)
            libc.post(self._bells[peer])
            self._advance(ring, length)

    def _lend(self, peer: int, ring: Ring, cell: int) -> bool:
        segment = self._segment
        if not (address := segment.is_reader(peer) and self._memory.address_to_lend(ring.parcels[0].tensor)):
            return False
        _SPARE.pack_into(segment.memory, cell, _LENT)
        _ADDRESS.pack_into(segment.memory, cell + _DATA_OFFSET, address)
        ring.lent.append(ring.parcels.popleft())
        libc.post(ring.filled)
        libc.post(self._bells[peer])
        return True

    def _read(self, peer: int, ring: Ring) -> None:
        """Read one piece of a lent message."""
        parcel = ring.parcels[0]
        length = min(parcel.header[2] - parcel.moved, READ_BYTES)
        self._memory.read(peer, parcel.tensor.data_ptr() + parcel.moved, parcel.source + parcel.moved, length)
        parcel.moved += length
        if parcel.moved == parcel.header[2]:
            ring.lent.append(ring.parcels.popleft())
            libc.post(ring.read)
            libc.post(self._bells[peer])
        libc.post(self._bells[self._segment.rank])  # there may be more to do, for which no peer would ring

    def _borrow_spare(self) -> int:
        for index, spare in enumerate(self._spares[self._segment.rank]):
            if not libc.try_take(spare.free):
                return index
        return _NO_SPARE

    def _chunk(self, parcel: Parcel, cell: int, sender: int, spare: int) -> tuple[int, int]:
        """Return the shared address and the length of the parcel's next piece."""
        rest = parcel.header[2] - parcel.moved
        if spare == _NO_SPARE:
            return self._segment.address + cell + _DATA_OFFSET, min(rest, self._cell_bytes)
        return self._spares[sender][spare].address, min(rest, _SPARE_BYTES)

    def _pull(self, peer: int, ring: Ring) -> None:
        cell = ring.cells[0]
        ring.cells.rotate()
        if not ring.parcels:
            header = _HEADER.unpack_from(self._segment.memory, cell + _SPARE.size)
            ring.parcels.append(self._match(peer, header))
        parcel, (spare,) = ring.parcels[0], _SPARE.unpack_from(self._segment.memory, cell)
        if spare == _LENT:
            (parcel.source,), length = _ADDRESS.unpack_from(self._segment.memory, cell + _DATA_OFFSET), 0
            libc.post(self._bells[self._segment.rank])  # so that it is read, even if this lap ends here
        else:
            address, length = self._chunk(parcel, cell, peer, spare)
            libc.copy(parcel.tensor.data_ptr() + parcel.moved, address, length)
            if spare != _NO_SPARE:
                libc.post(self._spares[peer][spare].free)
        libc.post(ring.free)
        libc.post(self._bells[peer])
        self._advance(ring, length)

    def _advance(self, ring: Ring, length: int) -> None:
        parcel = ring.parcels[0]
        parcel.moved += length
        if parcel.moved == parcel.header[2]:
            _complete(ring.parcels.popleft())

    def _expects(self, peer: int) -> bool:
        return self._mailbox.expects(peer) or self._mailbox.expects(-1)

    def _match(self, peer: int, header: tuple[int, int, int, bytes]) -> Parcel:
        parcel = Parcel(_NOWHERE, header, None)
        if receive := self._mailbox.arrive(peer, header[0], (peer, parcel)):
            message, parcel.transfer = receive
            self._accept(message, peer, header)
            parcel.tensor = message.tensor
        else:  # it is in the way of a message that is wanted, so it is put aside
            parcel.tensor = torch.empty(header[2], dtype=torch.uint8, device="cpu")
        return parcel

    def _accept(self, message: Message, peer: int, header: tuple[int, int, int, bytes]) -> None:
        if header != (expected := _header(message)):
            sent, room = ((each[3].decode().strip(), each[1]) for each in (header, expected))
            raise mismatch(self._segment.global_ranks[peer], sent, room)
        message.peer = peer

    def _raise_if_hopeless(self, bell: libc.Semaphore) -> None:
        segment = self._segment
        segment.raise_if_aborted()
        gone = [peer for peer in segment.peers if segment.rounds_before_leaving(peer) is not None]
        if not gone:
            return
        self._move(bell)  # what they sent before leaving is still there
        for peer in gone:
            is_awaited = self._mailbox.expects(peer) or (self._mailbox.expects(-1) and gone == segment.peers)
            if is_awaited or any(
                ring.parcels or ring.lent for ring in (self._outgoing[peer], self._incoming[peer])
            ):
                raise segment.departure(peer)


def mismatch(sender: int, sent: tuple[str, int], room: tuple[str, int]) -> ValueError:
    """Each side is a dtype's name and a number of elements."""
    theirs, ours = (f"{dtype}[{count}]" for dtype, count in (sent, room))
    return ValueError(
        f"size or dtype mismatch: rank {sender} sent {theirs}, but the receive buffer is {ours}"
    )


_dtype_names: dict[torch.dtype, bytes] = {}


def _header(message: Message) -> tuple[int, int, int, bytes]:
    tensor = message.tensor
    if (dtype := _dtype_names.get(tensor.dtype)) is None:
        dtype = _dtype_names[tensor.dtype] = str(tensor.dtype).removeprefix("torch.").encode().ljust(32)
    return message.tag, tensor.numel(), tensor.nbytes, dtype


def _complete(parcel: Parcel) -> None:
    parcel.is_whole = True
    if parcel.transfer is not None:
        if parcel.target is not None:
            libc.copy(parcel.target.data_ptr(), parcel.tensor.data_ptr(), parcel.moved)
        parcel.transfer.remaining -= 1
