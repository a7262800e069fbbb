"""The dimensions by which a call is described. It loads no torch."""

from __future__ import annotations

from collections.abc import Sequence

from accel_plugins.conformance.calls import ROOTED, CallSpec
from accel_plugins.conformance.covering import Row

#: The least bytes of one rank's part in each class of size.
SIZES = {"empty": 0, "small": 1, "medium": 2**10, "large": 2**17}


def describe(call: CallSpec, ranks: Sequence[int] | None, world_size: int) -> Row:
    """Return the call's value in each dimension that its operation has."""
    size = len(ranks) if ranks else world_size
    row = {
        "form": call.form or "plain",
        "dtype": call.dtype,
        "reduce_op": call.reduction,
        "size": size_class(call.nbytes),
        "layout": call.layout,
        "overlap": "in_place" if call.in_place else "apart",
        "root": root_place(call.root, size) if call.op in ROOTED else None,
        "group": group_kind(ranks, world_size),
        "group_size": str(size),
        "mode": "async" if call.asynchronous else "blocking",
    }
    return {name: value for name, value in row.items() if value is not None}


def size_class(nbytes: int) -> str:
    return [name for name, least in SIZES.items() if nbytes >= least][-1]


def root_place(root: int, group_size: int) -> str:
    return "first" if root == 0 else "last" if root == group_size - 1 else "middle"


def group_kind(ranks: Sequence[int] | None, world_size: int) -> str:
    if ranks is None or list(ranks) == list(range(world_size)):
        return "world"
    if list(ranks) != sorted(ranks):
        return "reordered"
    return "with_rank0" if 0 in ranks else "without_rank0"
