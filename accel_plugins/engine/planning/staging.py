"""Takes a collective through host memory, with the copies of one chunk beside the wire's work on another."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from accel_plugins.engine.execution.route import (
    Allocate,
    Buffer,
    Copy,
    Exchange,
    FinishCopies,
    Span,
    StartCopies,
    Step,
)
from accel_plugins.engine.planning.algorithms.links import PEERS_AT_ONCE
from accel_plugins.engine.planning.composed import Algorithm
from accel_plugins.engine.planning.draft import Draft
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.engine.transport.devices import LEAST_PINNED_BYTES
from accel_plugins.engine.transport.fit import roles
from accel_plugins.support.units import format_size

#: The size of a chunk. In a large group it grows, to give each rank's share the second size.
CHUNK_BYTES, _SHARE_BYTES = 8 << 20, 256 << 10
_HOST = torch.device("cpu")

#: For each of a collective's tensors, the pieces that go together. A tensor that is ``None`` has none.
Chunk = list[list[Span]]


def on_host(draft: Draft, declaration: Declaration, op: str, algorithm: Algorithm, cuts: bool) -> Algorithm:
    """Return ``algorithm``, which takes host memory, for spans on any device.

    :param cuts: Go in chunks. Spans on the host then do too, since a peer's may be on a device.
    """

    def add(*arguments: Any) -> None:
        _Staging(draft, declaration, op, algorithm, arguments).add(cuts)

    return algorithm if op == "barrier" else add


class _Staging:
    """Sees each tensor as rows, one or one for each rank. A chunk is the same cut of every row."""

    def __init__(
        self, draft: Draft, declaration: Declaration, op: str, algorithm: Algorithm, arguments: Sequence[Any]
    ) -> None:
        self._draft, self._op, self._algorithm, self._arguments = draft, op, algorithm, arguments
        self._size = declaration.size
        self._roles = roles(op, declaration.rank, declaration.size, arguments)
        self._rows: Chunk
        if op == "all_to_all_list":
            self._rows = [list(side) for side in arguments]
        elif op == "all_to_all_v":
            self._rows = [span.parts(counts) for span, counts in zip(arguments, arguments[2:], strict=False)]
        else:
            spans = zip(arguments, self._roles, strict=False)
            self._rows = [span.equal_parts(role.rows) if span else [] for span, role in spans]
        self._like = max(self._rows, key=len)[0].buffer
        capabilities, fit = declaration.capabilities, declaration.fit("transfer", self._like.dtype)
        #: Only then is a longer batch sure not to deadlock, and to need no more memory.
        self._can_join = (
            capabilities.independent_p2p and not capabilities.blocking_only and fit and fit.is_direct
        )

    def add(self, cuts: bool) -> None:
        draft, device = self._draft, self._like.device
        chunks = self._chunks() if cuts else [self._rows]
        if device.type == "cpu" and len(chunks) == 1:
            self._algorithm(*self._arguments)
        elif device.type == "cpu":
            self._in_place(chunks)
        else:
            draft.blocks_host = True
            nbytes = max(map(_length, self._rows)) * self._like.dtype.itemsize
            self._overlapped(chunks) if cuts and nbytes >= LEAST_PINNED_BYTES else self._copied(self._rows)

    def _chunks(self) -> list[Chunk]:
        """The width is fixed, so both ends cut an uneven all-to-all's message alike."""
        nbytes = max(CHUNK_BYTES, _SHARE_BYTES * self._size)
        width = nbytes // (1 if len(self._rows) == 1 else self._size) // self._like.dtype.itemsize
        longest = max(row.length for rows in self._rows for row in rows)
        if longest <= width:
            return [self._rows]
        self._draft.choose(
            "chunks",
            f"With {format_size(nbytes)} at a time, a rank with tensors on a device needs little host "
            "memory, and copies one chunk while another travels.",
        )
        return [
            [[row.part(min(start, row.length), start + width) for row in rows] for rows in self._rows]
            for start in range(0, longest, width)
        ]

    def _overlapped(self, chunks: Sequence[Chunk]) -> None:
        """Two sets of buffers take turns. One set's results leave before its next chunk is copied in."""
        draft, device = self._draft, self._like.device
        first = len(draft.steps)
        sets = [self._buffers(chunk) for chunk in chunks[:2]]
        draft.steps[first:] = [Allocate(span.buffer, device) for buffers in sets for span in buffers if span]
        for buffers, chunk in zip(sets, chunks, strict=False):
            draft.steps.append(StartCopies(self._copies_in(buffers, chunk), device))
        allocated: dict[int, Buffer] = {}
        for number, chunk in enumerate(chunks):
            buffers, first = sets[number % 2], len(draft.steps)
            draft.steps.append(FinishCopies())
            with draft.temporary_scratch():
                self._call(buffers, chunk)
            self._keep_scratch(first, allocated)
            copies = self._copies_out(buffers, chunk)
            copies += self._copies_in(buffers, chunks[number + 2]) if number + 2 < len(chunks) else []
            draft.steps.append(StartCopies(copies, device))
        draft.steps += [FinishCopies()] * len(sets)

    def _copied(self, chunk: Chunk) -> None:
        buffers = self._buffers(chunk)
        self._draft.steps += self._copies_in(buffers, chunk)
        self._call(buffers, chunk)
        self._draft.steps += self._copies_out(buffers, chunk)

    def _in_place(self, chunks: Sequence[Chunk]) -> None:
        """Plan each chunk as if its pieces lay side by side, and point the steps at where they really are."""
        draft, start = self._draft, len(self._draft.steps)
        allocated: dict[int, Buffer] = {}
        for chunk in chunks:
            first = len(draft.steps)
            imagined = [
                self._like._replace(slot=~index, length=_length(pieces)).whole() if pieces else None
                for index, pieces in enumerate(chunk)
            ]
            starts = [[0, *accumulate(piece.length for piece in pieces[:-1])] for pieces in chunk]
            try:
                with draft.temporary_scratch():
                    self._call(imagined, chunk)
                draft.steps[first:] = _relocated(draft.steps[first:], chunk, starts)
            except _SpansPieces:
                del draft.steps[first:]
                with draft.temporary_scratch():
                    self._copied(chunk)
            self._keep_scratch(first, allocated)
            if self._can_join and first > start:
                self._join_exchanges(first)

    def _join_exchanges(self, first: int) -> None:
        """Start a chunk's first exchange with the last of the chunk before, so that the wire doesn't rest."""
        match self._draft.steps[first - 1 : first + 1]:
            case [Exchange() as last, Exchange() as following] if last.on_fallback == following.on_fallback:
                sends, recvs = [*last.sends, *following.sends], [*last.recvs, *following.recvs]
                peers = max(len({peer for _, peer in side}) for side in (sends, recvs))
                # Chunks share no memory but scratch.
                if peers <= PEERS_AT_ONCE and not (
                    self._uses_scratch(last) and self._uses_scratch(following)
                ):
                    self._draft.steps[first - 1 : first + 1] = [Exchange(sends, recvs, last.on_fallback)]

    def _uses_scratch(self, exchange: Exchange) -> bool:
        own = {row.buffer.slot for rows in self._rows for row in rows}
        return any(span.buffer.slot not in own for span, _ in (*exchange.sends, *exchange.recvs))

    def _keep_scratch(self, first: int, allocated: dict[int, Buffer]) -> None:
        """Drop the latest steps that would allocate just what an earlier chunk has left in the slot."""
        kept: list[Step] = []
        for step in self._draft.steps[first:]:
            if isinstance(step, Allocate):
                if allocated.get(step.buffer.slot) == step.buffer:
                    continue
                allocated[step.buffer.slot] = step.buffer
            kept.append(step)
        self._draft.steps[first:] = kept

    def _buffers(self, chunk: Chunk) -> list[Span | None]:
        dtype = self._like.dtype
        return [self._draft.scratch(_length(pieces), dtype, _HOST) if pieces else None for pieces in chunk]

    def _call(self, buffers: Sequence[Span | None], chunk: Chunk) -> None:
        spans = [span and span.part(0, _length(pieces)) for span, pieces in zip(buffers, chunk, strict=True)]
        counts = [[piece.length for piece in pieces] for pieces in chunk]
        if self._op == "all_to_all_list":
            self._algorithm(*(span and span.parts(each) for span, each in zip(spans, counts, strict=True)))
        else:
            self._algorithm(
                *spans, *(counts if self._op == "all_to_all_v" else self._arguments[len(spans) :])
            )

    def _copies_in(self, buffers: Sequence[Span | None], chunk: Chunk) -> list[Copy]:
        sides = zip(self._roles, buffers, chunk, strict=True)
        return [Copy(*pair) for role, span, pieces in sides if role.reads for pair in _pairs(span, pieces)]

    def _copies_out(self, buffers: Sequence[Span | None], chunk: Chunk) -> list[Copy]:
        sides = zip(self._roles, buffers, chunk, strict=True)
        return [
            Copy(*pair[::-1]) for role, span, pieces in sides if role.writes for pair in _pairs(span, pieces)
        ]


