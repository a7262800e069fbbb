"""Fits tensors to what a vendor's call accepts: its dtypes, alignments, largest size and memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_plugins.engine.call import dtype_name
from accel_plugins.engine.transport.buffers import Pool

#: Copies that bring results back from staging buffers, to be run in order once the call has ended.
Epilogue = list[Callable[[], object]]


class Role(NamedTuple):
    """What a collective does with one of its tensors, which holds ``rows`` equal parts."""

    rows: int
    reads: bool
    writes: bool


def roles(op: str, rank: int, size: int, arguments: Sequence[Any]) -> tuple[Role, ...]:
    """Describe the tensors at the start of a Communicator method's arguments."""
    if op == "broadcast":
        return (Role(1, arguments[-1] == rank, arguments[-1] != rank),)
    if op in ("all_reduce", "reduce"):
        return (Role(1, True, op == "all_reduce" or arguments[-1] == rank),)
    output_rows = size if op in ("all_gather", "gather", "all_to_all") else 1
    input_rows = size if op in ("scatter", "reduce_scatter", "all_to_all") else 1
    return () if op == "barrier" else (Role(output_rows, False, True), Role(input_rows, True, False))


@dataclass(frozen=True)
class Fit:
    """How tensors of one dtype go through one of the vendor's calls. All ranks reach the same answer.

    :param carrier: The dtype that the vendor is given. If that is another one, lengths count bytes.
    :param multiple: Each piece is padded to a multiple of this length.
    :param longest: The length of the longest piece.
    :param bytes_need_host: The device narrows the dtype, so it doesn't hold the bytes that the dtype implies.
    :param aligned_to: The vendor is given only addresses that are multiples of this.
    :param allocates: The vendor is given only memory from its own allocator.
    """

    dtype: torch.dtype
    carrier: torch.dtype
    multiple: int
    longest: int | None
    bytes_need_host: bool
    aligned_to: int
    allocates: bool

    @property
    def keeps_lengths(self) -> bool:
        return self.multiple == 1 and self.longest is None

    @property
    def is_view(self) -> bool:
        """The vendor takes a tensor's own memory, whole."""
        is_same = self.carrier is self.dtype or not self.bytes_need_host
        return is_same and self.keeps_lengths and self.aligned_to == 1 and not self.allocates

    @property
    def is_direct(self) -> bool:
        return self.is_view and self.carrier is self.dtype

    def __str__(self) -> str:
        unit = self.dtype.itemsize if self.carrier is self.dtype else 1
        changes = (
            self.carrier is not self.dtype and f"as {dtype_name(self.carrier)}",
            self.multiple > 1 and f"padded to multiples of {self.multiple * unit} bytes",
            self.longest and f"in pieces of up to {self.longest * unit} bytes",
            self.aligned_to > 1 and f"at addresses that are multiples of {self.aligned_to}",
            self.allocates and "copied through buffers from its allocate",
        )
        return ", ".join(filter(None, changes))  # type: ignore[arg-type]

    def convert(self, tensor: Tensor, writes: bool, epilogue: Epilogue) -> Tensor:
        """Return the tensor in the units that ``piece`` counts in: its own elements, or bytes."""
        if self.carrier is self.dtype:
            return tensor
        if not self.bytes_need_host:
            return tensor.view(torch.uint8)
        raw = tensor.cpu().view(torch.uint8).to(tensor.device)
        if writes:
            epilogue.append(lambda: tensor.copy_(raw.cpu().view(tensor.dtype)))
        return raw

    def cuts(self, length: int) -> list[tuple[int, int]]:
        """Return the start and the end of each piece of a part of this length."""
        step = self.longest or length or 1
        return [(start, min(start + step, length)) for start in range(0, length or 1, step)]

    def piece(
        self, tensor: Tensor, role: Role, cut: tuple[int, int], pool: Pool, epilogue: Epilogue
    ) -> Tensor:
        """Return the same cut of each of the converted tensor's rows, padded, as one tensor."""
        start, stop = cut
        length, width = tensor.numel() // role.rows, stop - start
        padded = -(-width // self.multiple) * self.multiple
        if padded == width and (role.rows == 1 or width == length):
            view = tensor if width == length else tensor[start:stop]
            if self._takes_in_place(view):
                return self._as_carrier(view)
        spare = self.aligned_to // tensor.itemsize if self.aligned_to > 1 else 0
        count = role.rows * padded + spare
        lent = pool.take(count * tensor.itemsize) if self.allocates else None
        memory = tensor.new_empty(count) if lent is None else lent.view(tensor.dtype)
        skipped = -memory.data_ptr() % self.aligned_to // tensor.itemsize if spare else 0
        staged = memory[skipped : skipped + role.rows * padded]
        for row in range(role.rows):
            theirs = staged[row * padded : row * padded + width]
            ours = tensor[row * length + start : row * length + stop]
            if role.reads:
                theirs.copy_(ours)
            if role.writes:
                epilogue.append(lambda ours=ours, theirs=theirs: ours.copy_(theirs))  # type: ignore[misc]
        if lent is not None:
            epilogue.append(lambda: pool.give_back(lent))
        return self._as_carrier(staged)

    def _takes_in_place(self, view: Tensor) -> bool:
        if view.storage_offset() * view.itemsize % self.carrier.itemsize:
            return False
        is_aligned = self.aligned_to == 1 or view.data_ptr() % self.aligned_to == 0
        return (is_aligned and not self.allocates) or not view.numel()

    def _as_carrier(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.dtype is self.carrier else tensor.view(self.carrier)


def run_all(epilogue: Epilogue) -> None:
    for step in epilogue:
        step()
