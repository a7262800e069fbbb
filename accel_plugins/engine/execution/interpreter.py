"""Turns a route into a function of the caller's tensors."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel_plugins.api.communicator import Message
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
from accel_plugins.engine.transport.tensors import flat_view, overlap, sharing_memory
from accel_plugins.engine.transport.transport import Transport

#: Carries out a call on its outputs and then its inputs, which may have any layout.
Program = Callable[[Sequence[Tensor]], None]
#: The tensor in each slot. Last come two queues: the events of started copies, and what finishes exchanges.
Buffers = list[Any]


def interpret(
    route: Route,
    transport: Transport,
    fallback: Transport | None,
    exchange: Callable[..., None] | None = None,
) -> Program:
    """:param exchange: Takes the place of the transports' own."""
    actions = [
        _with_messages(step, exchange)
        if exchange and isinstance(step, Exchange)
        else _action(step, transport, fallback)
        for step in route.steps
    ]
    scratch = [None] * len({step.buffer.slot for step in route.steps if isinstance(step, Allocate)})
    limits = transport.declaration.limits

    def run(tensors: Sequence[Tensor]) -> None:
        buffers: Buffers = [*map(flat_view, tensors), *scratch, deque(), deque()]
        staged = []
        if len(route.apart) > 1:
            dense = {slot: buffers[slot] for slot in route.apart if buffers[slot] is not None}
            for sharing in sharing_memory(dense, route.writes):
                # The largest stays, as the output of an in-place all_gather does.
                for slot in sorted(sharing, key=lambda slot: -dense[slot].nbytes)[1:]:
                    buffers[slot] = None
        for slot, tensor in enumerate(tensors):
            if buffers[slot] is None:
                buffers[slot] = (
                    limits.copy(tensor) if slot in route.reads else tensor.new_empty(tensor.numel())
                )
                staged.append(slot)
        for action in actions:
            action(buffers)
        for slot in staged:
            if slot in route.writes:
                limits.write(tensors[slot], buffers[slot])

    match route.steps:  # the commonest calls go straight to the vendor, and mostly need none of the above
        case [Native(op, [Span(view=None), *options], fit, factor)] if route.reads == range(1):
            collective = transport.collective(op, fit, factor)

            def run_in_place(tensors: Sequence[Tensor]) -> None:
                run(tensors) if (view := flat_view(tensors[0])) is None else collective(view, *options)

            return run_in_place
        case [Native(op, [Span(view=None), Span(view=None), *options], fit, None)] if route.reads == range(
            1, 2
        ):
            collective = transport.collective(op, fit)

            def run_out_of_place(tensors: Sequence[Tensor]) -> None:
                output, input = flat_view(tensors[0]), flat_view(tensors[1])
                if output is None or input is None or overlap(output, input):
                    run(tensors)
                else:
                    collective(output, input, *options)

            return run_out_of_place
    return run


def _action(step: Step, transport: Transport, fallback: Transport | None) -> Callable[[Buffers], object]:
    limits = transport.declaration.limits
    match step:
        case Allocate((slot, _, length, dtype, device), pinned_for):
            pin = pinned_for is not None and devices.can_pin(pinned_for)
            return lambda buffers: buffers.__setitem__(
                slot, torch.empty(length, dtype=dtype, device=device, pin_memory=pin)
            )
        case StartCopies():
            return _start_copies(step)
        case FinishCopies():
            return lambda buffers: (event := buffers[-2].popleft()) and event.synchronize()
        case Copy():
            target, source = _getter(step.target), _getter(step.source)
            return lambda buffers: target(buffers).copy_(source(buffers))
        case Reduce(op=op):
            target, parts = _getter(step.target), [_getter(part) for part in step.parts]
            if step.is_native:
                kernel = transport.collective("reduce_into", None)
                return lambda buffers: kernel(target(buffers), [part(buffers) for part in parts], op)
            return lambda buffers: arithmetic.reduce_on_device(
                target(buffers), [part(buffers) for part in parts], op, limits
            )
        case Scale(factor=factor):
            target, source = _getter(step.target), _getter(step.source)
            return lambda buffers: arithmetic.scale_into(target(buffers), source(buffers), factor, limits)
        case Divide(divisor=divisor):
            target = _getter(step.target)
            return lambda buffers: arithmetic.divide(target(buffers), divisor, limits)
        case Exchange():
            return _with_messages(step, (fallback if step.on_fallback and fallback else transport).exchange)
        case Start(exchange):
            carrier = fallback if exchange.on_fallback and fallback else transport
            start = _with_messages(exchange, carrier.overlapped_exchange)
            return lambda buffers: buffers[-1].append(start(buffers))
        case Finish():
            return lambda buffers: buffers[-1].popleft()()
        case Native(op, arguments, fit, premultiplier):
            collective = transport.collective(op, fit, premultiplier)
            getters = [_getter(each) for each in arguments]
            return lambda buffers: collective(*[get(buffers) for get in getters])
    raise AssertionError(f"{step} is no step")


def _start_copies(step: StartCopies) -> Callable[[Buffers], None]:
    pairs = [(_getter(copy.target), _getter(copy.source)) for copy in step.copies]
    overlaps = devices.can_pin(step.device)

    def start(buffers: Buffers) -> None:
        for target, source in pairs:
            target(buffers).copy_(source(buffers), non_blocking=overlaps)
        is_queued = overlaps and pairs
        buffers[-2].append(
            torch.accelerator.current_stream(step.device).record_event() if is_queued else None
        )

    return start


def _with_messages(step: Exchange, function: Callable[..., Any]) -> Callable[[Buffers], Any]:
    sends, recvs = ([(_getter(span), peer) for span, peer in side] for side in step[:2])
    return lambda buffers: function(
        [Message(tensor(buffers), peer) for tensor, peer in sends],
        [Message(tensor(buffers), peer) for tensor, peer in recvs],
    )


def _getter(argument: Any) -> Callable[[Buffers], Any]:
    """Return a function that finds a span's tensor. Any other argument stands for itself."""
    if not isinstance(argument, Span):
        return lambda buffers: argument
    slot, part = argument.buffer.slot, slice(argument.start, argument.start + argument.length)
    if argument.view is not None:
        return lambda buffers: buffers[slot][part].view(argument.view)
    if argument.length == argument.buffer.length:
        return operator.itemgetter(slot)
    return lambda buffers: buffers[slot][part]
