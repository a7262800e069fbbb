"""One call leaves a record in each layer that it passes through. This makes one event of them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto

from accel_plugins.replay.calls import EXCHANGES, TracedCall, TracedGroup, Wait


class Layer(Enum):
    """Where a record was written, from the outermost layer inwards."""

    FUNCTIONAL = auto()  # _c10d_functional::, which keeps the group and the reduce op
    DISPATCHER = auto()  # c10d::, the only trace that gloo leaves
    NATIVE = auto()  # record_param_comms
    SDK = auto()  # accel_plugins::
    ANNOTATION = auto()  # nccl:


@dataclass(slots=True)
class TraceRecord:
    """One layer's record of a call or a wait.

    :param order: The node's id in an Execution Trace, or the event's start in a profiler trace.
    :param parent: The id of the node around it.
    :param end: When the event ended.
    """

    order: float
    thread: str
    layer: Layer
    event: TracedCall | Wait
    parent: int | None = None
    end: float = 0

    def position(self) -> tuple[float, int]:
        """Sorts records by their start, and outer ones first."""
        return self.order, self.layer.value


def group_name(record: TraceRecord) -> object:
    return record.event.group_name if isinstance(record.event, Wait) else record.event.group.name


def one_event_per_call(records: list[TraceRecord]) -> list[TracedCall | Wait]:
    """Merge each call's records, in the order in which the calls began.

    A backend's record is paired with the dispatcher's by order, not by its parent in the trace. That can be
    wrong: gloo's ranges outlive their calls, and the SDK records a batch's members when the batch ends.
    """
    events: dict[int, TracedCall | Wait] = {}
    functional: dict[float | None, TracedCall] = {}
    unclaimed: dict[tuple[str, str], list[tuple[int, TracedCall]]] = defaultdict(list)
    previous: dict[str, tuple[Layer, TracedCall]] = {}
    for index, record in enumerate(sorted(records, key=TraceRecord.position)):
        call = record.event
        if isinstance(call, Wait):
            events[index] = call
            continue
        if record.layer is Layer.FUNCTIONAL:
            functional[record.order] = call
            continue
        alike = unclaimed[record.thread, "exchange" if call.op in EXCHANGES else call.op]
        layer, earlier = previous.get(record.thread, (None, call))
        previous[record.thread] = (record.layer, call)
        if record.layer is Layer.DISPATCHER:
            alike.append((index, call))
            if outer := functional.get(record.parent):
                call.group, call.reduce_op = TracedGroup(outer.group.name, call.group.size), outer.reduce_op
        elif alike and (
            record.layer is Layer.SDK or (record.layer is Layer.NATIVE and alike[-1][1] is earlier)
        ):
            outer_index, outer = alike.pop()
            del events[outer_index]
            if record.layer is Layer.NATIVE:
                _complete(call, outer)
        elif layer is record.layer is Layer.NATIVE and _implements_barrier(earlier, call):
            continue
        events[index] = call
    return list(events.values())


def _implements_barrier(earlier: TracedCall, call: TracedCall) -> bool:
    """NCCL's barrier is an all_reduce of one element, which older releases record as well."""
    same_number = (earlier.group, earlier.sequence) == (call.group, call.sequence)
    return earlier.op == "barrier" and call.op == "all_reduce" and call.sizes == (1,) and same_number


def _complete(inner: TracedCall, outer: TracedCall) -> None:
    """Complete the backend's record with what only the dispatcher saw."""
    if outer.sizes and inner.sizes and inner.is_coalesced and len(outer.sizes) > len(inner.sizes):
        # The profiler gives the backend's record only the total, and the dispatcher's no dtype.
        inner.sizes = outer.sizes
        inner.dtypes = inner.dtypes and inner.dtypes[:1] * len(outer.sizes)
    if inner.sizes is None:
        inner.sizes, inner.received, inner.dtypes = outer.sizes, outer.received, outer.dtypes
        inner.totals_only = outer.totals_only
    if inner.group == TracedGroup():
        inner.group = outer.group
    for name in ("reduce_op", "peer", "tag"):
        if getattr(inner, name) is None:
            setattr(inner, name, getattr(outer, name))
    if outer.blocking is not None:
        inner.blocking = outer.blocking
    if inner.sequence is None:
        inner.result = outer.result
