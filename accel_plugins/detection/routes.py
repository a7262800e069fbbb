"""Which way an SDK backend's calls go, found without any rank."""

from __future__ import annotations

import functools
from typing import Literal, NamedTuple

import torch

from accel_plugins.api.plugin import Plugin
from accel_plugins.engine.call import Call, Reduction, Spec
from accel_plugins.engine.planning import forms
from accel_plugins.engine.planning.layout import Layout
from accel_plugins.engine.transport.declaration import Declaration

_REDUCING = ("all_reduce", "reduce", "reduce_scatter")
_ROOTED = ("broadcast", "reduce", "gather", "scatter")


class Way(NamedTuple):
    """Who moves a call's data, and why that is not the vendor's own collective."""

    kind: Literal["native", "derived", "host"]
    reason: str = ""


@functools.cache
def way_of(
    plugin: Plugin, device_type: str, size: int, op: str, dtype: str, reduce_op: str, nbytes: int
) -> Way:
    """``op`` is a name from ``OPERATIONS``, and ``nbytes`` the size of one rank's part."""
    own = Declaration(plugin, 0, tuple(range(size)), size, torch.device(plugin.device_type))
    if device_type != plugin.device_type:
        return Way("host", "The backend takes only CPU tensors.")
    away = "derived" if device_type == "cpu" else "host"
    if op == "transfer":
        return Way("native") if own.supports(op) else Way(away, "The plugin has no `transfer`.")  # type: ignore[arg-type]
    element = getattr(torch, dtype)
    part = Spec(torch.Size([max(nbytes // element.itemsize, 1)]), element, own.device, torch.strided)
    call = call_for(op, part, size, True, 0, Reduction(reduce_op, 0.5 if reduce_op == "premul_sum" else None))
    layout = Layout(own, [""] * size)
    route = forms.plan(call, layout.own, layout.wire, layout.islands)
    reason = route.passed_over.get("native", "")
    if route.uses_fallback or (route.blocks_host and device_type != "cpu"):
        return Way(away, reason or "The device can't hold or compute the dtype.")  # type: ignore[arg-type]
    return Way("derived", reason) if route.derived else Way("native")


def call_for(operation: str, part: Spec, size: int, is_root: bool, root: int, reduction: Reduction) -> Call:
    whole = part._replace(shape=torch.Size([part.numel * size]))
    name, outputs, inputs = {
        "barrier": (operation, (), ()),
        "all_gather": ("all_gather_into_tensor", (whole,), (part,)),
        "reduce_scatter": ("reduce_scatter_tensor", (part,), (whole,)),
        "gather": (operation, (part,) * size * is_root, (part,)),
        "scatter": (operation, (part,), (part,) * size * is_root),
        "all_to_all": ("all_to_all_single", (whole,), (whole,)),
        "all_to_all_v": ("all_to_all_single", (whole,), (whole,)),
    }.get(operation, (operation, (part,), ()))
    return Call(
        name,
        outputs,
        inputs,
        reduction if operation in _REDUCING else None,
        root if operation in _ROOTED else None,
        ((part.numel,) * size,) * 2 if operation == "all_to_all_v" else None,  # type: ignore[arg-type]
    )
