"""The three kinds of record that describe a call, once each format's wrapping has been taken off."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from accel_plugins.replay.calls import (
    EXCHANGES,
    IN_PLACE,
    P2P,
    ROOTED,
    RankTrace,
    TracedCall,
    TracedGroup,
    TraceError,
    Wait,
    require_one_each,
)
from accel_plugins.replay.reading import fields
from accel_plugins.replay.reading.fields import Tensor

DISPATCHER_PREFIX = "c10d::"
FUNCTIONAL_PREFIX = "_c10d_functional::"
SDK_PREFIX = "accel_plugins::"
PARAM_COMMS = "record_param_comms"


def dispatcher_call(
    name: str, tensors: Sequence[Sequence[Tensor]], values: Sequence[Any]
) -> TracedCall | None:
    """Read a ``c10d::`` operator from the tensors in its first two arguments, and from all their values.

    Releases add arguments, so the others are told apart by type and order, never by position.
    """
    op = fields.operation(name.removeprefix(DISPATCHER_PREFIX))
    if op is None:
        return None
    if not values:
        return fields.sized_call(op, (), ())
    outputs, inputs = (tensors[0], tensors[0]) if op in IN_PLACE else tensors[:2]
    others = values[1 if op in IN_PLACE else 2 :]
    numbers = [value for value in others if type(value) is int]
    flags = [value for value in others if type(value) is bool]
    if op == "all_to_all_single":
        lists = [fields.splits(value) for value in others if isinstance(value, list)]
        # Older profilers keep no lists, and newer ones no long ones.
        output_splits, input_splits = lists if len(lists) == 2 else ((), ())
        call = fields.sized_call(op, inputs, outputs, input_splits, output_splits)
        call.totals_only = len(lists) != 2
    else:
        call = fields.sized_call(op, inputs, outputs)
    if op in P2P and not numbers:
        return TracedCall(op=op)
    if op in P2P:
        call.peer = None if "any_source" in name else fields.whole(numbers[0])
        call.tag = fields.whole(numbers[0 if "any_source" in name else 1], 1 << 31)
    elif op in ROOTED and numbers:
        call.peer = fields.whole(numbers[0])
    if "monitored" in name:
        call.blocking = True
    elif flags:
        call.blocking = not flags[0]
    call.result = outputs[0].storage if outputs else None
    return call


@dataclass(kw_only=True)
class ParamComms:
    """A ``record_param_comms`` record, as NCCL, XCCL and their like write it.

    :param rank: The root or the peer, or else the caller, as a group rank.
    """

    name: str
    group: TracedGroup
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    input_splits: Sequence[int]
    output_splits: Sequence[int]
    rank: int | None
    sequence: int | None
    p2p: bool | None = None
    asynchronous: bool | None = None

    def event(self) -> TracedCall | Wait | None:
        if self.name == "wait":
            name = self.group.name if isinstance(self.group.name, str) else None
            return Wait(group_name=name, sequence=self.sequence, p2p=self.p2p)
        op = fields.operation(self.name)
        if op is None and any(tensor.numel for tensor in (*self.inputs, *self.outputs)):
            raise TraceError(f"the operation {self.name[:60]!r} can't be replayed.")
        if op is None:  # Such as "init", which moves nothing.
            return None
        if op == "all_to_all" and not self.input_splits and len(self.inputs) <= 1:
            op = "all_to_all_single"
        if op in EXCHANGES:
            for splits in filter(None, (self.input_splits, self.output_splits)):
                require_one_each(splits, self.group.size or len(splits))
            call = fields.sized_call(op, self.inputs, self.outputs, self.input_splits, self.output_splits)
        else:
            call = fields.sized_call(op, self.inputs, self.outputs)
        call.group = self.group if self.group.size else fields.group(self.group.name, call.group.size, None)
        call.sequence = self.sequence
        # torch records the same flag for every barrier, so it says nothing.
        if self.asynchronous is not None and op != "barrier":
            call.blocking = not self.asynchronous
        if op in ROOTED or op in P2P:
            call.peer = self.rank
        else:
            call.group_rank = self.rank
        return call


def sdk_event(text: str, trace: RankTrace) -> TracedCall | Wait:
    """Read a record that an SDK backend wrote."""
    record = json.loads(text)
    if record["format"] != 1:
        raise TraceError(f"its format is {record['format']!r}, not 1. Upgrade accel-plugins to read it.")
    sequence = fields.whole(record["sequence"])
    if record["op"] == "wait":
        return Wait(group_name=str(record["group"]), sequence=sequence, p2p=bool(record["p2p"]))
    if (op := fields.operation(record["op"])) is None:
        raise TraceError(f"the operation {record['op'][:60]!r} can't be replayed.")
    ranks = record["ranks"]
    if isinstance(ranks, dict):
        ranks = fields.spaced_ranks(ranks["start"], ranks["stride"], ranks["size"])
    if "world_size" in record:
        trace.world_size = fields.group_size(record["world_size"])
    inputs, outputs = (
        [
            Tensor(fields.whole(numel), fields.dtype(dtype))
            for dtype, counts in record[side]
            for numel in counts
        ]
        for side in ("inputs", "outputs")
    )
    output_splits, input_splits = map(fields.splits, record.get("splits", ((), ())))
    if op in IN_PLACE:
        inputs = outputs = inputs or outputs
    call = fields.sized_call(op, inputs, outputs, input_splits, output_splits)
    call.group = fields.group(str(record["group"]), None, ranks)
    call.group_rank = fields.whole(record["group_rank"])
    call.sequence, call.blocking = sequence, not record["async"]
    call.reduce_op = fields.reduce_op(record["reduce_op"]) if "reduce_op" in record else None
    call.peer = fields.optional_whole(record.get("peer" if op in P2P else "root"))
    call.tag = fields.whole(record["tag"], 1 << 31) if op in P2P else None
    call.batch = fields.optional_whole(record.get("batch"))
    return call
