"""NCCL's ``nccl:`` annotations, the only place where older profiler traces keep most sizes and dtypes."""

from __future__ import annotations

import re
from collections.abc import Sequence

from accel_plugins.replay.calls import EXCHANGES, P2P, REDUCE_SCATTERS, TracedCall
from accel_plugins.replay.reading import fields
from accel_plugins.replay.reading.fields import Tensor
from accel_plugins.replay.reading.layers import Layer, TraceRecord

PREFIX = "nccl:"
#: As in ``nccl:all_reduce``, ``nccl:_broadcast_oop``, ``nccl:send 0->1`` and ``nccl:recv 1<-0``.
_NAME = re.compile(r"nccl:(?P<op>\w+?)(?:_oop)?(?: \d+(?:->|<-)(?P<peer>\d{1,9}))?")
_OTHER_NAMES = {"all_to_all": "all_to_all_single", "all_reduce_barrier": "barrier"}


def read(name: str, inputs: Sequence[Tensor]) -> TracedCall | None:
    """Describe a call by its input tensors, which are all that an annotation has."""
    found = _NAME.fullmatch(name)
    if not found or not (op := fields.operation(_OTHER_NAMES.get(found["op"], found["op"]))):
        return None
    call = fields.sized_call(op, inputs, inputs)
    call.group = fields.group(None, None, None)  # inputs alone don't imply its size
    call.totals_only = op in (*EXCHANGES, *REDUCE_SCATTERS)
    if op in P2P and found["peer"]:
        call.peer = int(found["peer"])
    return call


def absorb(records: list[TraceRecord]) -> list[TraceRecord]:
    """Merge each annotation into the ``c10d::`` operator around it. One that has none is a call itself."""
    if any(
        each.layer in (Layer.NATIVE, Layer.SDK) and isinstance(each.event, TracedCall) for each in records
    ):
        # The backend's own records say all that its annotations do.
        return [record for record in records if record.layer is not Layer.ANNOTATION]
    kept = []
    latest: dict[str, TraceRecord] = {}
    for record in sorted(records, key=TraceRecord.position):
        outer = latest.get(record.thread)
        if record.layer is Layer.ANNOTATION and outer and record.order < outer.end:
            assert isinstance(outer.event, TracedCall) and isinstance(record.event, TracedCall)
            _fill_in(outer.event, record.event)
            continue
        if record.layer is Layer.DISPATCHER:
            latest[record.thread] = record
        kept.append(record)
    return kept


def _fill_in(call: TracedCall, annotated: TracedCall) -> None:
    # Another operation inside the call, such as a barrier's all_reduce, doesn't have the call's sizes.
    if call.sizes is None and call.op == annotated.op:
        call.sizes, call.received, call.dtypes = annotated.sizes, annotated.received, annotated.dtypes
        call.totals_only = annotated.totals_only
    if call.sizes and call.dtypes is None and annotated.dtypes:
        call.dtypes = annotated.dtypes[:1] * (len(call.sizes) if call.is_coalesced else 1)
    if call.peer is None and call.op == annotated.op:
        call.peer = annotated.peer
