"""When a call is over, its data is there. One rank is always late, so that ending early shows."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from accel_plugins.conformance.calls import OPS, POINT_TO_POINT, CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.operands import Operands
from accel_plugins.conformance.operations import prepare, special_case, start, wait_for
from accel_plugins.conformance.setting import Needs, Setting

#: Polls are a millisecond apart. Counting them, not the time, allows for a machine that stalls.
_POLLS = 600


def cases(setting: Setting) -> Iterator[Case]:
    for op in OPS:
        blocking = CallSpec(op, shape=(128,))
        call = replace(blocking, asynchronous=True)
        if not call.possible(setting.world_size):
            continue
        yield special_case("late", _wait, blocking)
        yield special_case("late", _wait, call)
        yield special_case("late-future", _future, call)
        yield special_case("late-poll", _poll, call)
        yield special_case("many_in_flight", _many_in_flight, call)
        if op not in POINT_TO_POINT:
            yield special_case("wait_twice", _wait_twice, call)
    for op in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"):
        for form in ("manager", "manager_on_device")[: 1 + setting.has("supports_coalescing")]:
            yield special_case("late", _wait, CallSpec(op, shape=(128,), form=form, asynchronous=True))
    all_reduce = CallSpec("all_reduce", shape=(128,), asynchronous=True)
    yield special_case("future_value", _future_value, all_reduce)
    yield special_case("result", _result, all_reduce)
    for late in sorted({0, setting.world_size // 2, setting.world_size - 1}):
        for word in ("", "-async"):
            run = partial(_barrier, late=late, asynchronous=bool(word))
            yield Case(
                op="barrier", variant=f"late_rank{late}{word}", run=run, needs=Needs("barrier", nbytes=0)
            )


def start_with_a_late_rank(operands: Operands) -> list[Any]:
    """The late rank is one whose data the others need."""
    make_call = prepare(operands)
    root_sends = operands.call.op in ("broadcast", "scatter", "send")
    operands.context.make_late(operands.call.root if root_sends else operands.size - 1)
    return make_call()


def _wait(context: Context, call: CallSpec) -> None:
    operands = Operands(context, call)
    wait_for(start_with_a_late_rank(operands))
    operands.check()


def _future(context: Context, call: CallSpec) -> None:
    operands = Operands(context, call)
    works = start_with_a_late_rank(operands)
    try:
        futures = [work.get_future() for work in works]
    except RuntimeError as error:
        if call.op == "all_reduce":  # DDP needs this one
            raise
        context.advise("get_future() is refused", f"get_future() is refused: {error}")
        futures = works
    wait_for(futures)
    operands.check()


def _poll(context: Context, call: CallSpec) -> None:
    operands = Operands(context, call)
    works = start_with_a_late_rank(operands)
    if all(work.is_completed() for work in works):
        operands.check()
    context.exchange()
    context.synchronize()
    for _ in range(_POLLS):
        if all(work.is_completed() for work in works):
            operands.check()
            break
        time.sleep(0.001)
    else:
        context.wrong("is_completed() stays false until wait() is called")
    wait_for(works)


def _wait_twice(context: Context, call: CallSpec) -> None:
    operands = Operands(context, call)
    works = start(operands)
    wait_for(works + works)
    operands.check()
    context.synchronize()
    if not all(work.is_completed() for work in works):
        context.wrong("is_completed() is false after wait()")


def _many_in_flight(context: Context, call: CallSpec) -> None:
    calls = [Operands(context, call, step) for step in range(8)]
    for operands, works in reversed([(operands, start(operands)) for operands in calls]):
        wait_for(works)
        operands.check()


def _future_value(context: Context, call: CallSpec) -> None:
    """DDP reads the gradients from the value, in a callback."""
    operands = Operands(context, call)
    (work,) = start_with_a_late_rank(operands)
    value = work.get_future().then(lambda future: future.value()[0].clone()).wait()
    context.expect_equal("the future's value", value, operands.reduced())


def _result(context: Context, call: CallSpec) -> None:
    operands = Operands(context, call)
    (work,) = start(operands)
    work.wait()
    try:
        result = work.result()
    except RuntimeError as error:
        context.advise("result() is refused", f"result() is refused: {error}")
    else:
        context.expect_equal("the number of tensors in result()", len(result), 1)
        context.expect_equal("result()[0]", next(iter(result), torch.empty(0)), operands.reduced())


def _barrier(context: Context, late: int, asynchronous: bool) -> None:
    context.make_late(late)
    if context.rank == late:
        context.store.set("entered", "")
    work: Any = dist.barrier(context.group, async_op=asynchronous)
    if asynchronous:
        work.wait()
    if not context.store.check(["entered"]):
        context.wrong("barrier does not block", f"it left the barrier before rank {late} had entered")