def _length(pieces: Sequence[Span]) -> int:
    return sum(piece.length for piece in pieces)


def _pairs(buffer: Span | None, pieces: Sequence[Span]) -> list[tuple[Span, Span]]:
    """Give each run of neighbouring pieces its place in ``buffer``."""
    runs: list[Span] = []
    for piece in pieces:
        if runs and (runs[-1].buffer, runs[-1].start + runs[-1].length) == (piece.buffer, piece.start):
            runs[-1] = runs[-1]._replace(length=runs[-1].length + piece.length)
        elif piece.length:
            runs.append(piece)
    return list(zip(buffer.parts([run.length for run in runs]), runs, strict=True)) if buffer else []


class _SpansPieces(Exception):
    """A step needs several pieces to be neighbours."""


def _relocated(value: Any, chunk: Chunk, starts: Sequence[Sequence[int]]) -> Any:
    """Return steps, or any part of one, with each span of an imagined buffer replaced by the real one."""
    if isinstance(value, Span):
        if value.buffer.slot >= 0:
            return value
        side = ~value.buffer.slot
        index = bisect.bisect_right(starts[side], value.start) - 1
        piece, offset = chunk[side][index], value.start - starts[side][index]
        if offset + value.length > piece.length:
            raise _SpansPieces
        return value._replace(buffer=piece.buffer, start=piece.start + offset)
    if not isinstance(value, list | tuple) or isinstance(value, Allocate):
        return value
    items = [_relocated(item, chunk, starts) for item in value]
    return getattr(value, "_make", type(value))(items)
