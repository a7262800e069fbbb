"""The tensors of one call on one rank, and the check of them."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from accel_plugins.conformance import rounding
from accel_plugins.conformance.buffers import Buffer, Layout
from accel_plugins.conformance.calls import CallSpec
from accel_plugins.conformance.context import Context
from accel_plugins.support.exact_data import PREMUL_FACTOR, Pattern, pattern, window

_PART_STEP = 1237
_OTHER_DTYPES = ("bfloat16", "int64", "uint8")
# In "mixed" no rank is contiguous, so that a backend which demands that refuses on all of them.
_LAYOUTS_BY_PARITY = {"mixed": ["rotated", "transposed"], "half_strided": ["dense", "strided"]}


def torch_reduce_op(name: str, api: Any = dist) -> Any:
    if name == "premul_sum":
        return api._make_nccl_premul_sum(PREMUL_FACTOR)
    return getattr(api.ReduceOp, name.upper())


def _pattern_for(call: CallSpec, ranks: int) -> Pattern:
    if call.data == "inexact":
        return rounding.inexact(call.dtype, call.reduce_op, ranks)
    if call.data == "unbiased":
        return rounding.two_terms(call.dtype, ranks)
    if call.data == "ties":
        return rounding.ties(call.dtype, ranks)
    if call.data == "wraps":
        return rounding.wrapping(call.dtype, call.reduce_op, ranks)
    return pattern(call.dtype, call.reduction, ranks)


class Operands:
    """One rank's tensors for one call, each with what it must hold afterwards.

    Every rank can work out what any other sends, so no expected value comes from a backend.

    :param step: Tells apart the data of several calls in one case.
    :param data: Replaces the usual pattern.
    :param api: Takes the call in place of ``torch.distributed``.
    """

    def __init__(
        self,
        context: Context,
        call: CallSpec,
        step: int = 0,
        data: Pattern | None = None,
        requires_grad: bool = False,
        api: Any = dist,
    ) -> None:
        self.dist = api
        self.context, self.call = context, call
        self.rank, self.size, self.group = context.rank, context.size, context.group
        self.peers = range(self.size)
        self.is_root = self.rank == call.root
        self.global_root = context.ranks[call.root]
        self.buffers: list[Buffer] = []
        self._advice: dict[Buffer, str] = {}
        self._data = data or _pattern_for(call, self.size)
        self._requires_grad = requires_grad
        self._step = step
        self._start = context.seed + 101 * step
        self._layout = cast(Layout, _LAYOUTS_BY_PARITY.get(call.layout, [call.layout] * 2)[self.rank % 2])
        context.keep.append(self.buffers)

    @property
    def reduce_op(self) -> Any:
        return torch_reduce_op(self.call.reduce_op, self.dist)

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
        if form == "random_splits":
            chooser = random.Random(f"{self.context.seed} {self.call.shape} {sender} {receiver}")
            return (chooser.choice([0, 0, 1, chooser.randint(0, 2 * shape[0])]), *shape[1:])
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
        """Make a tensor on the device. With ``advice``, a wrong value in it is reported as that advice."""
        is_moved = self.call.reduction is None
        buffer = Buffer(
            name,
            initial,
            expected,
            self.context.device,
            self._layout,
            self._data.tolerance,
            is_moved,
            self.rank,
        )
        if self.call.data == "ties" and initial is not expected:
            advice = advice or "a sum of two terms is not rounded to the nearest float, with ties to even"
        # torch promises nothing for a separate output that requires a gradient.
        overwritten = initial is None and self.call.op != "broadcast"
        if self._requires_grad and (self.context.setting.strict or not overwritten):
            buffer.tensor = buffer.tensor.detach().requires_grad_()
        self.buffers.append(buffer)
        if advice:
            self._advice[buffer] = advice
        return buffer.tensor

    def entry(self, number: int) -> Operands:
        """Return the operands of one entry of a long call. Its tensors are among these."""
        call, setting = self.call, self.context.setting
        plain = varied = replace(call, form="", entries=0, mixes_dtypes=False)
        if call.entries and call.shape:
            varied = replace(
                varied, shape=(call.shape[0] * (1 + number * 5 % 3) + number % 4, *call.shape[1:])
            )
        if call.mixes_dtypes:
            varied = replace(varied, dtype=(call.dtype, *_OTHER_DTYPES)[number % (1 + len(_OTHER_DTYPES))])
        is_fit = varied.dtype in setting.dtypes and (
            setting.capabilities is None or setting.declares(varied.needs, self.context.ranks)
        )
        entry = Operands(self.context, varied if is_fit else plain, self._step + 7 * number, api=self.dist)
        entry.buffers = self.buffers
        return entry

    def refill(self, source: Operands) -> None:
        """Give these tensors, where they are, the data of another step of the same call."""
        for buffer, other in zip(self.buffers, source.buffers, strict=True):
            buffer.refill(other)

    def is_advisory(self, buffer: Buffer) -> bool:
        """Say whether a wrong value in this tensor would be only advice to this backend."""
        return buffer in self._advice and not self.context.setting.strict

    def check(self, advice: str = "", *, binds_sdk: bool = True, where: str = "") -> None:
        """Compare every tensor. Outputs come first, before a call that ended early has time to fill them.

        :param advice: Report wrong values in an output as this advice.
        """
        for buffer in sorted(self.buffers, key=lambda buffer: buffer.is_input):
            if (problem := buffer.problem() or self._bias(buffer)) is None:
                continue
            cause = self._advice.get(buffer) or ("" if buffer.is_input else advice)
            if cause and buffer.overrun() is None:
                binds = binds_sdk or buffer in self._advice
                self.context.advise(cause, f"{where}{cause}: {problem[1]}", binds_sdk=binds)
            else:
                self.context.wrong(problem[0], where + problem[1])

    def _bias(self, buffer: Buffer) -> tuple[str, str] | None:
        if self.call.data == "unbiased" and (leaning := rounding.bias(buffer.tensor.cpu(), buffer.expected)):
            return "rounding is biased", f"in {buffer.name}, {leaning}"
        return None

    def _window(self, values: Tensor, index: int, shape: tuple[int, ...] | None) -> Tensor:
        return window(values, self._start + index * _PART_STEP, self.call.shape if shape is None else shape)
