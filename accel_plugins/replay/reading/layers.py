"""One call leaves a record in each layer that it passes through. This makes one event of them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from accel_plugins.replay.calls import EXCHANGES, Call, Group, Wait


class Layer(Enum):
    FUNCTIONAL = auto()  # _c10d_functional::, which keeps the group and the reduce op
    DISPATCHER = auto()  # c10d::, the only trace that gloo leaves
    BACKEND = auto()  # record_param_comms and accel_plugins::


@dataclass(slots=True)
class Record:
    """``order`` is the node's id or the event's time, and ``parent`` the id of the node around it."""

    order: float
    thread: str
    layer: Layer
    event: Call | Wait
    parent: int | None = None


def one_event_per_call(records: list[Record]) -> list[Call | Wait]:
    """Merge each call's records, in the order in which the calls began.

    A backend's record is paired with the dispatcher's record before it on its thread. The parents in the
    trace won't do for that: gloo's own ranges outlive their calls, and then adopt later ones.
    """
    events: list[Call | Wait] = []
    functional: dict[float | None, Call] = {}
    latest: dict[str, tuple[Layer, int]] = {}
    for record in sorted(records, key=lambda record: (record.order, record.layer.value)):
        call = record.event
        if isinstance(call, Wait):
            events.append(call)
            continue
        if record.layer is Layer.FUNCTIONAL:
            functional[record.order] = call
            continue
        if record.layer is Layer.DISPATCHER and (outer := functional.get(record.parent)):
            call.group, call.reduce_op = Group(outer.group.name, call.group.size), outer.reduce_op
        elif record.layer is Layer.BACKEND and record.thread in latest:
            layer, index = latest[record.thread]
            earlier = events[index]
            assert isinstance(earlier, Call)
            if layer is Layer.DISPATCHER and _same_kind(earlier, call):
                events[index] = _merged(earlier, call)
                latest[record.thread] = (Layer.BACKEND, index)
                continue
            if layer is Layer.BACKEND and _implements_barrier(earlier, call):
                continue
        latest[record.thread] = (record.layer, len(events))
        events.append(call)
    return events


def _same_kind(outer: Call, inner: Call) -> bool:
    return outer.op == inner.op or (outer.op in EXCHANGES and inner.op in EXCHANGES)


def _implements_barrier(earlier: Call, call: Call) -> bool:
    """NCCL's barrier is an all_reduce of one element, which older releases record as well."""
    same_number = (earlier.group, earlier.sequence) == (call.group, call.sequence)
    return earlier.op == "barrier" and call.op == "all_reduce" and call.sizes == (1,) and same_number


def _merged(outer: Call, inner: Call) -> Call:
    """Complete the backend's record with what only the dispatcher saw."""
    if outer.sizes and inner.sizes and inner.is_coalesced and len(outer.sizes) > len(inner.sizes):
        # The profiler gives the backend's record only the total, and the dispatcher's no dtype.
        inner.sizes = outer.sizes
        inner.dtypes = inner.dtypes and inner.dtypes[:1] * len(outer.sizes)
    if inner.sizes is None:
        inner.sizes, inner.received, inner.dtypes = outer.sizes, outer.received, outer.dtypes
    if inner.group == Group():
        inner.group = outer.group
    for name in ("reduce_op", "peer", "tag"):
        if getattr(inner, name) is None:
            setattr(inner, name, getattr(outer, name))
    if outer.blocking is not None:
        inner.blocking = outer.blocking
    inner.result = outer.result
    return inner
