"""A route while it is being planned."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from accel_plugins.engine.call import Call, Spec
from accel_plugins.engine.execution.route import Allocate, Buffer, Copy, Route, Span, Step


class Draft:
    """Collects the steps for one call, and the reasons for them. Its members are those of ``Route``."""

    def __init__(self, call: Call) -> None:
        self.outputs = _spans(call.outputs, "output" if call.inputs else "tensor", 0)
        self.inputs = _spans(call.inputs, "input", len(call.outputs))
        self._first_scratch = self._next_slot = len(call.outputs) + len(call.inputs)
        self.reads = range(len(call.outputs) if call.inputs else 0, self._first_scratch)
        self.writes = range(len(call.outputs))
        self.steps: list[Step] = []
        self.chosen: dict[str, str] = {}
        self.passed_over: dict[str, str] = {}
        self.apart: set[int] = set()
        self.counts: tuple[Sequence[int], Sequence[int]] | None = None
        self.own_share: int | None = None
        self.derived: str | None = None
        self.uses_fallback = self.blocks_host = self.assumes_even = self.is_for_one_size = False

    def choose(self, algorithm: str, reason: str) -> None:
        self.chosen.setdefault(algorithm, reason)

    def scratch(self, length: int, dtype: torch.dtype, device: torch.device) -> Span:
        name = f"scratch{self._next_slot - self._first_scratch}"
        self.steps.append(Allocate(buffer := Buffer(self._next_slot, name, length, dtype, device)))
        self._next_slot += 1
        return buffer.whole()

    def like(self, span: Span, length: int) -> Span:
        return self.scratch(length, span.buffer.dtype, span.buffer.device)

    def reuse_scratch(self) -> None:
        """Let later scratch take the place of all that there is, so that a list of calls needs no more."""
        self._next_slot = self._first_scratch

    @contextlib.contextmanager
    def temporary_scratch(self) -> Iterator[None]:
        """Let later scratch take the place of what is made inside this block."""
        slot = self._next_slot
        yield
        self._next_slot = slot

    def keep_scratch(self, steps: Sequence[Step]) -> None:
        """Keep later scratch out of the slots that these steps use, so that it can be in use beside them."""
        slots = (step.buffer.slot for step in steps if isinstance(step, Allocate))
        self._next_slot = max(self._next_slot, max(slots, default=-1) + 1)

    def copy(self, target: Span, source: Span) -> None:
        if target.length:
            self.steps.append(Copy(target, source))

    def joined(self, spans: Sequence[Span]) -> Span:
        """Copy spans, one after another, into new scratch."""
        lengths = [span.length for span in spans]
        joined = self.like(spans[0], sum(lengths))
        for part, span in zip(joined.parts(lengths), spans, strict=True):
            self.copy(part, span)
        return joined

    def spread(self, spans: Sequence[Span], joined: Span) -> None:
        """Undo ``joined``."""
        for span, part in zip(spans, joined.parts([span.length for span in spans]), strict=True):
            self.copy(span, part)

    def keep_apart(self, outputs: Sequence[Span], inputs: Sequence[Span]) -> None:
        self.apart.update(span.buffer.slot for span in (*outputs, *inputs))

    def route(self, shared: object) -> Route:
        return Route(
            **{name: getattr(self, name) for name in Route.__slots__ if name != "shared"}, shared=shared
        )


def _spans(specs: Sequence[Spec], name: str, first_slot: int) -> list[Span]:
    names = [name] if len(specs) == 1 else [f"{name}{index}" for index in range(len(specs))]
    return [
        Buffer(slot, name, spec.numel, spec.dtype, spec.device).whole()
        for slot, (name, spec) in enumerate(zip(names, specs, strict=True), first_slot)
    ]
