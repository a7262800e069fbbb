"""Layouts, and the other ways to call an operation: in place, uneven, stacked, coalesced."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.distributed as dist

from accel_plugins.conformance.calls import OPS, REDUCING, CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.operations import case_for
from accel_plugins.conformance.setting import Setting

_MANAGER = ("manager", "manager_on_device")
FORMS = {
    "all_reduce": ("coalesced", *_MANAGER),
    "all_gather": ("in_place", "uneven", "coalesced"),
    "all_gather_into_tensor": ("in_place", "stacked", "single", *_MANAGER),
    "gather": ("in_place", "single"),
    "scatter": ("in_place",),
    "reduce_scatter": ("uneven",),
    "reduce_scatter_tensor": ("in_place", "stacked", "single", *_MANAGER),
    "all_to_all": ("uneven", "zero_splits", "silent_rank"),
    "all_to_all_single": ("equal_splits", "uneven", "zero_splits", "silent_rank"),
    "send": ("ring",),
    "batch_isend_irecv": (
        "receives_first",
        "alternating",
        "halo",
        "all_pairs",
        "many_messages",
        "self_send",
        "self_and_others",
    ),
}
_NEWER_NAMES = {
    "all_gather_into_tensor": "all_gather_single",
    "reduce_scatter_tensor": "reduce_scatter_single",
    "gather": "gather_single",
}
_NO_CLEAN_REFUSAL = ("silent_rank", "self_and_others", "random_splits")
_TOO_BIG_TO_BUFFER = (2**21 + 3,)


def cases(setting: Setting) -> Iterator[Case]:
    for op in OPS:
        for call in (*_layouts(op), *_forms(op, setting), *_long(op)):
            if call.possible(setting.world_size):
                yield case_for(call, skip=obstacle(call, setting))


def _layouts(op: str) -> Iterator[CallSpec]:
    for layout in ("offset", "strided", "transposed", "channels_last", "mixed"):
        yield CallSpec(op, shape=(2, 3, 4, 5), layout=layout)
        yield CallSpec(op, "int8", (3, 5, 7, 11), layout=layout, asynchronous=True)
    yield CallSpec(op, shape=(40009,), layout="half_strided")
    yield CallSpec(op, "float64", (33,), layout="strided")
    yield CallSpec(op, "float16", (40009,), layout="offset")


def _forms(op: str, setting: Setting) -> Iterator[CallSpec]:
    for form in FORMS.get(op, ()):
        call = CallSpec(op, shape=(5, 3), form=form)
        yield call
        yield replace(call, dtype="int64", shape=(1,), asynchronous=True)
        yield replace(call, dtype="bfloat16", shape=(40009,), asynchronous=True)
        yield replace(call, dtype="uint8", shape=(7,))
        if op in REDUCING:
            yield from (replace(call, reduce_op=reduce_op) for reduce_op in ("max", "avg"))
    if op == "batch_isend_irecv":
        yield from (CallSpec(op, shape=_TOO_BIG_TO_BUFFER, form=form) for form in ("receives_first", "halo"))
    if op == "all_to_all_single" and setting.strict:
        yield from (CallSpec(op, shape=(length,), form="in_place") for length in (37, 40009))


def _long(op: str) -> Iterator[CallSpec]:
    """Libraries cut a long list into several launches, and some pack it into one buffer of one dtype."""
    for form in FORMS.get(op, ()):
        if form in ("coalesced", "many_messages", *_MANAGER) and op != "all_gather":
            yield CallSpec(op, shape=(5,), form=form, entries=300, asynchronous=form != "manager")
            yield CallSpec(op, shape=(20011,), form=form, entries=8)
            yield CallSpec(op, shape=(64,), form=form, entries=5, mixes_dtypes=True)
    if op in ("all_to_all", "all_to_all_single", "all_gather", "reduce_scatter"):
        yield from (
            CallSpec(op, shape=(length,), form="random_splits") for length in (2, 7, 300, 9001, 70001)
        )


def obstacle(call: CallSpec, setting: Setting, ranks: tuple[int, ...] | None = None) -> str:
    """Say why the call can't be tried here, if it can't."""
    if call.op == "all_to_all_single" and call.in_place and not setting.strict:
        return "torch doesn't promise that all_to_all_single works in place"
    if call.form == "single" and not hasattr(dist, _NEWER_NAMES[call.op]):
        return f"torch {torch.__version__} has no {_NEWER_NAMES[call.op]}"
    # In these the ranks' calls differ in what a backend may refuse. A silent rank's tensors are contiguous.
    lopsided = (call.form in _NO_CLEAN_REFUSAL and call.needs.forms) or call.layout == "half_strided"
    if lopsided and not setting.declares(call.needs, ranks):
        return "it is not declared, and part of it would be under way before a backend could refuse"
    if call.form == "manager_on_device" and not setting.has("supports_coalescing"):
        return "supports_coalescing is not declared"
    return ""
