"""Joins the ranks in a segment, and moves their data in C++ if all of them can, or else in Python."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from accel_plugins import Communicator, CompiledCalls, GroupInfo, Handle, Message, compiled_library
from accel_shm import SOURCE
from accel_shm.board import Board
from accel_shm.buffered import Buffered
from accel_shm.compiled import Compiled
from accel_shm.peer_memory import PeerMemory
from accel_shm.rings import Rings
from accel_shm.segment import Layout, Segment


class ShmCommunicator(Communicator):
    """Every channel has rings for messages. The one for collectives has a board too."""

    _collectives: Buffered | Compiled
    _messages: Rings | Compiled

    def __init__(self, group: GroupInfo) -> None:
        super().__init__(group)
        layout, library = Layout(group.size), compiled_library(SOURCE)
        rings = Rings(layout, group.size, for_users=group.channel != "collectives")
        board = Board(layout, group.size) if group.channel == "collectives" else None
        self._segment = segment = Segment(group, layout, can_compile=library is not None)
        memory = PeerMemory(segment)
        self._board, self._compiled = board, None
        if library is not None and segment.is_compiled:
            self._compiled = Compiled(
                library, segment, memory, board.slot_bytes if board else 0, rings.has_spares
            )
            self._collectives = self._messages = self._compiled
            return
        rings.attach(segment, memory)
        self._messages = rings
        if board:
            board.attach(segment)
            self._collectives = Buffered(segment, board, memory)

    def compiled_calls(self) -> CompiledCalls | None:
        return self._compiled

    def transfer(self, sends: Sequence[Message], recvs: Sequence[Message]) -> Handle:
        return self._messages.start(sends, recvs)

    def all_gather_bytes(self, data: bytes) -> Sequence[bytes]:
        return self._collectives.all_gather_bytes(data)

    def barrier(self) -> None:
        self._collectives.barrier()

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._collectives.broadcast(tensor, root)

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        self._collectives.all_gather(output, input)

    def gather(self, output: Tensor | None, input: Tensor, root: int) -> None:
        self._collectives.gather(output, input, root)

    def scatter(self, output: Tensor, input: Tensor | None, root: int) -> None:
        self._collectives.scatter(output, input, root)

    def all_to_all(self, output: Tensor, input: Tensor) -> None:
        self._collectives.all_to_all(output, input)

    def all_reduce(self, tensor: Tensor, op: str) -> None:
        self._collectives.all_reduce(tensor, op)

    def reduce(self, tensor: Tensor, op: str, root: int) -> None:
        self._collectives.reduce(tensor, op, root)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str) -> None:
        self._collectives.reduce_scatter(output, input, op)

    def check(self) -> None:
        self._segment.check()

    def abort(self) -> None:
        self._segment.abort()
        if self._compiled:
            self._compiled.abort()

    def close(self) -> None:
        self._messages.close()
        self._segment.leave(self._board.rounds if self._board else 0)
        # The memory is unmapped once nothing refers to it.
        for name in ("_segment", "_board", "_compiled", "_messages", "_collectives"):
            vars(self).pop(name, None)
