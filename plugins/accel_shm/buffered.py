"""Collectives that pipeline cache-sized chunks through shared memory, unless ``OneCopy`` takes them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import Tensor

from accel_shm.board import Board
from accel_shm.libc import copy
from accel_shm.one_copy import OneCopy
from accel_shm.peer_memory import PeerMemory
from accel_shm.reduction import reduce_serially
from accel_shm.segment import Segment

#: Up to here it is quicker for every rank to reduce everything than to share the work in a second round.
_ONE_ROUND_BYTES = 16 << 10
#: From this size in all, and this for each peer, one copy saves more than its further meetings cost.
_ONE_COPY_BYTES, _ONE_COPY_PART_BYTES = 1 << 20, 64 << 10


class Buffered:
    """Has a Communicator's collectives."""

    def __init__(self, segment: Segment, board: Board, memory: PeerMemory) -> None:
        self._segment, self._board, self._one_copy = segment, board, OneCopy(segment, board, memory)
        self._rank, self._size = segment.rank, len(segment.pids)
        self._one_copy_bytes = max(_ONE_COPY_BYTES, _ONE_COPY_PART_BYTES * self._size)
        #: A slot that holds something for each peer has one row for each.
        self._row_bytes = board.slot_bytes // max(self._size - 1, 1) // 64 * 64

    def all_gather_bytes(self, data: bytes) -> Sequence[bytes]:
        return self._board.share_notes(data)

    def barrier(self) -> None:
        self._board.meet()

    def broadcast(self, tensor: Tensor, root: int) -> None:
        if tensor.nbytes >= _ONE_COPY_BYTES and self._one_copy.broadcast(tensor, root):
            return
        board, address = self._board, tensor.data_ptr()
        for start, length in _chunks(tensor.nbytes, board.slot_bytes):
            if self._rank == root:
                copy(board.own_slot(), address + start, length)
                board.meet()
            else:
                copy(address + start, board.meet()[root], length)

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        self.gather(output, input, -1)

    def gather(self, output: Tensor | None, input: Tensor, root: int) -> None:
        if input.nbytes * self._size >= self._one_copy_bytes and self._one_copy.gather(output, input):
            return
        board, source, nbytes = self._board, input.data_ptr(), input.nbytes
        for start, length in _chunks(nbytes, board.slot_bytes):
            copy(board.own_slot(), source + start, length)
            slots = board.meet()
            if output is not None:
                target = output.data_ptr() + start
                for rank, slot in enumerate(slots):
                    copy(target + rank * nbytes, slot, length)

    def scatter(self, output: Tensor, input: Tensor | None, root: int) -> None:
        if output.nbytes * self._size >= self._one_copy_bytes and self._one_copy.scatter(output, input, root):
            return
        target, nbytes = output.data_ptr(), output.nbytes
        for start, length in _chunks(nbytes, self._row_bytes):
            if input is None:
                copy(target + start, self._board.meet()[root] + self._row(root, self._rank), length)
            else:
                self._fill_rows(input.data_ptr() + start, nbytes, length)
                self._board.meet()
                copy(target + start, input.data_ptr() + root * nbytes + start, length)

    def all_to_all(self, output: Tensor, input: Tensor) -> None:
        if input.nbytes >= self._one_copy_bytes and self._one_copy.all_to_all(output, input):
            return
        rank, target, source = self._rank, output.data_ptr(), input.data_ptr()
        nbytes = input.nbytes // self._size
        for start, length in _chunks(nbytes, self._row_bytes):
            self._fill_rows(source + start, nbytes, length)
            for peer, slot in enumerate(self._board.meet()):
                origin = source + rank * nbytes + start if peer == rank else slot + self._row(peer, rank)
                copy(target + peer * nbytes + start, origin, length)

    def all_reduce(self, tensor: Tensor, op: str) -> None:
        if tensor.nbytes >= self._one_copy_bytes and self._one_copy.all_reduce(tensor, op):
            return
        if self._size <= 2 or tensor.nbytes <= _ONE_ROUND_BYTES:
            self._reduce_in_one_round(tensor, op, self._rank)
            return
        # Each rank reduces one share of a block, and then shows the result to the others.
        board = self._board
        for block in _split(tensor, self._row_bytes * self._size):
            shares = block.tensor_split(self._size)
            for peer in self._segment.peers:
                copy(
                    board.own_slot() + self._row(self._rank, peer),
                    shares[peer].data_ptr(),
                    shares[peer].nbytes,
                )
            board.meet()
            if (mine := shares[self._rank]).numel():
                reduce_serially(mine, self._rows_for_me(mine), op)
            copy(board.own_slot(), mine.data_ptr(), mine.nbytes)
            slots = board.meet()
            for peer in self._segment.peers:
                copy(shares[peer].data_ptr(), slots[peer], shares[peer].nbytes)

    def reduce(self, tensor: Tensor, op: str, root: int) -> None:
        if not (tensor.nbytes >= _ONE_COPY_BYTES and self._one_copy.reduce(tensor, op, root)):
            self._reduce_in_one_round(tensor, op, root)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str) -> None:
        if input.nbytes >= self._one_copy_bytes and self._one_copy.reduce_scatter(output, input, op):
            return
        count, nbytes, start = output.numel(), output.nbytes, 0
        if input.nbytes <= _ONE_ROUND_BYTES:  # copying all of it is quicker than slicing it
            board, offset, dtype = self._board, self._rank * nbytes, output.dtype
            copy(board.own_slot(), input.data_ptr(), input.nbytes)
            board.meet()
            reduce_serially(
                output, [board.written(rank, offset, dtype, count) for rank in range(self._size)], op
            )
            return
        for chunk in _split(output, self._row_bytes):
            self._fill_rows(input.data_ptr() + start * input.itemsize, nbytes, chunk.nbytes)
            self._board.meet()
            first = self._rank * count + start
            reduce_serially(chunk, self._rows_for_me(input[first : first + chunk.numel()]), op)
            start += chunk.numel()

    def _reduce_in_one_round(self, tensor: Tensor, op: str, root: int) -> None:
        board = self._board
        for chunk in _split(tensor, board.slot_bytes):
            copy(board.own_slot(), chunk.data_ptr(), chunk.nbytes)
            board.meet()
            if self._rank == root:
                dtype, count = chunk.dtype, chunk.numel()
                parts = [chunk if r == root else board.written(r, 0, dtype, count) for r in range(self._size)]
                reduce_serially(chunk, parts, op)

    def _row(self, writer: int, reader: int) -> int:
        """Return where in the writer's slot the reader's row is."""
        return (reader - writer - 1) % self._size * self._row_bytes

    def _fill_rows(self, source: int, stride: int, length: int) -> None:
        slot = self._board.own_slot()
        for peer in self._segment.peers:
            copy(slot + self._row(self._rank, peer), source + peer * stride, length)

    def _rows_for_me(self, own: Tensor) -> list[Tensor]:
        """Return, in rank order, what each rank has for this one in the last round."""
        board, rank, dtype, count = self._board, self._rank, own.dtype, own.numel()
        return [
            own if peer == rank else board.written(peer, self._row(peer, rank), dtype, count)
            for peer in range(self._size)
        ]


def _chunks(nbytes: int, step: int) -> Iterable[tuple[int, int]]:
    if nbytes <= step:
        return ((0, nbytes),)
    return ((start, min(step, nbytes - start)) for start in range(0, nbytes, step))


def _split(tensor: Tensor, nbytes: int) -> Iterable[Tensor]:
    if tensor.nbytes <= nbytes:
        return (tensor,)
    step = nbytes // tensor.itemsize
    return (tensor[start : start + step] for start in range(0, tensor.numel(), step))
