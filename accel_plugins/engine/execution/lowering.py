"""Turns a route into what ``csrc/job.h`` runs. A step that C can't make becomes a call of Python."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from accel_plugins.engine.call import Call
from accel_plugins.engine.execution import arithmetic, interpreter
from accel_plugins.engine.execution.launches import launch_order
from accel_plugins.engine.execution.route import (
    Allocate,
    Copy,
    Divide,
    Exchange,
    Native,
    Reduce,
    Route,
    Scale,
    Span,
    Step,
)
from accel_plugins.engine.supervision.recorder import Record
from accel_plugins.engine.supervision.tracing import Tracer
from accel_plugins.engine.transport.fit import roles
from accel_plugins.engine.transport.transport import Transport

#: A slot, an offset and a length in bytes, and a dtype. The length -1 is all of the slot.
Place = tuple[int, int, int, torch.dtype]
NOWHERE: Place = (-1, 0, 0, torch.uint8)


class NeedsPython(Exception):
    """The whole call has to be a job in Python."""


@dataclass(kw_only=True)
class Program:
    """A plan for C++, which ``csrc/program.h`` copies.

    :param plan: A call and its route's summary, for the recorder.
    :param header: Gives each call's. With ``is_logged`` the ranks compare theirs afterwards.
    :param judge: Is given a job's records, the headers that have come and its tensors, if those headers are
        not as expected. Returns whether the job is to go on. If not, it has run another route. It may raise.
    :param trace: Is told of each call while something observes it, as ``Tracer.note`` is.
    :param calls: The address of the Communicator's ``accel_calls``.
    :param slots: How many buffers the steps name. ``reads`` to ``own_share`` are as in the route.
    :param is_scaled: Lengths and offsets are multiples of a call's unit.
    :param copied_bytes: A send up to this size starts from a copy.
    :param order: A batch's queues are taken in the order of these.
    :param launches: Counts what must be launched before it, on any channel.
    :param may_block: A step may wait for a peer, beyond any time that it is given.
    :param only_polls: Though it has steps in Python, each returns at once, with a handle if need be.
    :param only_on_caller: It depends on its caller's stream, or place among the launches.
    :param is_private: Nothing aborts it, so it runs on the queue's thread, on copies of its tensors.
    """

    plan: tuple[Call, str]
    weight: int
    header: tuple[Sequence[int], ...]
    is_logged: bool
    judge: Callable[..., bool] | None
    param_comms: Any
    trace: Callable[[Record, bool, int, bool], None]
    steps: list[tuple[Any, ...]]
    calls: int
    slots: int = 0
    reads: Sequence[int] = ()
    writes: Sequence[int] = ()
    apart: Sequence[int] = ()
    own_share: int = -1
    is_scaled: bool = False
    copied_bytes: int = 0
    order: int = 0
    launches: ctypes.c_long | None
    uses_python: bool
    may_block: bool
    only_polls: bool
    only_on_caller: bool
    is_private: bool
    names_streams: bool
    has_fixed_streams: bool


class Lowering:
    """Collects one program's steps. Its methods raise ``NeedsPython``."""

    def __init__(self, transport: Transport, fallback: Transport | None, is_concurrent: bool = False) -> None:
        self._transport, self._fallback, self._is_concurrent = transport, fallback, is_concurrent
        self.steps: list[tuple[Any, ...]] = []
        self._uses_python = self._waits_in_python = self._polls_in_python = False
        if not transport.capabilities.abort and (is_concurrent or not transport.is_on_host):
            raise NeedsPython

    def program(
        self, call: Call, summary: str, route: Route | None, tracer: Tracer, **members: Any
    ) -> Program:
        transport, calls = self._transport, self._transport.compiled_calls
        launches, is_private = launch_order(transport.declaration), not transport.capabilities.abort
        if (self._uses_python and not transport.is_on_host) or (launches and is_private):
            raise NeedsPython
        if route is not None:
            scratch = [step.buffer.slot for step in route.steps if isinstance(step, Allocate)]
            members |= {"reads": [*route.reads], "writes": [*route.writes], "apart": [*route.apart]}
            members["slots"] = max(scratch, default=-1) + 1
            if route.own_share is not None and all(map(self._takes_own_share, route.steps)):
                members["own_share"] = route.own_share
        may_block = self._waits_in_python or is_private or bool(calls and calls.may_block)
        return Program(
            plan=(call, summary),
            weight=call.weight,
            param_comms=tracer.param_comms(call),
            trace=functools.partial(tracer.note, call.name),
            steps=self.steps,
            calls=calls.address if calls else 0,
            launches=launches.queued.size if launches else None,
            uses_python=self._uses_python,
            # A waiter leaves Python to the queue's thread, where a Ctrl-C can't cut it short.
            may_block=(may_block or self._polls_in_python) and not self._is_concurrent,
            only_polls=self._polls_in_python and not (may_block or self._is_concurrent),
            only_on_caller=bool(launches) or not transport.is_on_host,
            is_private=is_private,
            names_streams=bool(calls and calls.stream and not self._is_concurrent),
            has_fixed_streams=bool(calls and calls.has_fixed_streams),
            **members,
        )

    def add(self, step: Step) -> None:
        self.steps.append(self._step(step))

    def in_python(self, function: Callable[..., Any], waits: bool = True) -> Callable[..., Any]:
        self._uses_python, self._waits_in_python = True, self._waits_in_python or waits
        return function

    def messages(
        self, edges: Sequence[tuple[Place, int, bool]], on_fallback: bool = False
    ) -> tuple[Callable[..., Any] | None, list[tuple[Any, ...]]]:
        """Return the ``transfer`` that takes these places, peers and directions, and them in its terms."""
        carrier = (on_fallback and self._fallback) or self._transport
        dtypes = [carrier.carrier_of(place[3]) for place, *_ in edges]
        if not all(dtypes):
            if self._is_concurrent:
                raise NeedsPython
            return self.in_python(carrier.exchange), [(0, *edge) for edge in edges]
        codes = [carrier.compiled_code("transfer", dtype, None) for dtype in dtypes if dtype]
        calls = carrier.compiled_calls if carrier is self._transport and None not in codes else None
        is_in_c = calls is not None and not (self._is_concurrent and (calls.may_block or calls.stream))
        returns_at_once = carrier.capabilities.independent_p2p
        self._polls_in_python |= returns_at_once and not is_in_c
        return None if is_in_c else self.in_python(carrier.transfer, not returns_at_once), [
            (code or 0, (*place[:3], dtype), *rest)
            for code, dtype, (place, *rest) in zip(codes, dtypes, edges, strict=True)
        ]

    def _step(self, step: Step) -> tuple[Any, ...]:
        transport = self._transport
        match step:
            case Allocate(buffer, None) if transport.is_on_host and buffer.device.type == "cpu":
                return "allocate", buffer.slot, buffer.whole().nbytes
            case Copy(target, source) if transport.is_on_host:
                return "copy", place_of(target), place_of(source), False
            case Copy(target, source) if transport.capabilities.stream_ordered and not (
                target.view or source.view
            ):
                return "copy", place_of(target), place_of(source), True
            case Exchange():
                return "exchange", *self.messages(edges_of(step), step.on_fallback)
            case Reduce(target, parts, "sum" | "product" | "min" | "max", False) if transport.is_on_host and (
                arithmetic.is_one_kernel(target.buffer.dtype, len(parts), step.op)
            ):
                return "combine", step.op, *map(place_of, (target, *parts))
            case Native() | Reduce() | Scale() | Divide():
                with contextlib.suppress(NeedsPython):
                    return self._collective(step)
                function, spans = interpreter.as_function(step, transport)
                return "compute", self.in_python(function, isinstance(step, Native)), [*map(place_of, spans)]
        raise NeedsPython

    def _collective(self, step: Step) -> tuple[Any, ...]:
        transport = self._transport
        match step:
            case Native("barrier") if transport.is_on_host:
                return "collective", self._code("barrier", torch.uint8), NOWHERE, NOWHERE, 0, 0
            case Native(op, arguments, fit, None) if fit and fit.is_view and op != "all_to_all_v":
                uses = roles(op, transport.declaration.rank, transport.declaration.size, arguments)
                spans, options = arguments[: len(uses)], arguments[len(uses) :]
                nbytes = next(
                    span.nbytes // role.rows for span, role in zip(spans, uses, strict=True) if span
                )
                reduce_op = next((each for each in options if isinstance(each, str)), None)
                root = next((each for each in options if isinstance(each, int)), 0)
                code, count = self._code(op, fit.carrier, reduce_op), nbytes // fit.carrier.itemsize
                return "collective", code, place_of(spans[0]), place_of(spans[-1]), count, root
        raise NeedsPython

    def _code(self, method: str, dtype: torch.dtype, op: str | None = None) -> int:
        if (code := self._transport.compiled_code(method, dtype, op)) is None:
            raise NeedsPython
        return code

    def _takes_own_share(self, step: Step) -> bool:
        if not isinstance(step, Native):
            return True
        calls = self._transport.compiled_calls
        is_in_c = step.op == "all_gather" and not self._waits_in_python
        return bool(is_in_c and calls and getattr(calls, "gathers_in_place", False))


def place_of(span: Span | None) -> Place:
    if span is None:
        return NOWHERE
    buffer = span.buffer
    nbytes = -1 if span.length == buffer.length else span.nbytes
    return buffer.slot, span.start * buffer.dtype.itemsize, nbytes, span.view or buffer.dtype


def edges_of(step: Exchange) -> list[tuple[Place, int, bool]]:
    sides = (step.sends, False), (step.recvs, True)
    return [(place_of(span), peer, is_receive) for side, is_receive in sides for span, peer in side]
