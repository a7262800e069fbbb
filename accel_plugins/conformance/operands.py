"""The tensors of one call on one rank, and the check of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from accel_plugins.conformance.buffers import Buffer, Layout
from accel_plugins.conformance.calls import Call
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.patterns import PREMUL_FACTOR, Pattern, pattern, window

_PART_STEP = 1237


def torch_reduce_op(name: str) -> Any:
    if name == "premul_sum":
        return dist._make_nccl_premul_sum(PREMUL_FACTOR)
    return getattr(dist.ReduceOp, name.upper())


class Operands:
    """Every rank can work out what any other sends, so no expected value comes from a backend.

    :param step: Tells apart the data of several calls in one case.
    :param data: Replaces the usual pattern.
    """

    def __init__(self, context: Context, call: Call, step: int = 0, data: Pattern | None = None) -> None:
        self.context, self.call = context, call
        self.rank, self.size, self.group = context.rank, context.size, context.group
        self.peers = range(self.size)
        self.is_root = self.rank == call.root
        self.global_root = context.ranks[call.root]
        self.buffers: list[Buffer] = []
        self._advice: dict[Buffer, str] = {}
        self._data = data or pattern(call.dtype, call.reduction, self.size)
        self._start = context.seed + 101 * step
        mixed = "transposed" if self.rank % 2 else "dense"
        self._layout = cast(Layout, mixed if call.layout == "mixed" else call.layout)
        context.keep.append(self.buffers)

    @property
    def reduce_op(self) -> Any:
        return torch_reduce_op(self.call.reduce_op)

    def part(self, sender: int, index: int = 0, shape: tuple[int, ...] | None = None) -> Tensor:
        """Return the values of one of a rank's parts."""
        return self._window(self._data.inputs[sender], index, shape)

    def reduced(self, index: int = 0, shape: tuple[int, ...] | None = None) -> Tensor:
        """Return the reduction of that part over all ranks."""
        return self._window(self._data.reduced, index, shape)

    def shape_between(self, sender: int, receiver: int) -> tuple[int, ...]:
        """Return the shape of a part, which in the uneven forms depends on who sends it to whom."""
        form, shape = self.call.form, self.call.shape
        if form == "uneven":
            return (shape[0] + 2 * sender + 3 * receiver % 5, *shape[1:])
        if form == "zero_splits":
            return (shape[0] * ((sender + 2 * receiver) % 3), *shape[1:])
        if form == "silent_rank" and self.size - 1 in (sender, receiver):
            return (0, *shape[1:])
        return shape

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        stack = self.call.form == "stacked" or not self.call.shape
        return torch.stack(list(parts)) if stack else torch.cat(list(parts))

    def input(self, name: str, values: Tensor) -> Tensor:
        return self.in_place(name, values, values)

    def output(self, name: str, expected: Tensor) -> Tensor:
        return self.in_place(name, None, expected)

    def in_place(self, name: str, initial: Tensor | None, expected: Tensor, advice: str = "") -> Tensor:
        """Make a tensor on the device. With ``advice``, other values than the expected ones are only that."""
        tolerance = 0.0 if initial is expected else self._data.tolerance
        buffer = Buffer(name, initial, expected, self.context.device, self._layout, tolerance)
        self.buffers.append(buffer)
        if advice:
            self._advice[buffer] = advice
        return buffer.tensor

    def check(self, advice: str = "", *, binds_sdk: bool = True) -> None:
        """Compare every tensor, the last made first: that is the output, which may be about to change."""
        for buffer in reversed(self.buffers):
            problem = buffer.problem()
            if problem and (cause := advice or self._advice.get(buffer)) and not buffer.overrun():
                self.context.advise(cause, f"{cause}: {problem[1]}", binds_sdk=binds_sdk)
            elif problem:
                self.context.wrong(*problem)

    def _window(self, values: Tensor, index: int, shape: tuple[int, ...] | None) -> Tensor:
        return window(values, self._start + index * _PART_STEP, self.call.shape if shape is None else shape)
