"""Chooses each collective's algorithm. The choice rests only on what all ranks share."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from accel_plugins.engine.call import Reduction, dtype_name
from accel_plugins.engine.execution.arithmetic import accumulator, needs_host
from accel_plugins.engine.execution.route import Divide, Native, Reduce, Scale, Span, Step
from accel_plugins.engine.planning.composed import Algorithm, composed
from accel_plugins.engine.planning.derived import Derived
from accel_plugins.engine.planning.draft import Draft
from accel_plugins.engine.planning.staging import on_host
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.engine.transport.fit import roles

_BOOL_AS_BYTES = {"sum": "max", "max": "max", "bor": "max", "product": "min", "min": "min", "band": "min"}


class Router:
    """Finds algorithms, and notes in the draft why.

    In order of preference: the vendor's own collective; the same with another dtype or reduce op that gives
    exactly the same result; derived from ``transfer``; composed of other collectives; through the host.
    """

    def __init__(self, draft: Draft, declaration: Declaration, fallback: Declaration | None) -> None:
        self._draft, self._declaration, self._fallback = draft, declaration, fallback
        self._rank, self._size, self._limits = declaration.rank, declaration.size, declaration.limits

    def find(
        self, op: str, dtype: torch.dtype, device: torch.device, reduction: Reduction | None = None
    ) -> Algorithm:
        """Return a function that adds the steps for given spans. Their size may decide the algorithm."""
        draft, declaration = self._draft, self._declaration
        is_foreign = device.type != declaration.device.type

        def add(*arguments: Any) -> None:
            first, place = len(draft.steps), declaration.device if is_foreign else device
            self._choose(op, dtype, place, reduction, self._part_bytes(op, arguments))(*arguments)
            if reduction and declaration.capabilities.local_reductions:
                draft.steps[first:] = map(self._with_vendors_kernel, draft.steps[first:])

        if is_foreign:
            draft.choose(
                "through the host", f"The backend takes only CPU tensors, and these are on {device.type}."
            )
        elif not declaration.plugin.any_device:
            return add
        # The plugin's own collective gets what it has declared, which may be the whole tensor.
        return on_host(draft, declaration, op, add, cuts=not declaration.supports(_method(op)))

    def _choose(
        self,
        op: str,
        dtype: torch.dtype,
        device: torch.device,
        reduction: Reduction | None,
        nbytes: int | None,
    ) -> Algorithm:
        draft, declaration = self._draft, self._declaration
        reduce_op, factor = reduction or (None, None)
        what = op.removesuffix("_list") + (f" with {reduce_op.upper()}" if reduce_op else "")
        what += "" if op == "barrier" else f" on {dtype_name(dtype)}"
        draft.blocks_host |= not self._limits.stores(dtype)
        draft.is_for_one_size |= declaration.decides_by_size(op)
        if algorithm := self._native(op, dtype, reduce_op, nbytes, factor):
            draft.choose("native", f"The plugin declares {what}, or an exact equivalent.")
            return algorithm
        if factor is not None:
            draft.passed_over["native PREMUL_SUM"] = self._why_not_native(op, what, dtype, reduce_op, nbytes)
            return self._premultiplied(op, dtype, device, factor)
        if reduce_op and not declaration.reduces_locally(dtype, reduce_op):
            draft.blocks_host |= needs_host(self._limits, dtype, reduce_op)
        draft.derived = draft.derived or what
        draft.passed_over["native"] = self._why_not_native(op, what, dtype, reduce_op, nbytes)
        if self._fallback is None:
            draft.choose("derived", "The plugin has `transfer`, from which any collective can be made.")
            named = declaration.algorithm(op, nbytes)
            return getattr(Derived(draft, declaration, on_fallback=False, algorithm=named), op)
        draft.passed_over["derived"] = "The plugin has no `transfer` for this group."
        if algorithm := composed(draft, declaration, self._native, op, dtype, reduce_op, nbytes):
            draft.choose("composed", "The plugin's other collectives can do it without leaving the device.")
            return algorithm
        draft.passed_over["composed"] = "None of the plugin's other collectives can do it."
        draft.choose("through the host", f"{self._fallback.plugin.name} carries the data instead.")
        draft.uses_fallback = draft.blocks_host = True
        derived = getattr(Derived(draft, self._fallback, on_fallback=True), op)
        return on_host(draft, declaration, op, derived, cuts=device.type != "cpu")

    def _part_bytes(self, op: str, arguments: Sequence[Any]) -> int | None:
        """Return the size of one rank's part, if all ranks know it."""
        if op in ("barrier", "all_to_all_v", "all_to_all_list"):
            return None
        uses = zip(arguments, roles(op, self._rank, self._size, arguments), strict=False)
        return next(span.nbytes // role.rows for span, role in uses if span)

    def _with_vendors_kernel(self, step: Step) -> Step:
        """Give a reduction to the Communicator's kernel. What is left to torch's may need the host."""
        if not isinstance(step, Reduce | Scale | Divide):
            return step
        declaration, (*_, dtype, device) = self._declaration, step.target.buffer
        if device.type != declaration.device.type:
            return step
        if (
            isinstance(step, Reduce)
            and len(step.parts) > 1
            and declaration.reduces_locally(dtype, step.op)
            and all(part.buffer.dtype is dtype for part in step.parts)
        ):
            return step._replace(is_native=True)
        self._draft.blocks_host |= needs_host(self._limits, dtype, "sum")
        return step

    def _why_not_native(
        self, op: str, what: str, dtype: torch.dtype, reduce_op: str | None, nbytes: int | None
    ) -> str:
        op, declaration = _method(op), self._declaration
        if not declaration.capabilities.supports(op):
            return f"The plugin declares no {op}."
        if not declaration.supports(op):
            return f"The plugin's {op} doesn't accept this group."
        if op == "all_to_all_v":
            return (
                "The plugin's all_to_all_v needs padding or cutting, for which no rank knows all the sizes."
            )
        for support in declaration.supports(op):
            sizes = support.size_range(self._size)
            if nbytes is not None and support.sizes and self._native(op, dtype, reduce_op, sizes.start):
                most = "up" if sizes.stop == sys.maxsize else f"to {sizes[-1]}"
                return (
                    f"The plugin's {op} is for sizes from {sizes.start} bytes {most}, and a rank's part "
                    f"has {nbytes}."
                )
        return f"The plugin's declaration has neither {what} nor an exact equivalent."

    def _native(
        self,
        op: str,
        dtype: torch.dtype,
        reduce_op: str | None,
        nbytes: int | None,
        factor: float | None = None,
    ) -> Algorithm | None:
        method = _method(op)
        fit = None if op == "barrier" else self._declaration.fit(method, dtype, reduce_op, nbytes)

        def call(*arguments: Any) -> None:
            self._draft.steps.append(Native(method, arguments, fit, factor))

        def call_on_joined(outputs: Sequence[Span], inputs: Sequence[Span]) -> None:
            output_counts, input_counts = ([part.length for part in side] for side in (outputs, inputs))
            received = self._draft.like(outputs[0], sum(output_counts))
            call(received, self._draft.joined(inputs), output_counts, input_counts)
            self._draft.spread(outputs, received)

        if op == "barrier":
            return call if self._declaration.supports(op) else None
        if fit is None:
            is_stored = self._limits.stores(dtype)
            return self._equivalent(op, dtype, reduce_op, nbytes) if reduce_op and is_stored else None
        if method == "all_to_all_v" and not fit.keeps_lengths:
            return None
        return call if method == op else call_on_joined

    def _equivalent(
        self, op: str, dtype: torch.dtype, reduce_op: str, nbytes: int | None
    ) -> Algorithm | None:
        """Look for a native reduction that gives exactly the same result."""
        if dtype is torch.bool and reduce_op in _BOOL_AS_BYTES:
            other_dtype, other_op = torch.uint8, _BOOL_AS_BYTES[reduce_op]
        elif dtype.is_complex and reduce_op in ("sum", "avg"):
            other_dtype, other_op = dtype.to_real(), reduce_op
        elif reduce_op == "avg" and dtype in (torch.float32, torch.float64) and self._limits.computes(dtype):
            other_dtype, other_op = dtype, "sum"
        else:
            return None
        if (native := self._native(op, other_dtype, other_op, nbytes)) is None:
            return None

        def add(*arguments: Any) -> None:
            other = f"{other_op.upper()} on {dtype_name(other_dtype)}"
            self._draft.choose(f"as {other}", f"{other} leads to exactly the same result.")
            uses = roles(op, self._rank, self._size, arguments)
            spans = list(arguments[: len(uses)])
            if other_dtype is not dtype:
                spans = [span._replace(view=other_dtype) for span in spans]
            native(*spans, other_op, *arguments[len(uses) + 1 :])
            if (reduce_op, other_op) == ("avg", "sum") and uses[0].writes:
                self._draft.steps.append(Divide(spans[0], self._size))

        return add

    def _premultiplied(self, op: str, dtype: torch.dtype, device: torch.device, factor: float) -> Algorithm:
        draft = self._draft
        draft.choose("local multiplication", "PREMUL_SUM is a multiplication on each rank, and a SUM.")
        draft.blocks_host |= needs_host(self._limits, dtype, "sum")
        # Scaled values of a narrow dtype would be rounded, so they travel in a wide one.
        wide = accumulator(dtype) if self._limits.stores(accumulator(dtype)) else dtype

        def add(*arguments: Any) -> None:
            uses = roles(op, self._rank, self._size, arguments)
            output, input = arguments[0], arguments[len(uses) - 1]
            draft.steps.append(Scale(scaled := draft.scratch(input.length, wide, device), input, factor))
            spans = [scaled] if len(uses) == 1 else [draft.like(scaled, output.length), scaled]
            summed = [*spans, "sum", *arguments[len(uses) + 1 :]]
            self._choose(op, wide, device, Reduction("sum"), self._part_bytes(op, summed))(*summed)
            if uses[0].writes:
                draft.copy(output, spans[0]) if wide is dtype else draft.steps.append(
                    Scale(output, spans[0], 1)
                )

        return add


def _method(op: str) -> str:
    """Name the Communicator's method that can do ``op``."""
    return op.replace("_list", "_v")
