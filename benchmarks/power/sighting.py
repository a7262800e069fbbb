"""Reads a call's dimensions from its real arguments, so that a fault knows nothing of the test that runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel_plugins.api.capabilities import REDUCE_OPS
from accel_plugins.conformance.calls import REDUCING, ROOTED
from accel_plugins.conformance.covering import Row
from accel_plugins.conformance.dimensions import group_kind, root_place, size_class

#: For each function: its operation, its form, and the positions of its output and its input.
FUNCTIONS = {
    "broadcast": ("broadcast", "plain", 0, None),
    "all_reduce": ("all_reduce", "plain", 0, None),
    "all_reduce_coalesced": ("all_reduce", "coalesced", 0, None),
    "reduce": ("reduce", "plain", 0, None),
    "all_gather": ("all_gather", "plain", 0, 1),
    "all_gather_coalesced": ("all_gather", "coalesced", 0, 1),
    "all_gather_into_tensor": ("all_gather_into_tensor", "plain", 0, 1),
    "all_gather_single": ("all_gather_into_tensor", "single", 0, 1),
    "gather": ("gather", "plain", 1, 0),
    "gather_single": ("gather", "single", 1, 0),
    "scatter": ("scatter", "plain", 0, 1),
    "reduce_scatter": ("reduce_scatter", "plain", 0, 1),
    "reduce_scatter_tensor": ("reduce_scatter_tensor", "plain", 0, 1),
    "reduce_scatter_single": ("reduce_scatter_tensor", "single", 0, 1),
    "all_to_all": ("all_to_all", "plain", 0, 1),
    "all_to_all_single": ("all_to_all_single", "plain", 0, 1),
    "send": ("send", "plain", None, 0),
    "isend": ("send", "plain", None, 0),
    "recv": ("send", "plain", 0, None),
    "irecv": ("send", "plain", 0, None),
    "batch_isend_irecv": ("batch_isend_irecv", "plain", None, None),
}


@dataclass(frozen=True)
class Sighting:
    """One call on one rank."""

    op: str
    row: Row
    outputs: list[Tensor]
    inputs: list[Tensor]


def sight(function: str, arguments: dict[str, Any]) -> Sighting | None:
    """Describe a call, given all its arguments in order. ``None`` on a rank outside the group."""
    op, form, *positions = FUNCTIONS[function]
    values = list(arguments.values())
    outputs, inputs = ([] if position is None else _flat(values[position]) for position in positions)
    group = arguments.get("group")
    if op == "batch_isend_irecv":
        sends = [each.op.__name__ == "isend" for each in values[0]]
        outputs, inputs = (
            [m.tensor for m, s in zip(values[0], sends, strict=True) if s == side] for side in (0, 1)
        )
        group, form = values[0][0].group, _batch_form([each.peer for each in values[0]], sends)
    if group == dist.GroupMember.NON_GROUP_MEMBER or not outputs + inputs:
        return None
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    tensors = outputs + inputs
    largest = max(tensors, key=Tensor.numel)
    part = min(filter(Tensor.numel, tensors), key=Tensor.numel, default=largest)
    storages = [{each.untyped_storage().data_ptr() for each in side} for side in (outputs, inputs)]
    row = {
        "form": _collective_form(op, tensors, values) if form == "plain" else form,
        "dtype": str(largest.dtype).removeprefix("torch."),
        "size": size_class(largest.nbytes // len(ranks) if op == "all_to_all_single" else part.nbytes),
        "layout": _layout(largest),
        "overlap": "in_place" if storages[0] & storages[1] else "apart",
        "group": group_kind(ranks, dist.get_world_size()),
        "group_size": str(len(ranks)),
        "mode": "async" if arguments.get("async_op") or function in ("isend", "irecv") else "blocking",
    }
    if op in REDUCING:
        kind = getattr(arguments["op"], "op", arguments["op"])
        row["reduce_op"] = next(name for name in REDUCE_OPS if kind == getattr(dist.ReduceOp, name.upper()))
    root = dist.get_rank() if "send" in function else arguments.get("src", arguments.get("dst"))
    if op in ROOTED and root in ranks:
        row["root"] = root_place(ranks.index(root), len(ranks))
    if op == "reduce" and root != dist.get_rank():
        outputs = []
    return Sighting(
        op, row, *([each.detach() for each in side if each.numel()] for side in (outputs, inputs))
    )


def _flat(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _flat(each)]
    return [value] if isinstance(value, Tensor) and value.layout == torch.strided else []


def _collective_form(op: str, tensors: list[Tensor], values: list[Any]) -> str:
    if op in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        return "stacked" if tensors[0].dim() != tensors[1].dim() else "plain"
    if op == "all_to_all_single":
        sizes, equal = {*(values[2] or ()), *(values[3] or ())}, "equal_splits" if values[2] else "plain"
    else:
        sizes, equal = {each.numel() for each in tensors}, "plain"
    if len(sizes) < 2 or op in ("send", "batch_isend_irecv"):
        return equal
    return "zero_splits" if 0 in sizes else "uneven"


def _batch_form(peers: list[int], sends: list[bool]) -> str:
    if dist.get_rank() in peers:
        return "self_send" if len(set(peers)) == 1 else "self_and_others"
    if sum(sends) > 2 * len(set(peers)):
        return "many_messages"
    return "plain" if sends[0] else "receives_first"


def _layout(tensor: Tensor) -> str:
    strides = list(tensor.stride())
    if tensor.is_contiguous():
        return "offset" if tensor.storage_offset() * tensor.itemsize % 32 else "dense"
    if 1 not in strides:
        return "strided"
    if strides == sorted(strides):
        return "transposed"
    # Only every other rank of the layout "mixed" has its first dimension innermost.
    return "mixed" if strides[0] == 1 else "channels_last"
