"""Tensors whose memory isn't what it seems: freed, resized in flight, or read through a lazy bit."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.distributed as dist

from accel_plugins.conformance.calls import CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.operands import Operands
from accel_plugins.conformance.operations import perform, special_case
from accel_plugins.conformance.setting import Setting


def cases(setting: Setting) -> Iterator[Case]:
    unsafe = "" if setting.strict else "only an SDK backend promises to survive it"
    yield special_case("freed_view", _freed_view, CallSpec("broadcast", shape=(128,)), skip=unsafe)
    in_flight = CallSpec("all_gather_into_tensor", shape=(4096,), asynchronous=True)
    yield special_case("input_resized", _input_resized, in_flight, skip=unsafe)
    yield special_case("negative_bit", _negative_bit, CallSpec("all_reduce", shape=(128,)))


def _require_resizing(context: Context) -> None:
    try:
        torch.ones(1).to(context.device).untyped_storage().resize_(0)
    except RuntimeError:
        context.skip(f"{context.device.type} can't resize a storage")


def _freed_view(context: Context, call: CallSpec) -> None:
    _require_resizing(context)
    flat = torch.ones(1 << 16).to(context.device)
    view = flat[1024:]
    flat.untyped_storage().resize_(0)
    try:
        dist.broadcast(view, context.ranks[0], context.group)
    except ValueError:
        perform(context, call)
    else:
        context.wrong("a view of a freed storage is accepted")


def _input_resized(context: Context, call: CallSpec) -> None:
    """FSDP frees memory by resizing its storage."""
    _require_resizing(context)
    operands = Operands(context, call)
    output = operands.output("output", operands.joined([operands.part(peer) for peer in operands.peers]))
    input = operands.part(context.rank).to(context.device, copy=True)
    context.make_late(context.size - 1)
    work = dist.all_gather_into_tensor(output, input, context.group, async_op=True)
    input.untyped_storage().resize_(0)
    context.keep.append([torch.full(call.shape, 7.0).to(context.device) for _ in range(8)])
    work.wait()  # type: ignore[union-attr]
    operands.check()


def _negative_bit(context: Context, call: CallSpec) -> None:
    """``x.conj().imag`` is such a tensor."""
    context.require_kernels()
    operands = Operands(context, call)
    memory = (-operands.part(context.rank)).to(context.device)
    dist.all_reduce(torch._neg_view(memory), group=context.group)
    if not torch.equal(-memory.cpu(), operands.reduced()):
        context.advise("the result is lost if the tensor has the lazy negative bit")
