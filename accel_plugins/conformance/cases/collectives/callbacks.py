"""The callbacks of futures, and who owns a Work. torch promises little here, so most of it is advice."""

from __future__ import annotations

import gc
import time
from collections.abc import Iterator

import torch
from torch.distributed._functional_collectives import allow_inflight_collective_as_graph_input_ctx

from accel_plugins.conformance.calls import CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.cases.collectives.completion import start_with_a_late_rank
from accel_plugins.conformance.context import LATE_SECONDS, Context
from accel_plugins.conformance.operands import Operands
from accel_plugins.conformance.operations import special_case, start, wait_for
from accel_plugins.conformance.setting import Setting


def cases(setting: Setting) -> Iterator[Case]:
    call = CallSpec("all_reduce", shape=(128,), asynchronous=True)
    yield special_case("callbacks_in_order", _callbacks_in_order, call)
    yield special_case("two_stages", _two_stages, call)
    yield special_case("held_by_cpp", _held_by_cpp, call)
    yield special_case("leaves_registry", _leaves_registry, call)


def _callbacks_in_order(context: Context, call: CallSpec) -> None:
    """If they start collectives, any other order pairs the wrong ones."""
    order = []

    def slow(_: object) -> None:
        time.sleep(3 * LATE_SECONDS)
        order.append("first")

    (first,) = start_with_a_late_rank(Operands(context, call))
    futures = [first.get_future().then(slow)]
    (second,) = start(Operands(context, call, step=1))
    second.wait()
    futures.append(second.get_future().then(lambda _: order.append("second")))
    wait_for(futures)
    if order != ["first", "second"]:
        context.advise("a callback overtakes that of an earlier operation")


def _two_stages(context: Context, call: CallSpec) -> None:
    """As in torch's PowerSGD and quantization hooks."""
    first, second = Operands(context, call), Operands(context, call, step=1)
    (work,) = start_with_a_late_rank(first)
    work.get_future().then(lambda _: start(second)[0].get_future().wait()).wait()
    first.check()
    second.check()


def _held_by_cpp(context: Context, call: CallSpec) -> None:
    """As when DDP's ``join`` gives a Work to its reducer."""
    operands = Operands(context, call)
    (work,) = start_with_a_late_rank(operands)
    boxed = work.boxed()
    del work
    gc.collect(0)
    boxed.wait()
    operands.check()


def _leaves_registry(context: Context, call: CallSpec) -> None:
    registry_size = torch._C._distributed_c10d._get_work_registry_size
    before = registry_size()
    with allow_inflight_collective_as_graph_input_ctx():
        wait_for(start(Operands(context, call)))
        if registry_size() > before:
            context.advise("wait() leaves the Work in torch's registry")
