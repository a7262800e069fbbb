"""Turns a route into a function of the caller's tensors."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel_plugins.api.communicator import Message
from accel_plugins.engine.call import EXACT, Sizes
from accel_plugins.engine.execution import arithmetic
from accel_plugins.engine.execution.route import (
    Allocate,
    Copy,
    Divide,
    Exchange,
    Finish,
    FinishCopies,
    Native,
    Reduce,
    Route,
    Scale,
    Span,
    Start,
    StartCopies,
    Step,
)
from accel_plugins.engine.transport import devices
from accel_plugins.engine.transport.tensors import flat_view, is_share, overlap, sharing_memory
from accel_plugins.engine.transport.transport import Transport

#: Carries out a call on its outputs and then its inputs, which may have any layout, given its ``Sizes``.
Runner = Callable[..., Any]
#: The tensor in each slot. Then come the unit, the events of started copies, and what finishes exchanges.
Buffers = list[Any]
_UNIT, _COPIES, _EXCHANGES = -3, -2, -1


def interpret(
    route: Route,
    transport: Transport,
    fallback: Transport | None,
    exchange: Callable[..., None] | None = None,
) -> Runner:
    """:param exchange: Takes the place of the transports' own."""
    actions = [
        _with_messages(step, exchange)
        if exchange and isinstance(step, Exchange)
        else _action(step, transport, fallback)
        for step in route.steps
    ]
    scratch = [None] * len({step.buffer.slot for step in route.steps if isinstance(step, Allocate)})
    limits, has_apart = transport.declaration.limits, len(route.apart) > 1
    own_share = None if any(isinstance(step, Native) for step in route.steps) else route.own_share
    overlaps = any(isinstance(step, Start | StartCopies) for step in route.steps)

    def run(tensors: Sequence[Tensor], sizes: Sizes = EXACT) -> None:
        dense: list[Any] = [*map(flat_view, tensors)]
        if has_apart and not (own_share is not None and is_share(dense[0], dense[1], own_share)):
            apart = {slot: dense[slot] for slot in route.apart if dense[slot] is not None}
            for sharing in sharing_memory(apart, route.writes):
                # The largest stays, as the output of an in-place all_gather does.
                for slot in sorted(sharing, key=lambda slot: -apart[slot].nbytes)[1:]:
                    dense[slot] = None
        staged = [slot for slot, each in enumerate(dense) if each is None]
        for slot in staged:
            tensor = tensors[slot]
            dense[slot] = limits.copy(tensor) if slot in route.reads else tensor.new_empty(tensor.numel())
        parts = dense
        if (counts := sizes.counts) and len(counts) > len(dense):
            ranks = len(counts) // 2
            parts = [*dense[0].split_with_sizes(counts[:ranks]), *dense[1].split_with_sizes(counts[ranks:])]
        buffers: Buffers = [*parts, *scratch, sizes.unit, overlaps and deque(), overlaps and deque()]
        for action in actions:
            action(buffers)
        for slot in staged:
            if slot in route.writes:
                limits.write(tensors[slot], dense[slot])

    match route.steps:  # the commonest calls go straight to the vendor, and mostly need none of the above
        case [Native(op, [Span(view=None), *options], fit, factor)] if route.reads == range(1):
            collective = transport.collective(op, fit, factor)

            def run_in_place(tensors: Sequence[Tensor], sizes: Sizes = EXACT) -> None:
                run(tensors, sizes) if (view := flat_view(tensors[0])) is None else collective(view, *options)

            return run_in_place
        case [Native(op, [Span(view=None), Span(view=None), *options], fit, None)] if route.reads == range(
            1, 2
        ):
            collective = transport.collective(op, fit)

            def run_out_of_place(tensors: Sequence[Tensor], sizes: Sizes = EXACT) -> None:
                output, input = flat_view(tensors[0]), flat_view(tensors[1])
                if output is None or input is None or overlap(output, input):
                    run(tensors, sizes)
                else:
                    collective(output, input, *options)

            return run_out_of_place
    return run


