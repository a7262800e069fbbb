"""Large collectives, in which each rank reads what it needs straight from its peers' tensors."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from torch import Tensor

from accel_shm.board import Board
from accel_shm.libc import copy
from accel_shm.peer_memory import READ_BYTES, PeerMemory
from accel_shm.reduction import reduce_serially
from accel_shm.segment import Segment

#: Whether the rank may read its peers, and its tensor's address, or 0 if they can't read that.
_NOTE = struct.Struct("<?7xQ")
#: A reduction reads this much from all peers together, or else the least from each, and it stays in cache.
_SCRATCH_BYTES, _LEAST_PIECE_BYTES = 512 << 10, 64 << 10


class OneCopy:
    """Each collective returns False, on all ranks and with nothing changed, if it must use the buffers."""

    def __init__(self, segment: Segment, board: Board, memory: PeerMemory) -> None:
        self._board, self._memory = board, memory
        self._rank, self._peers, self._size = segment.rank, segment.peers, len(segment.peers) + 1
        self._is_agreed = bool(self._peers)
        self._piece_bytes = max(_SCRATCH_BYTES // max(len(self._peers), 1) // 4096 * 4096, _LEAST_PIECE_BYTES)

    def broadcast(self, tensor: Tensor, root: int) -> bool:
        if not (sources := self._lend(tensor)):
            return False
        if self._rank != root:
            self._memory.read(root, tensor.data_ptr(), sources[root], tensor.nbytes)
        return self._finish()

    def gather(self, output: Tensor | None, input: Tensor) -> bool:
        if not (sources := self._lend(input)):
            return False
        if output is not None:
            self._read_from_all(output, sources, 0)
        return self._finish()

    def scatter(self, output: Tensor, input: Tensor | None, root: int) -> bool:
        if not (sources := self._lend(output if input is None else input)):
            return False
        self._read(root, output.data_ptr(), sources[root] + self._rank * output.nbytes, output.nbytes)
        return self._finish()

    def all_to_all(self, output: Tensor, input: Tensor) -> bool:
        if not (sources := self._lend(input)):
            return False
        self._read_from_all(output, sources, self._rank * (input.nbytes // self._size))
        return self._finish()

    def reduce(self, tensor: Tensor, op: str, root: int) -> bool:
        if not (sources := self._lend(tensor)):
            return False
        if self._rank == root:
            self._reduce_from_all(tensor, tensor, sources, 0, op)
        return self._finish()

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str) -> bool:
        if not (sources := self._lend(input)):
            return False
        own = input.narrow(0, self._rank * output.numel(), output.numel())
        self._reduce_from_all(output, own, sources, self._rank * output.nbytes, op)
        return self._finish()

    def all_reduce(self, tensor: Tensor, op: str) -> bool:
        """Each rank reduces one share in place, which nobody else reads until all have done so."""
        if not (sources := self._lend(tensor)):
            return False
        shares, start = tensor.tensor_split(self._size), tensor.data_ptr()
        own = shares[self._rank]
        self._reduce_from_all(own, own, sources, own.data_ptr() - start, op)
        self._board.meet()
        for peer in self._peers:
            target = shares[peer].data_ptr()
            self._memory.read(peer, target, sources[peer] + target - start, shares[peer].nbytes)
        return self._finish()

    def _lend(self, tensor: Tensor) -> Sequence[int]:
        """Return the address of each rank's tensor, or none if some rank can't read or be read."""
        if not self._is_agreed:
            return ()
        address = self._memory.address_to_lend(tensor)
        notes = self._board.share_notes(_NOTE.pack(self._memory.is_allowed, address))
        are_allowed, addresses = zip(*map(_NOTE.unpack, notes), strict=True)
        self._is_agreed = all(are_allowed)
        return addresses if all(addresses) else ()

    def _finish(self) -> bool:
        self._board.meet()  # all reads are over
        self._board.meet()  # and every rank stood behind its tensor until then
        return True

    def _read(self, rank: int, target: int, source: int, nbytes: int) -> None:
        if rank != self._rank:
            self._memory.read(rank, target, source, nbytes)
            return
        for start in range(0, nbytes, READ_BYTES):  # in pieces, since it keeps the GIL
            copy(target + start, source + start, min(READ_BYTES, nbytes - start))

    def _read_from_all(self, output: Tensor, sources: Sequence[int], offset: int) -> None:
        target, nbytes = output.data_ptr(), output.nbytes // self._size
        for rank in (self._rank, *self._peers):
            self._read(rank, target + rank * nbytes, sources[rank] + offset, nbytes)

    def _reduce_from_all(
        self, output: Tensor, own: Tensor, sources: Sequence[int], offset: int, op: str
    ) -> None:
        count = self._piece_bytes // output.itemsize
        rows = list(output.new_empty(len(self._peers), count).unbind())
        reads = [(peer, row.data_ptr()) for peer, row in zip(sorted(self._peers), rows, strict=True)]
        for start in range(0, output.numel(), count):
            piece = output[start : start + count]
            for peer, target in reads:
                self._memory.read(
                    peer, target, sources[peer] + offset + start * output.itemsize, piece.nbytes
                )
            parts = rows.copy() if piece.numel() == count else [row[: piece.numel()] for row in rows]
            parts.insert(self._rank, piece if own is output else own[start : start + count])
            reduce_serially(piece, parts, op)
