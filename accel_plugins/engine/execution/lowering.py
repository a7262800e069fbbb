"""Turns a route into the numbers that ``csrc/job.h`` runs, if every step is one that needs no Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from accel_plugins.api.communicator import implements
from accel_plugins.engine.execution.route import Allocate, Copy, Exchange, Native, Route, Span, Step
from accel_plugins.engine.transport.fit import roles
from accel_plugins.engine.transport.transport import Transport

_NOWHERE = (-1, 0)


class Lowered(NamedTuple):
    """:param slots: How many buffers the steps name, the caller's tensors included."""

    steps: list[tuple[Any, ...]]
    slots: int = 0
    writes: Sequence[int] = ()
    apart: Sequence[int] = ()
    copies_input: bool = False
    #: What the queue logs for each call, if the ranks compare theirs afterwards.
    logged: bytes = b""


class _NeedsPython(Exception):
    """A step computes with torch, stages for the vendor, or calls a method that is not compiled."""


def lower(route: Route, transport: Transport, header: bytes | None) -> Lowered | None:
    """:param header: What the ranks compare first, if they do."""
    if header is not None and not transport.is_on_host:
        return None
    try:
        steps = [_step(step, transport) for step in route.steps]
        if header is not None:
            steps.insert(0, _comparison(header, transport))
    except _NeedsPython:
        return None
    slots = max((step.buffer.slot + 1 for step in route.steps if isinstance(step, Allocate)), default=0)
    return Lowered(steps, slots, list(route.writes), sorted(route.apart))


def lower_message(
    transport: Transport, dtype: torch.dtype, count: int, peer: int, receives: bool
) -> Lowered | None:
    try:
        return Lowered([("exchange", [_message(transport, dtype, (0, 0), count, peer, receives)])])
    except _NeedsPython:
        return None


def _comparison(header: bytes, transport: Transport) -> tuple[Any, ...]:
    rank, size = transport.declaration.rank, transport.declaration.size
    if implements(type(transport.communicator), "all_gather_bytes"):
        return "compare", _code(transport, "all_gather_bytes", torch.uint8), header, header * size, -1
    code, *_ = _message(transport, torch.uint8, _NOWHERE, len(header), 0, False)
    return "compare", code, header, header * size, rank


def _step(step: Step, transport: Transport) -> tuple[Any, ...]:
    match step:
        case Allocate(buffer) if transport.is_on_host and buffer.device.type == "cpu":
            return "allocate", buffer.slot, buffer.whole().nbytes
        case Copy(target, source) if transport.is_on_host:
            return "copy", _place(target), _place(source), target.nbytes
        case Copy(target, source) if transport.capabilities.stream_ordered and not (
            target.view or source.view
        ):
            return "copy on device", _place(target), _place(source), target.nbytes
        case Exchange(sends, recvs, on_fallback=False):
            return "exchange", [
                _message(transport, _dtype(span), _place(span), _count(span), peer, receives)
                for receives, side in ((False, sends), (True, recvs))
                for span, peer in side
            ]
        case Native("barrier") if transport.is_on_host:
            return "collective", _code(transport, "barrier", torch.uint8), _NOWHERE, _NOWHERE, 0, 0
        case Native(op, arguments, fit, None) if (
            fit and fit.is_direct and op not in ("all_to_all_v", "barrier")
        ):
            uses = roles(op, transport.declaration.rank, transport.declaration.size, arguments)
            spans, options = arguments[: len(uses)], arguments[len(uses) :]
            count = next(_count(span) // role.rows for span, role in zip(spans, uses, strict=True) if span)
            code = _code(
                transport, op, fit.dtype, next((each for each in options if isinstance(each, str)), None)
            )
            root = next((each for each in options if isinstance(each, int)), 0)
            return "collective", code, _place(spans[0]), _place(spans[-1]), count, root
    raise _NeedsPython


def _message(
    transport: Transport, dtype: torch.dtype, place: tuple[int, int], count: int, peer: int, receives: bool
) -> tuple[Any, ...]:
    fit = transport.declaration.fit("transfer", dtype)
    if not (count and fit and fit.is_direct) or transport.capabilities.blocking_only:
        raise _NeedsPython
    return _code(transport, "transfer", dtype), place, count, peer, receives


def _code(transport: Transport, method: str, dtype: torch.dtype, op: str | None = None) -> int:
    if (code := transport.compiled_code(method, dtype, op)) is None:
        raise _NeedsPython
    return code


def _dtype(span: Span) -> torch.dtype:
    return span.view or span.buffer.dtype


def _count(span: Span) -> int:
    return span.nbytes // _dtype(span).itemsize


def _place(span: Span | None) -> tuple[int, int]:
    return _NOWHERE if span is None else (span.buffer.slot, span.start * span.buffer.dtype.itemsize)
