"""Who holds a tensor and for how long, and the modes and threads that a call may be made in."""

from __future__ import annotations

import gc
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from accel_plugins.api.plugin import bind_device
from accel_plugins.conformance.calls import OPS, POINT_TO_POINT, CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.cases.collectives.completion import start_with_a_late_rank
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.operands import Operands
from accel_plugins.conformance.operations import perform, special_case, start, wait_for
from accel_plugins.conformance.setting import Setting

_CALLS = 12
#: A backend may release finished work from a thread that wakes a few times a second.
_RELEASE_POLLS = 40


def cases(setting: Setting) -> Iterator[Case]:
    for op in OPS:
        call = CallSpec(op, shape=(128,), asynchronous=True)
        if not call.possible(setting.world_size):
            continue
        for each in (call, replace(call, asynchronous=False)):
            yield special_case("inference_mode", _inference_mode, each)
            yield special_case("requires_grad", _requires_grad, each)
        yield special_case("releases_tensors", _releases_tensors, call)
        if op not in ("broadcast", "all_reduce", "reduce"):
            yield special_case("input_dropped", _input_dropped, replace(call, shape=(4096,)))
        if op in ("all_reduce", *POINT_TO_POINT):
            yield special_case("other_thread", _other_thread, call)
    yield special_case("aliased_outputs", _aliased_outputs, CallSpec("all_gather", shape=(128,)))


def _inference_mode(context: Context, call: CallSpec) -> None:
    with torch.inference_mode():
        perform(context, call)


def _requires_grad(context: Context, call: CallSpec) -> None:
    """As when parameters are broadcast: leaves, with gradient mode on."""
    operands = Operands(context, call, requires_grad=True)
    wait_for(start(operands))
    operands.check()


def _other_thread(context: Context, call: CallSpec) -> None:
    """Autograd calls from its own threads."""

    def run() -> None:
        bind_device(context.device.type, context.device.index)
        perform(context, call)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(run).result()
    perform(context, call, step=1)


def _input_dropped(context: Context, call: CallSpec) -> None:
    operands = Operands(context, call)
    works = start_with_a_late_rank(operands)
    sizes = [buffer.nbytes for buffer in operands.buffers if buffer.is_input]
    operands.buffers[:] = [buffer for buffer in operands.buffers if not buffer.is_input]
    litter = [torch.full((size,), 0x5A, dtype=torch.uint8).to(context.device) for size in sizes * 8]
    wait_for(works)
    operands.check()
    del litter


def _releases_tensors(context: Context, call: CallSpec) -> None:
    if not torch._C._has_storage(torch.ones(1).to(context.device)):
        context.skip(f"tensors on {context.device.type} have no storage to watch")
    storages = [_finished_call(context, call, step) for step in range(_CALLS)]
    context.synchronize()
    for poll in range(_RELEASE_POLLS):
        held = sum(not all(storage.expired() for storage in each) for each in storages)
        if held <= _CALLS // 2:
            return
        if poll == _RELEASE_POLLS // 2:
            gc.collect()
        time.sleep(0.025)
    context.wrong(
        "finished calls keep their tensors alive", f"{held} of {_CALLS} finished calls hold tensors"
    )


def _finished_call(context: Context, call: CallSpec, step: int) -> list[StorageWeakRef]:
    operands = Operands(context, call, step)
    wait_for(start(operands))
    operands.check()
    storages = [StorageWeakRef(buffer.tensor.untyped_storage()) for buffer in operands.buffers]
    operands.buffers.clear()
    return storages


def _aliased_outputs(context: Context, call: CallSpec) -> None:
    """Some inference servers pass one scratch tensor many times. It may end up holding anything."""
    operands = Operands(context, call)
    scratch = operands.output("scratch", operands.part(0))
    dist.all_gather([scratch] * context.size, operands.input("tensor", operands.part(context.rank)))
    if overrun := operands.buffers[0].overrun():
        context.wrong(*overrun)
    perform(context, call, step=1)
