"""Reads the events of a trace that ``torch.profiler`` exported."""

from __future__ import annotations

import json
import math
from typing import Any

from accel_plugins.replay.calls import MAX_RANKS, RankTrace, TracedCall, Wait
from accel_plugins.replay.reading import fields, nccl_annotations, records
from accel_plugins.replay.reading.fields import Tensor
from accel_plugins.replay.reading.layers import Layer, TraceRecord
from accel_plugins.replay.reading.records import DISPATCHER_PREFIX, PARAM_COMMS, SDK_PREFIX

NAMES_OF_INTEREST = (PARAM_COMMS, SDK_PREFIX, DISPATCHER_PREFIX, nccl_annotations.PREFIX)


def note_settings(event: dict[str, Any], trace: RankTrace) -> None:
    """Learn from any event how the profiler was set up. Older traces don't say so themselves."""
    if event.get("cat") == "cpu_op":
        trace.has_cpu_operators = True
    if isinstance(args := event.get("args"), dict) and "Input Dims" in args:
        trace.has_shapes = True


def read_distributed_info(info: dict[str, Any], trace: RankTrace) -> None:
    fields.read_group_table(info.get("pg_config", []), trace)
    if "rank" in info:
        trace.rank = fields.whole(info["rank"], MAX_RANKS)
    if "world_size" in info:
        trace.world_size = fields.group_size(info["world_size"])


def read_event(event: dict[str, Any], trace: RankTrace) -> TraceRecord | None:
    name, args = event["name"], event.get("args", {})
    is_annotation = name.startswith(nccl_annotations.PREFIX)
    # The device's kernels and annotations repeat the names and the metadata of the host's.
    if event.get("cat") not in (("cpu_op", "user_annotation") if is_annotation else ("cpu_op",)):
        return None
    found: TracedCall | Wait | None = None
    layer = Layer.NATIVE
    if is_annotation:
        layer = Layer.ANNOTATION
        found = _read_annotation(name, args)
    elif name == PARAM_COMMS and args.keys() & {"Collective name", "In msg nelems"}:
        found = _read_param_comms(args)
    elif name == PARAM_COMMS:
        trace.has_bare_records = True
    elif name.startswith(SDK_PREFIX) and "call" in args:
        layer = Layer.SDK
        found = records.sdk_event(args["call"].replace("'", '"'), trace)
    elif name.startswith(DISPATCHER_PREFIX):
        layer = Layer.DISPATCHER
        found = _read_dispatcher(name, args)
    if found is None:
        return None
    if not math.isfinite(started := float(event["ts"])):
        raise ValueError(f"its time is {started}")
    return TraceRecord(started, str(event.get("tid")), layer, found, end=started + float(event.get("dur", 0)))


def _read_annotation(name: str, args: dict[str, Any]) -> TracedCall | None:
    arguments = zip(args.get("Input type", []), args.get("Input Dims", []), strict=True)
    return nccl_annotations.read(
        name, [tensor for kind, shape in arguments for tensor in _tensors(kind, shape)]
    )


def _read_param_comms(args: dict[str, Any]) -> TracedCall | Wait | None:
    name, size = args["Collective name"], args.get("Group size")
    ranks: Any = _list(args.get("Process Group Ranks", []))
    if not ranks or "..." in ranks:
        ranks = fields.spaced_ranks(args.get("Global rank start"), args.get("Global rank stride"), size)
    if name == "wait":  # Its size and ranks are placeholders.
        size = ranks = None
    rank = fields.optional_whole(args.get("Rank"))
    global_peer = args.get("Dst Rank", args.get("Src Rank"))
    if rank is None and global_peer is not None and ranks:
        rank = ranks.index(global_peer)
    dtype = fields.dtype(args["dtype"]) if "dtype" in args else None
    inputs, outputs = (
        [Tensor(fields.whole(args[key]), dtype)] if key in args else []
        for key in ("In msg nelems", "Out msg nelems")
    )
    asynchronous = args.get("Is asynchronized op")
    return records.ParamComms(
        name=name,
        group=fields.group(str(args.get("Process Group Name", "")) or None, size, ranks),
        inputs=inputs,
        outputs=outputs,
        input_splits=fields.splits(_list(args.get("In split size", []))),
        output_splits=fields.splits(_list(args.get("Out split size", []))),
        rank=rank,
        sequence=fields.optional_whole(args.get("Seq")),
        asynchronous=None if asynchronous is None else str(asynchronous).lower() in ("1", "true"),
    ).event()


def _read_dispatcher(name: str, args: dict[str, Any]) -> TracedCall | None:
    types, dims = args.get("Input type", []), args.get("Input Dims", [])
    values = [_concrete(text) for text in args.get("Concrete Inputs", [""] * len(types))]
    tensors = [_tensors(kind, shape) for kind, shape in zip(types[:2], dims[:2], strict=True)]
    return records.dispatcher_call(name, tensors, values)


def _tensors(kind: str, shape: list[Any]) -> list[Tensor]:
    """Return the tensors in one argument.

    The profiler keeps no dtype for a list of tensors, and nothing of a list of lists. It gives an empty list
    the type ``ScalarList``.
    """
    if kind == "TensorList":
        return [Tensor(_numel(each)) for each in shape]
    return [Tensor(_numel(shape), fields.dtype(kind))] if kind not in ("", "ScalarList") else []


def _numel(shape: list[Any]) -> int:
    return fields.whole(math.prod(fields.whole(length) for length in shape[:64]))


def _concrete(text: str) -> Any:
    if text.startswith("["):
        return _list(text)
    if text.removeprefix("-").isdecimal():
        return int(text)
    return {"True": True, "False": False}.get(text)


def _list(value: str | list[Any]) -> list[Any]:
    """Read a list that was saved as text, where ``...`` may stand for most of it."""
    return list(json.loads(value.replace("...", '"..."')) if isinstance(value, str) else value)
