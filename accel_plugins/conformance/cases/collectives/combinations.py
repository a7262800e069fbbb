"""For each operation, every valid pair of values of its dimensions. Real faults often need two at once."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from accel_plugins.api.capabilities import DTYPES, REDUCE_OPS
from accel_plugins.conformance.calls import OPS, POINT_TO_POINT, REDUCING, ROOTED, UNEVEN, CallSpec, item_size
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.cases.collectives.forms import FORMS, obstacle
from accel_plugins.conformance.cases.collectives.groups import subgroups
from accel_plugins.conformance.covering import Row, Space, covering_rows
from accel_plugins.conformance.dimensions import SIZES
from accel_plugins.conformance.operations import case_for
from accel_plugins.conformance.setting import Setting
from accel_plugins.support.exact_data import reduce_ops_for

_LAYOUTS = ("dense", "offset", "strided", "transposed", "channels_last", "mixed")
#: The forms of each operation in which the input and the output may overlap.
_IN_PLACE = {
    "all_gather": ("plain", "uneven"),
    "all_gather_into_tensor": ("plain", "stacked", "single", "manager", "manager_on_device"),
    "gather": ("plain",),
    "scatter": ("plain",),
    "reduce_scatter_tensor": ("plain", "stacked", "single", "manager", "manager_on_device"),
    "all_to_all_single": ("plain", "equal_splits"),
}
_LEAST_RANKS_FOR_ROOT = {"first": 1, "last": 2, "middle": 3}
_reduce_ops_for = functools.cache(reduce_ops_for)


def cases(setting: Setting) -> Iterator[Case]:
    return covering_cases(setting, strength=2)


def covering_cases(setting: Setting, strength: int) -> Iterator[Case]:
    groups = groups_of(setting.world_size)
    for op in OPS:
        for row in covering_rows(space_of(op, setting.world_size), strength):
            ranks = groups[row["group"]]
            call = _call(op, row, len(ranks) if ranks else setting.world_size)
            yield case_for(call, ranks, skip=obstacle(call, setting, ranks))


def space_of(op: str, world_size: int) -> Space:
    sizes = {name: len(ranks) if ranks else world_size for name, ranks in groups_of(world_size).items()}
    dimensions = {
        "form": ("plain", *(form for form in FORMS.get(op, ()) if form != "in_place")),
        "dtype": DTYPES,
        "reduce_op": REDUCE_OPS if op in REDUCING else (),
        "group": tuple(sizes),
        "root": tuple(_LEAST_RANKS_FOR_ROOT) if op in ROOTED else (),
        "size": tuple(SIZES),
        "layout": _LAYOUTS,
        "overlap": ("apart", "in_place") if op in _IN_PLACE else (),
        "mode": ("blocking", "async"),
    }

    def allows(row: Row) -> bool:
        form, dtype, reduce_op = row.get("form"), row.get("dtype"), row.get("reduce_op")
        size = sizes[row.get("group", "world")]
        if dtype and reduce_op:
            call = CallSpec(op, dtype, reduce_op=reduce_op)
            if reduce_op not in _reduce_ops_for(dtype) or not call.possible(world_size):
                return False
        if size < _LEAST_RANKS_FOR_ROOT[row.get("root", "first")]:
            return False
        if size == 1 and op in POINT_TO_POINT and (op == "send" or form not in (None, "self_send")):
            return False
        if row.get("size") == "empty" and (row.get("layout", "dense") != "dense" or form in UNEVEN):
            return False
        return not (form and row.get("overlap") == "in_place" and form not in _IN_PLACE[op])

    hiding = [("size", "empty"), *(("group", name) for name, size in sizes.items() if size == 1 < world_size)]
    if op == "all_to_all_single":  # only a backend built with the SDK is asked for this
        hiding.append(("overlap", "in_place"))
    present = {name: values for name, values in dimensions.items() if values}
    return Space(present, allows, hiding, costly=[("size", "large")])


def groups_of(world_size: int) -> dict[str, tuple[int, ...] | None]:
    """Return the ranks of groups of each kind and size, by name."""
    return {"world": None, **{".".join(map(str, ranks)): ranks for ranks in subgroups(world_size)}}


def _call(op: str, row: Row, size: int) -> CallSpec:
    # Four dimensions, for channels_last. Only the medium size is round, as some libraries demand.
    rows_for_large = (SIZES["large"] // (5 * 7 * 11 * item_size(row["dtype"])) + 1) | 1
    shapes = {
        "empty": (0,),
        "small": (3, 3, 1, 3),
        "medium": (4, 4, 8, 8),
        "large": (rows_for_large, 5, 7, 11),
    }
    return CallSpec(
        op,
        row["dtype"],
        shapes[row["size"]],
        row.get("reduce_op", "sum"),
        root={"first": 0, "middle": size // 2, "last": size - 1}[row.get("root", "first")],
        layout=row["layout"],
        form="" if row["form"] == "plain" else row["form"],
        asynchronous=row["mode"] == "async",
        in_place=row.get("overlap") == "in_place",
    )