def as_function(step: Step, transport: Transport) -> tuple[Callable[..., object], Sequence[Span | None]]:
    """Return a function that makes a step, and the spans whose tensors it takes."""
    limits = transport.declaration.limits
    match step:
        case Copy(target, source):
            return Tensor.copy_, (target, source)
        case Reduce(target, parts, op, True):
            kernel = transport.collective("reduce_into", None)
            return lambda target, *parts: kernel(target, [*parts], op), (target, *parts)
        case Reduce(target, parts, op):
            return arithmetic.reducer(target.buffer.dtype, len(parts), op, limits), (target, *parts)
        case Scale(target, source, factor):
            return lambda *tensors: arithmetic.scale_into(*tensors, factor, limits), (target, source)  # type: ignore[call-arg]
        case Divide(target, divisor):
            return lambda tensor: arithmetic.divide(tensor, divisor, limits), (target,)
        case Native(op, arguments, fit, premultiplier):
            collective = transport.collective(op, fit, premultiplier)
            spans = [each for each in arguments if each is None or isinstance(each, Span)]
            options = arguments[len(spans) :]
            return lambda *tensors: collective(*tensors, *options), spans
    raise AssertionError(f"{step} is no function of its spans")


def _action(step: Step, transport: Transport, fallback: Transport | None) -> Callable[[Buffers], object]:
    match step:
        case Allocate((slot, _, length, dtype, device), pinned_for):
            pin = pinned_for is not None and devices.can_pin(pinned_for)
            return lambda buffers: buffers.__setitem__(
                slot, torch.empty(length * buffers[_UNIT], dtype=dtype, device=device, pin_memory=pin)
            )
        case StartCopies():
            return _start_copies(step)
        case FinishCopies():
            return lambda buffers: (event := buffers[_COPIES].popleft()) and event.synchronize()
        case Exchange():
            return _with_messages(step, (fallback if step.on_fallback and fallback else transport).exchange)
        case Start(exchange):
            carrier = fallback if exchange.on_fallback and fallback else transport
            start = _with_messages(exchange, carrier.overlapped_exchange)
            return lambda buffers: buffers[_EXCHANGES].append(start(buffers))
        case Finish():
            return lambda buffers: buffers[_EXCHANGES].popleft()()
    function, spans = as_function(step, transport)
    getters = [*map(_getter, spans)]
    return lambda buffers: function(*[get(buffers) for get in getters])


def _start_copies(step: StartCopies) -> Callable[[Buffers], None]:
    pairs = [(_getter(copy.target), _getter(copy.source)) for copy in step.copies]
    overlaps = devices.can_pin(step.device)

    def start(buffers: Buffers) -> None:
        for target, source in pairs:
            target(buffers).copy_(source(buffers), non_blocking=overlaps)
        is_queued = overlaps and pairs
        buffers[_COPIES].append(
            torch.accelerator.current_stream(step.device).record_event() if is_queued else None
        )

    return start


def _with_messages(step: Exchange, function: Callable[..., Any]) -> Callable[[Buffers], Any]:
    """A part of an all-to-all may be empty in one call and not in the next."""
    sends, recvs = ([(_getter(span), peer) for span, peer in side] for side in step[:2])
    return lambda buffers: function(
        [Message(tensor, peer) for get, peer in sends if (tensor := get(buffers)).numel()],
        [Message(tensor, peer) for get, peer in recvs if (tensor := get(buffers)).numel()],
    )


def _getter(span: Span | None) -> Callable[[Buffers], Any]:
    """Return a function that finds a span's tensor."""
    if span is None:
        return lambda buffers: None
    if span.view is not None:
        get = _getter(span._replace(view=None))
        return lambda buffers: get(buffers).view(span.view)
    slot, start, stop = span.buffer.slot, span.start, span.start + span.length
    if span.length == span.buffer.length:
        return operator.itemgetter(slot)
    return lambda buffers: buffers[slot][start * buffers[_UNIT] : stop * buffers[_UNIT]]
