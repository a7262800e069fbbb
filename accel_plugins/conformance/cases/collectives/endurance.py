"""What shows only after many groups, or many calls."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist

from accel_plugins.conformance.calls import CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.operations import perform, special_case
from accel_plugins.conformance.setting import Setting

_GROUPS, _RELEASE_POLLS = 8, 40
#: More than a counter of 16 bits holds.
_CALLS = 70_000


def cases(setting: Setting) -> Iterator[Case]:
    call = CallSpec("all_reduce", shape=(128,))
    yield Case(
        op="new_group", variant="leaves_nothing_open", run=_leaves_nothing_open, needs=call.needs, patience=4
    )
    if setting.huge:
        yield special_case("counter_wraps", _many_calls, CallSpec("broadcast", "int32", (1,)), patience=20)


def _leaves_nothing_open(context: Context) -> None:
    def use_a_group(step: int) -> None:
        member = context.within(context.ranks, group := dist.new_group(list(context.ranks)))
        assert member is not None
        perform(member, CallSpec("all_reduce", shape=(128,)), step)
        context.exchange()
        dist.destroy_process_group(group)

    use_a_group(0)
    before = len(os.listdir("/proc/self/fd"))
    for step in range(_GROUPS):
        use_a_group(step)
    for poll in range(_RELEASE_POLLS):
        if (grown := len(os.listdir("/proc/self/fd")) - before) < _GROUPS:
            return
        gc.collect() if poll == 0 else time.sleep(0.025)
    context.advise(
        "destroyed groups keep descriptors open", f"{_GROUPS} destroyed groups left {grown} descriptors open"
    )


def _many_calls(context: Context, call: CallSpec) -> None:
    """The root never waits for an answer, and so may run far ahead."""
    expected = torch.arange(_CALLS, dtype=torch.int32)
    values = (expected if context.rank == 0 else -expected - 1).to(context.device, copy=True)
    context.make_late(context.size - 1)
    for each in values.split(1):
        dist.broadcast(each, 0)
    context.expect_equal("the values", values, expected)
