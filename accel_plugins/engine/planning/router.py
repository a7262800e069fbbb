"""Chooses each collective's algorithm. The choice rests only on what all ranks share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from accel_plugins.engine.call import Reduction, dtype_name
from accel_plugins.engine.execution.arithmetic import accumulator, needs_host
from accel_plugins.engine.execution.route import Divide, Native, Scale, Span
from accel_plugins.engine.planning.composed import Algorithm, composed
from accel_plugins.engine.planning.derived import Derived
from accel_plugins.engine.planning.draft import Draft
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.engine.transport.fit import roles

_BOOL_AS_BYTES = {"sum": "max", "max": "max", "bor": "max", "product": "min", "min": "min", "band": "min"}
_HOST = torch.device("cpu")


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
        draft, declaration = self._draft, self._declaration
        if device.type != declaration.device.type:
            draft.choose(
                "through the host", f"The backend takes only CPU tensors, and these are on {device.type}."
            )
            return self._through_host(op, self.find(op, dtype, declaration.device, reduction))
        if reduction and reduction.factor is not None:
            return self._premultiplied(op, dtype, device, reduction.factor)
        reduce_op = reduction.op if reduction else None
        if not self._limits.stores(dtype) or (reduce_op and needs_host(self._limits, dtype, reduce_op)):
            draft.blocks_host = True
        what = op.removesuffix("_list") + (f" with {reduce_op.upper()}" if reduce_op else "")
        what += "" if op == "barrier" else f" on {dtype_name(dtype)}"
        if algorithm := self._native(op, dtype, reduce_op):
            draft.choose("native", f"The plugin declares {what}, or an exact equivalent.")
            return algorithm
        draft.derived = draft.derived or what
        draft.passed_over["native"] = self._why_not_native(op, what)
        if self._fallback is None:
            draft.choose("derived", "The plugin has `transfer`, from which any collective can be made.")
            return getattr(Derived(draft, declaration, on_fallback=False), op)
        draft.passed_over["derived"] = "The plugin has no `transfer` for this group."
        if algorithm := composed(draft, declaration, self._native, op, dtype, reduce_op):
            draft.choose("composed", "The plugin's other collectives can do it without leaving the device.")
            return algorithm
        draft.passed_over["composed"] = "None of the plugin's other collectives can do it."
        draft.choose("through the host", f"{self._fallback.plugin.name} carries the data instead.")
        draft.uses_fallback = True
        return self._through_host(op, getattr(Derived(draft, self._fallback, on_fallback=True), op))

    def _why_not_native(self, op: str, what: str) -> str:
        op = op.replace("_list", "_v")
        if not self._declaration.capabilities.supports(op):
            return f"The plugin declares no {op}."
        if not self._declaration.supports(op):
            return f"The plugin's {op} doesn't accept this group."
        if op == "all_to_all_v":
            return (
                "The plugin's all_to_all_v needs padding or cutting, for which no rank knows all the sizes."
            )
        return f"The plugin's declaration has neither {what} nor an exact equivalent."

    def _native(self, op: str, dtype: torch.dtype, reduce_op: str | None) -> Algorithm | None:
        method = op.replace("_list", "_v")
        fit = None if op == "barrier" else self._declaration.fit(method, dtype, reduce_op)

        def call(*arguments: Any) -> None:
            self._draft.steps.append(Native(method, arguments, fit))

        def call_on_joined(outputs: Sequence[Span], inputs: Sequence[Span]) -> None:
            output_counts, input_counts = ([part.length for part in side] for side in (outputs, inputs))
            received = self._draft.like(outputs[0], sum(output_counts))
            call(received, self._draft.joined(inputs), output_counts, input_counts)
            self._draft.spread(outputs, received)

        if op == "barrier":
            return call if self._declaration.supports(op) else None
        if fit is None:
            return (
                self._equivalent(op, dtype, reduce_op) if reduce_op and self._limits.stores(dtype) else None
            )
        if method == "all_to_all_v" and not fit.keeps_lengths:
            return None
        return call if method == op else call_on_joined

    def _equivalent(self, op: str, dtype: torch.dtype, reduce_op: str) -> Algorithm | None:
        """Look for a native reduction that gives exactly the same result."""
        if dtype is torch.bool and reduce_op in _BOOL_AS_BYTES:
            other_dtype, other_op = torch.uint8, _BOOL_AS_BYTES[reduce_op]
        elif dtype.is_complex and reduce_op in ("sum", "avg"):
            other_dtype, other_op = dtype.to_real(), reduce_op
        elif reduce_op == "avg" and dtype in (torch.float32, torch.float64) and self._limits.computes(dtype):
            other_dtype, other_op = dtype, "sum"
        else:
            return None
        if (native := self._native(op, other_dtype, other_op)) is None:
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
        add_up = self.find(op, wide, device, Reduction("sum"))

        def add(*arguments: Any) -> None:
            uses = roles(op, self._rank, self._size, arguments)
            output, input = arguments[0], arguments[len(uses) - 1]
            draft.steps.append(Scale(scaled := draft.scratch(input.length, wide, device), input, factor))
            spans = [scaled] if len(uses) == 1 else [draft.like(scaled, output.length), scaled]
            add_up(*spans, "sum", *arguments[len(uses) + 1 :])
            if uses[0].writes:
                draft.copy(output, spans[0]) if wide is dtype else draft.steps.append(
                    Scale(output, spans[0], 1)
                )

        return add

    def _through_host(self, op: str, algorithm: Algorithm) -> Algorithm:
        draft = self._draft
        draft.blocks_host = True
        results: list[tuple[Span, Span]] = []

        def staged(span: Span | None, reads: bool, writes: bool) -> Span | None:
            if span is None or span.buffer.device == _HOST:
                return span
            on_host = draft.scratch(span.length, span.buffer.dtype, _HOST)
            if reads:
                draft.copy(on_host, span)
            if writes:
                results.append((span, on_host))
            return on_host

        def add(*arguments: Any) -> None:
            if op == "all_to_all_list":
                outputs, inputs = arguments
                algorithm([staged(s, False, True) for s in outputs], [staged(s, True, False) for s in inputs])
            else:
                uses = roles(op, self._rank, self._size, arguments)
                spans = [
                    staged(span, role.reads, role.writes) for span, role in zip(arguments, uses, strict=False)
                ]
                algorithm(*spans, *arguments[len(uses) :])
            while results:
                draft.copy(*results.pop(0))

        return add
