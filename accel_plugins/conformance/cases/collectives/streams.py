"""Stream order and tensor lifetime. Each case gives the device a reason to run things in the wrong order."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel_plugins.conformance.calls import OPS, POINT_TO_POINT, CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.operands import Operands
from accel_plugins.conformance.operations import prepare, special_case, wait_for
from accel_plugins.conformance.setting import Setting

Scenario = Callable[[Operands], None]

#: A faulty backend can win a race by luck, so each case is repeated.
_ROUNDS = 3
_STALE = 0x5A


def cases(setting: Setting) -> Iterator[Case]:
    if setting.device_type == "cpu":
        return
    calls = [CallSpec(op, shape=(128,)) for op in OPS]
    for blocking in (*calls, CallSpec("batch_isend_irecv", shape=(128,), form="self_send")):
        call = replace(blocking, asynchronous=True)
        if not call.possible(setting.world_size):
            continue
        scenarios = [
            slow_producer,
            other_consumer,
            read_after_wait,
            input_dropped,
            output_dropped,
            other_device,
        ]
        if call.op not in POINT_TO_POINT:
            scenarios += [read_after_future, never_waited]
        yield from (_case(scenario, call) for scenario in scenarios)
        yield from (_case(scenario, blocking) for scenario in (slow_producer, input_dropped))


def _case(scenario: Scenario, call: CallSpec) -> Case:
    def run(context: Context, call: CallSpec) -> None:
        for step in range(_ROUNDS):
            scenario(Operands(context, call, step))
            context.synchronize()

    return special_case(f"stream-{scenario.__name__}", run, call, uses_streams=True)


def slow_producer(operands: Operands) -> None:
    """The call must wait for what its caller has queued."""
    make_call = prepare(operands)
    _produce_late(operands)
    wait_for(make_call())
    operands.check()


def other_consumer(operands: Operands) -> None:
    """The stream that waits is not the one that made the call, and neither is the default stream."""
    make_call, device = prepare(operands), operands.context.device
    with torch.Stream(device):
        _produce_late(operands)
        works = make_call()
    with torch.Stream(device):
        wait_for(works)
        operands.check()


def read_after_wait(operands: Operands) -> None:
    """``wait()`` alone orders the caller behind a call that has not even started."""
    wait_for(_start_held_up(operands))
    operands.check()


def read_after_future(operands: Operands) -> None:
    """The future orders its callbacks, and whoever waits for it, behind the call."""
    (work,) = _start_held_up(operands)
    try:
        future = work.get_future()
    except RuntimeError:
        work.wait()  # the completion cases report a missing future
        return
    last = operands.buffers[-1].tensor
    snapshot = future.then(lambda _: last.clone()).wait()
    future.wait()
    operands.check()
    operands.context.expect_equal("what the future's callback saw", snapshot, last)


def input_dropped(operands: Operands) -> None:
    """The caller lets go of its inputs, and other tensors take their memory if it is free."""
    works = _start_held_up(operands)
    bystanders = _drop(operands, inputs=True)
    wait_for(works)
    operands.check()
    _check_untouched(operands.context, bystanders)


def output_dropped(operands: Operands) -> None:
    """An output that nobody wants any more is still written, so its memory must not be reused."""
    works = _start_held_up(operands)
    bystanders = _drop(operands, inputs=False)
    wait_for(works)
    _check_untouched(operands.context, bystanders)


def never_waited(operands: Operands) -> None:
    """The caller drops the work without waiting for it."""
    _start_held_up(operands)
    bystanders = _drop(operands, inputs=True)
    dist.barrier(operands.group)
    operands.context.synchronize()
    operands.check()
    _check_untouched(operands.context, bystanders)


def other_device(operands: Operands) -> None:
    """The tensors say which device is meant, and the call leaves the current device and stream alone."""
    context = operands.context
    if (count := torch.accelerator.device_count()) < 2:
        context.skip("it needs two visible devices")
    other, stream = (context.device.index + 1) % count, torch.accelerator.current_stream(context.device)
    # Before 2.14 torch itself opens the current device, which exclusive-process mode may forbid.
    if torch.__version__ < (2, 14) and not all(context.exchange("yes" * _can_open(other))):  # type: ignore[operator]
        context.skip("this torch would open the other device, which is another rank's alone")
    make_call = prepare(operands)
    _produce_late(operands)
    torch._C._accelerator_maybeExchangeDevice(other)  # makes it current without opening it
    try:
        wait_for(make_call())
        context.expect_equal("current device", torch.accelerator.current_device_index(), other)
    finally:
        torch.accelerator.set_device_index(context.device.index)
    context.expect_equal("current stream", torch.accelerator.current_stream(context.device), stream)
    operands.check()


def _can_open(index: int) -> bool:
    try:
        torch.accelerator.synchronize(index)
    except RuntimeError:
        return False
    return True


def _produce_late(operands: Operands) -> None:
    """Leave stale bytes in the tensors, and queue their real values behind slow work."""
    tensors = [buffer.tensor for buffer in operands.buffers]
    values = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.copy_(_stale(tensor.nbytes).view(tensor.dtype).view(tensor.shape))
    operands.context.synchronize()
    operands.context.exchange()
    _keep_busy(operands.context.device)
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


def _start_held_up(operands: Operands) -> list[Any]:
    """Make the call while one rank's device is busy, so that it is still in flight on the others."""
    make_call = prepare(operands)
    operands.context.exchange()
    root_sends = operands.call.op in ("broadcast", "scatter", "send")
    if operands.rank == (operands.call.root if root_sends else operands.size - 1):
        _keep_busy(operands.context.device)
    return make_call()


def _drop(operands: Operands, *, inputs: bool) -> list[Tensor]:
    """Free the inputs or the outputs. Return new tensors of the same sizes, which would get their memory."""
    sizes = [each.tensor.untyped_storage().nbytes() for each in operands.buffers if each.is_input == inputs]
    operands.buffers[:] = [each for each in operands.buffers if each.is_input != inputs]
    device = operands.context.device
    bystanders = [_stale(size).to(device, non_blocking=True) for size in sizes * 2]
    torch.accelerator.current_stream(device).synchronize()
    return bystanders


def _check_untouched(context: Context, bystanders: list[Tensor]) -> None:
    context.synchronize()
    for bystander in bystanders:
        if not torch.equal(bystander.cpu(), _stale(bystander.numel())):
            context.wrong("wrote to freed memory", "a tensor that was allocated during the call has changed")


def _stale(nbytes: int) -> Tensor:
    return torch.full((nbytes,), _STALE, dtype=torch.uint8)


def _keep_busy(device: torch.device) -> None:
    """Queue ten milliseconds of work or more. A simulator that has schedules is slow without any."""
    if not hasattr(torch.get_device_module(device.type), "schedules"):
        matrix = _slow_matrix(device)
        for _ in range(5):
            torch.mm(matrix, matrix)


@functools.cache
def _slow_matrix(device: torch.device) -> Tensor:
    """Return a matrix that takes the device two milliseconds to square, or the largest that is tried."""
    for size in (256, 512, 1024, 2048, 4096, 8192):
        matrix = torch.zeros(size, size, device=device)
        for _ in range(2):  # the first run may load a library
            started = time.perf_counter()
            torch.mm(matrix, matrix)
            torch.accelerator.current_stream(device).synchronize()
        if time.perf_counter() - started > 0.002:
            break
    return matrix
