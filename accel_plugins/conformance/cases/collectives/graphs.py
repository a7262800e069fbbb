"""Calls that are captured into a device's graph, and replayed with new data."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from accel_plugins.conformance.calls import OPS, CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.operands import Operands
from accel_plugins.conformance.operations import perform, prepare, special_case, wait_for
from accel_plugins.conformance.setting import Setting

_REPLAYS = 3


def cases(setting: Setting) -> Iterator[Case]:
    if not (setting.has_streams and setting.has("stream_ordered")):
        return
    skip = (
        "" if hasattr(torch.get_device_module(setting.device_type), "graph") else "the device has no graphs"
    )
    for op in OPS:
        for call in (CallSpec(op, shape=(128,)), CallSpec(op, shape=(1 << 16,), asynchronous=True)):
            if call.possible(setting.world_size):
                needs = replace(call.needs, forms=(*call.needs.forms, "captured"))
                yield special_case("graph_replay", _replay, call, needs=needs, skip=skip)


def _replay(context: Context, call: CallSpec) -> None:
    perform(context, call)  # a library connects at its first call, which no graph can hold
    operands = Operands(context, call, step=1)
    make_call = prepare(operands)
    context.synchronize()
    try:
        with _capture(context.device) as graph:
            wait_for(make_call())
    except RuntimeError as error:
        if not (context.setting.strict and "can't be captured" in str(error)):
            raise
        context.skip("the host takes part in it, so it can't be captured")
    for replay in range(_REPLAYS):
        prepare(source := Operands(context, call, step=2 + replay))
        operands.refill(source)
        graph.replay()
        context.synchronize()
        operands.check(where=f"replay {replay + 1}: ")
        if replay:  # an ordinary call in between may change what the graph relies on
            perform(context, call, step=9)


@contextlib.contextmanager
def _capture(device: torch.device) -> Iterator[Any]:
    module = torch.get_device_module(device)
    made = [kind() for kind in [getattr(module, f"{device.type.upper()}Graph", None)] if kind]
    with module.graph(*made) as given:
        yield made[0] if made else given
