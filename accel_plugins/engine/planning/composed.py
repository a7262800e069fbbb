"""Collectives made of a vendor's other collectives, for a library that can't send and receive."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch

from accel_plugins.engine.execution.route import Reduce, Span
from accel_plugins.engine.planning.derived import SCRATCH_BYTES
from accel_plugins.engine.planning.draft import Draft
from accel_plugins.engine.transport.declaration import Declaration

#: Adds one collective's steps to a draft. It takes what the Communicator's method takes, with spans.
Algorithm = Callable[..., None]
#: Takes an operation, a dtype, a reduce op, and the size of a rank's part, or ``None`` for every size.
FindNative = Callable[[str, torch.dtype, str | None, int | None], Algorithm | None]


def composed(
    draft: Draft,
    declaration: Declaration,
    native: FindNative,
    op: str,
    dtype: torch.dtype,
    reduce_op: str | None,
    nbytes: int | None,
) -> Algorithm | None:
    """Return an algorithm for ``op`` that stays on the device, if the vendor's collectives allow one."""
    if op == "barrier":
        return _barrier(draft, declaration, native)
    whole = nbytes and nbytes * (declaration.size if op == "reduce_scatter" else 1)
    if op in ("reduce", "reduce_scatter") and (all_reduce := native("all_reduce", dtype, reduce_op, whole)):
        return getattr(_FromAllReduce(draft, declaration, all_reduce), op)
    all_gather = native("all_gather", dtype, None, None)
    if all_gather is None and (broadcast := native("broadcast", dtype, None, None)):
        all_gather = functools.partial(_all_gather_by_broadcasts, draft, declaration, broadcast)
    return all_gather and getattr(_FromAllGather(draft, declaration, all_gather), op, None)


def _barrier(draft: Draft, declaration: Declaration, native: FindNative) -> Algorithm | None:
    size, device = declaration.size, declaration.device
    if all_gather := native("all_gather", torch.uint8, None, 1):
        return lambda: all_gather(*draft.scratch(size + 1, torch.uint8, device).parts([size, 1]))
    for support in declaration.supports("all_reduce"):
        for dtype in (getattr(torch, name) for name in sorted(support.dtypes)):
            op = min(set(support.reduce_ops) - {"premul_sum"}, default="sum")
            if all_reduce := native("all_reduce", dtype, op, dtype.itemsize):
                return lambda: all_reduce(draft.scratch(1, dtype, device), op)
    return None


def _all_gather_by_broadcasts(
    draft: Draft, declaration: Declaration, broadcast: Algorithm, output: Span, input: Span
) -> None:
    shares = output.equal_parts(declaration.size)
    draft.copy(shares[declaration.rank], input)
    for root, share in enumerate(shares):
        broadcast(share, root)


class _FromAllReduce:
    """Gives every rank the whole result, and lets each keep what it needs."""

    def __init__(self, draft: Draft, declaration: Declaration, all_reduce: Algorithm) -> None:
        self._draft, self._all_reduce = draft, all_reduce
        self._rank, self._size = declaration.rank, declaration.size

    def reduce(self, tensor: Span, op: str, root: int) -> None:
        self._all_reduce(tensor if self._rank == root else self._draft.joined([tensor]), op)

    def reduce_scatter(self, output: Span, input: Span, op: str) -> None:
        self._all_reduce(total := self._draft.joined([input]), op)
        self._draft.copy(output, total.equal_parts(self._size)[self._rank])


class _FromAllGather:
    """Shows every rank all the data, a block at a time, and lets each keep what it needs."""

    def __init__(self, draft: Draft, declaration: Declaration, all_gather: Algorithm) -> None:
        self._draft, self.all_gather = draft, all_gather
        self._rank, self._size = declaration.rank, declaration.size
        self._gathered: Span | None = None

    def broadcast(self, tensor: Span, root: int) -> None:
        for start, values in self._blocks(tensor):
            if self._rank != root:
                self._draft.copy(tensor.part(start, start + values[root].length), values[root])

    def gather(self, output: Span | None, input: Span, root: int) -> None:
        self.all_gather(output or self._room_for(input), input)

    def scatter(self, output: Span, input: Span | None, root: int) -> None:
        self.broadcast(whole := input or self._draft.like(output, output.length * self._size), root)
        self._draft.copy(output, whole.equal_parts(self._size)[self._rank])

    def all_to_all(self, output: Span, input: Span) -> None:
        for owner, share in enumerate(input.equal_parts(self._size)):
            self.gather(output if owner == self._rank else None, share, owner)

    def all_reduce(self, tensor: Span, op: str) -> None:
        self._reduce(tensor, tensor, op)

    def reduce(self, tensor: Span, op: str, root: int) -> None:
        self._reduce(tensor if self._rank == root else None, tensor, op)

    def reduce_scatter(self, output: Span, input: Span, op: str) -> None:
        for owner, share in enumerate(input.equal_parts(self._size)):
            self._reduce(output if owner == self._rank else None, share, op)

    def _reduce(self, output: Span | None, input: Span, op: str) -> None:
        for start, values in self._blocks(input):
            if output is not None:
                self._draft.steps.append(Reduce(output.part(start, start + values[0].length), values, op))

    def _blocks(self, tensor: Span) -> Iterator[tuple[int, list[Span]]]:
        """Yield where each block starts, and every rank's values of it."""
        for block in tensor.blocks(max(SCRATCH_BYTES // self._size // tensor.buffer.dtype.itemsize, 1)):
            self.all_gather(gathered := self._room_for(block), block)
            yield block.start - tensor.start, gathered.equal_parts(self._size)

    def _room_for(self, part: Span) -> Span:
        """Return the one scratch buffer that all blocks use. The first is the longest."""
        self._gathered = self._gathered or self._draft.like(part, part.length * self._size)
        return self._gathered.part(0, part.length * self._size)
