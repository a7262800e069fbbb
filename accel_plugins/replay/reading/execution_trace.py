"""Reads the nodes of a PyTorch Execution Trace."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from accel_plugins.replay.calls import REDUCTIONS, RankTrace, TracedCall, TracedGroup, TraceError, Wait
from accel_plugins.replay.reading import fields, records
from accel_plugins.replay.reading.fields import Tensor
from accel_plugins.replay.reading.layers import Layer, TraceRecord
from accel_plugins.replay.reading.records import DISPATCHER_PREFIX, FUNCTIONAL_PREFIX, PARAM_COMMS, SDK_PREFIX

_GROUP_TABLE = "## process_group:init ##"
NAMES_OF_INTEREST = (PARAM_COMMS, SDK_PREFIX, DISPATCHER_PREFIX, FUNCTIONAL_PREFIX, _GROUP_TABLE)

_KNOWN_SCHEMAS = ("1.0.1", "1.0.2", "1.0.3", "1.0.4", "1.1.0", "1.1.1")
_TENSOR_TYPE = re.compile(r"Tensor\(([^)]*)\)")


def check_schema(schema: Any, trace: RankTrace) -> None:
    version = str(schema).partition("-")[0][:20]
    known = f"{_KNOWN_SCHEMAS[0]} to {_KNOWN_SCHEMAS[-1]}"
    if not version.startswith("1."):
        raise TraceError(f"{trace.file} has the schema {version}. Execution Traces {known} can be read.")
    if version not in _KNOWN_SCHEMAS:
        trace.notes.add(f"Schema {version} is not one of {known}; it was read as if it were.")


def read_node(node: dict[str, Any], trace: RankTrace) -> TraceRecord | None:
    name = node["name"]
    inputs = _Arguments(node, "input")
    event: TracedCall | Wait | None = None
    layer = Layer.NATIVE
    if name == _GROUP_TABLE:
        _read_group_table(inputs.values[0], trace)
    elif name == PARAM_COMMS:
        event = _read_param_comms(inputs, _Arguments(node, "output"), trace)
    elif name.startswith(SDK_PREFIX) and inputs.values:
        layer = Layer.SDK
        event = records.sdk_event(inputs.values[0], trace)
    elif name.startswith(DISPATCHER_PREFIX):
        layer = Layer.DISPATCHER
        event = records.dispatcher_call(name, [inputs.tensors(0), inputs.tensors(1)], inputs.values)
    elif name.startswith(FUNCTIONAL_PREFIX):
        layer = Layer.FUNCTIONAL
        event = _read_functional(name.removeprefix(FUNCTIONAL_PREFIX), inputs)
    if event is None:
        return None
    attributes = {attribute["name"]: attribute["value"] for attribute in node.get("attrs", ())}
    thread = str(node.get("tid", attributes.get("tid")))
    parent = node.get("ctrl_deps", node.get("parent"))
    return TraceRecord(
        fields.whole(node["id"]), thread, layer, event, parent if type(parent) is int else None
    )


class _Arguments:
    """A node's inputs or outputs. Schema 1.0.1 has them flat in the node, and later ones in an object."""

    def __init__(self, node: dict[str, Any], side: str) -> None:
        entry = node[f"{side}s"]
        flat = isinstance(entry, list)
        self.values: list[Any] = entry if flat else entry["values"]
        self.types: list[str] = node[f"{side}_types"] if flat else entry["types"]

    def tensors(self, index: int) -> list[Tensor]:
        """Return the tensors in one argument, however they are nested in lists."""
        if index >= len(self.values) or not (dtypes := _TENSOR_TYPE.findall(self.types[index])):
            return []
        return [
            Tensor(fields.whole(numel), fields.dtype(dtype), fields.whole(storage, 1 << 64))
            for (_, storage, _, numel, *_), dtype in zip(_flatten(self.values[index]), dtypes, strict=True)
        ]


def _flatten(value: list[Any]) -> Iterator[list[Any]]:
    if value and not isinstance(value[0], list):
        yield value
    else:
        for item in value:
            yield from _flatten(item)


def _read_group_table(text: str, trace: RankTrace) -> None:
    try:
        entries = json.loads(text)
    except json.JSONDecodeError:
        trace.notes.add("The table of groups was cut short when it was recorded, and was not used.")
    else:
        fields.read_group_table(entries, trace)


def _read_param_comms(inputs: _Arguments, outputs: _Arguments, trace: RankTrace) -> TracedCall | Wait | None:
    # The arguments vary even within one schema, so they are counted from the first string, which is the name.
    at = inputs.types.index("String")
    sequence, group_id, rank, name, input_splits, output_splits, *rest = inputs.values[at - 3 :]
    sequence, p2p = sequence if isinstance(sequence, list) else (sequence, None)
    group_name, description = group_id if isinstance(group_id, list) else (group_id, "")
    start, stride, size = rest[:3] if len(rest) >= 3 else (None, None, rest[0] if rest else None)
    if name == "wait":  # Its size and ranks are placeholders.
        group = fields.group(group_name or None, None, None)
    else:
        group = fields.group(group_name or None, size, fields.spaced_ranks(start, stride, size))
        if description == "default_pg":
            trace.world_size = group.size
    return records.ParamComms(
        name=name,
        group=group,
        inputs=inputs.tensors(0) if at > 3 else (),
        outputs=outputs.tensors(0),
        input_splits=fields.splits(input_splits),
        output_splits=fields.splits(output_splits),
        rank=fields.optional_whole(rank),
        sequence=fields.optional_whole(sequence),
        p2p=None if p2p is None else bool(p2p),
        asynchronous=rest[3] if len(rest) > 3 and isinstance(rest[3], bool) else None,
    ).event()


def _read_functional(name: str, inputs: _Arguments) -> TracedCall | Wait | None:
    if name == "wait_tensor":
        return Wait(result=inputs.tensors(0)[0].storage)
    op = fields.operation(name.removesuffix("_out"))
    strings = [value for value, kind in zip(inputs.values, inputs.types, strict=True) if kind == "String"]
    if op is None or not strings:
        return None
    reduce_op = fields.reduce_op(strings.pop(0)) if op in REDUCTIONS else None
    # A compiled graph may pass the group as an object instead of by name.
    return TracedCall(op=op, group=TracedGroup(str(strings[-1]) if strings else None), reduce_op=reduce_op)
