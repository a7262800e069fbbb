"""Fits tensors to what a vendor's call accepts: its dtypes, its alignment and its largest size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from accel_plugins.capabilities import Support
from accel_plugins.engine.call import dtype_name
from accel_plugins.engine.link import Link

#: Copies that bring results back from staging buffers, to be run in order once the call has ended.
Epilogue = list[Callable[[], object]]


class Wire:
    """How tensors of one dtype travel through one native operation. All ranks reach the same answer."""

    def __init__(self, link: Link, support: Support, dtype: torch.dtype, carrier: torch.dtype) -> None:
        self._carrier = carrier
        self._is_reinterpreted = carrier is not dtype
        # A device that narrows a dtype doesn't hold the bytes that the dtype implies.
        self._bytes_need_host = not link.limits.stores(dtype)
        unit = 1 if self._is_reinterpreted else dtype.itemsize
        alignment = math.lcm(support.multiple_of, carrier.itemsize)
        limit = support.byte_limit(link.size)
        if limit is not None and limit < alignment:
            raise ValueError(f"the plugin's max_bytes ({limit}) is less than one aligned piece ({alignment})")
        self._multiple = alignment // unit
        self._step = None if limit is None else limit // alignment * alignment // unit
        self.keeps_lengths = self._multiple == 1 and self._step is None
        self.is_direct = self.keeps_lengths and not self._is_reinterpreted

    def convert(self, tensor: Tensor, writes: bool, epilogue: Epilogue) -> Tensor:
        """Return the tensor in the units that ``piece`` counts in: its own elements, or bytes."""
        if not self._is_reinterpreted:
            return tensor
        if not self._bytes_need_host:
            return tensor.view(torch.uint8)
        raw = tensor.cpu().view(torch.uint8).to(tensor.device)
        if writes:
            epilogue.append(lambda: tensor.copy_(raw.cpu().view(tensor.dtype)))
        return raw

    def spans(self, length: int) -> list[tuple[int, int]]:
        """Cut a part of this length into spans that each fit one call."""
        step = self._step or length or 1
        return [(start, min(start + step, length)) for start in range(0, length or 1, step)]

    def piece(
        self, tensor: Tensor, rows: int, span: tuple[int, int], reads: bool, writes: bool, epilogue: Epilogue
    ) -> Tensor:
        """Return the same span of each of the converted tensor's ``rows`` parts, padded, as one tensor."""
        start, stop = span
        length, width = tensor.numel() // rows, stop - start
        padded = -(-width // self._multiple) * self._multiple
        if padded == width and (rows == 1 or width == length):
            view = tensor if width == length else tensor[start:stop]
            if view.storage_offset() * view.itemsize % self._carrier.itemsize == 0:
                return self._as_carrier(view)
        staged = tensor.new_empty(rows * padded)
        for row in range(rows):
            theirs = staged[row * padded : row * padded + width]
            ours = tensor[row * length + start : row * length + stop]
            if reads:
                theirs.copy_(ours)
            if writes:
                epilogue.append(lambda ours=ours, theirs=theirs: ours.copy_(theirs))  # type: ignore[misc]
        return self._as_carrier(staged)

    def _as_carrier(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.dtype is self._carrier else tensor.view(self._carrier)


def moving_wire(link: Link, op: str, dtype: torch.dtype) -> Wire | None:
    """Return the wire for an operation that only moves data, which any declared dtype can carry."""
    supports = link.supports(op)
    options = [(support, getattr(torch, name, None)) for support in supports for name in support.dtypes]
    for support, carrier in options:
        if carrier is dtype:
            return Wire(link, support, dtype, dtype)
    # Integers first: a device may rewrite a float's NaN, or a bool's byte.
    usable = [(s, c) for s, c in options if c is not None and c is not torch.bool and link.limits.stores(c)]
    usable.sort(key=lambda o: (o[1].is_floating_point or o[1].is_complex, o[1].itemsize, str(o[1])))
    return Wire(link, usable[0][0], dtype, usable[0][1]) if usable else None


def reducing_wire(link: Link, op: str, dtype: torch.dtype, reduce_op: str) -> Wire | None:
    for support in link.supports(op):
        if dtype_name(dtype) in support.dtypes and reduce_op in support.reduce_ops:
            return Wire(link, support, dtype, dtype)
    return None


def run_all(epilogue: Sequence[Callable[[], object]]) -> None:
    for step in epilogue:
        step()
