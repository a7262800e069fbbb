"""torch's symmetric memory. A barrier or a signal is judged by the data that it should have ordered."""

from __future__ import annotations

import functools
import gc
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from accel_plugins.conformance.case import Case
from accel_plugins.conformance.cases.one_sided.common import (
    ROUNDS,
    claimed_case,
    copy_late,
    neighbours,
    refused,
    symmetric,
    values,
)
from accel_plugins.conformance.context import LATE_SECONDS, Context
from accel_plugins.conformance.setting import Setting

_COUNT = 1031
_REDUCTIONS = ("one_shot_all_reduce", "two_shot_all_reduce_")


def cases(setting: Setting) -> Iterator[Case]:
    if not setting.has("shares_memory"):
        if setting.strict and setting.device_type != "cuda":  # where torch has an allocator of its own
            yield Case(op="symmetric_memory", variant="refused", run=_refused)
        return
    case = functools.partial(claimed_case, "symmetric_memory")
    for run in (_buffers, _barrier_late, _barrier_repeated, _signal_pads, _outlives_owner):
        yield case(run.__name__[1:].replace("barrier_", "barrier-"), run)
    for run in (_late, _repeated, _burst, _channels, _sources, _beside_barrier):
        yield case(
            f"signal-{run.__name__[1:]}", run, skip="it needs two ranks or more" * (setting.world_size < 2)
        )
    yield case("buffers", _buffers, ranks=(1, 2))
    yield case("bad_calls", _bad_calls, dtype=None)
    for way in ("barrier", "signal"):
        yield case(f"stream-{way}", _slow_producer, way, uses_streams=True)
    for name in _REDUCTIONS:
        for dtype, count in (("float32", 1), ("float32", 100_003), ("bfloat16", _COUNT), ("int32", _COUNT)):
            yield claimed_case(
                name, f"{dtype}-n{count}", _reduce, name, getattr(torch, dtype), count, dtype=dtype
            )
        yield claimed_case(name, "bad_calls", _bad_reductions, name, dtype=None)


def _expect_buffer(context: Context, handle: Any, owner: int, writer: int, step: int) -> None:
    got = handle.get_buffer(owner, (_COUNT,), torch.float32)
    context.expect_equal(f"rank {owner}'s buffer in round {step}", got, values(context, writer, _COUNT, step))


def _refused(context: Context) -> None:
    with refused(context, "symmetric memory without `shares_memory`", "share_memory"):
        symmetric(context, _COUNT)


def _buffers(context: Context) -> None:
    tensor, handle = symmetric(context, _COUNT)
    place = handle.rank, handle.world_size, handle.buffer_size
    context.expect_equal("rank, size and bytes", place, (context.rank, context.size, tensor.nbytes))
    after, before = neighbours(context)
    handle.get_buffer(after, (_COUNT,), torch.float32).copy_(values(context, context.rank, _COUNT))
    context.synchronize()
    context.exchange()
    context.expect_equal("the tensor", tensor, values(context, before, _COUNT))
    for owner in range(context.size):
        expected = values(context, (owner - 1) % context.size, _COUNT)[7:107].view(4, 25)
        context.expect_equal(
            "part of a buffer", handle.get_buffer(owner, (4, 25), torch.float32, 7), expected
        )


def _barrier_late(context: Context) -> None:
    tensor, handle = symmetric(context, _COUNT)
    for step in range(2 * context.size):
        context.make_late(step % context.size)
        tensor.copy_(values(context, context.rank, _COUNT, step))
        handle.barrier(step % 2)
        for owner in range(context.size):
            _expect_buffer(context, handle, owner, owner, step)


def _barrier_repeated(context: Context) -> None:
    """A quick rank is at its next barrier before a slow one has left the last."""
    tensor, handle = symmetric(context, _COUNT)
    for step in range(5 * ROUNDS):
        tensor.copy_(values(context, context.rank, _COUNT, step))
        handle.barrier()
        owner = (context.rank + step) % context.size
        _expect_buffer(context, handle, owner, owner, step)
        handle.barrier()


def _pass_on(context: Context, handle: Any, step: int, channel: int = 0) -> None:
    after, _ = neighbours(context)
    handle.get_buffer(after, (_COUNT,), torch.float32).copy_(values(context, context.rank, _COUNT, step))
    handle.put_signal(after, channel)


def _take(context: Context, handle: Any, step: int, channel: int = 0) -> None:
    _, before = neighbours(context)
    handle.wait_signal(before, channel)
    _expect_buffer(context, handle, context.rank, before, step)


def _late(context: Context) -> None:
    """From the second round on, a signal that was seen before must not count again."""
    _, handle = symmetric(context, _COUNT)
    for step in range(2 * context.size):
        context.make_late(step % context.size)
        _pass_on(context, handle, step)
        _take(context, handle, step)


def _repeated(context: Context) -> None:
    (_, handle), (after, before) = symmetric(context, _COUNT), neighbours(context)
    for step in range(5 * ROUNDS):
        _pass_on(context, handle, step)
        _take(context, handle, step)
        handle.put_signal(before, 1)
        handle.wait_signal(after, 1)


def _burst(context: Context) -> None:
    """A signal that comes before the last was taken is not lost."""
    _, handle = symmetric(context, _COUNT)
    context.make_late(1)
    for _ in range(3 * (context.rank < 2)):
        handle.wait_signal(0) if context.rank else handle.put_signal(1)
    context.synchronize()


def _channels(context: Context) -> None:
    (_, handle), (after, before) = symmetric(context, _COUNT), neighbours(context)
    handle.put_signal(after, 0)
    context.make_late(0)
    _pass_on(context, handle, 0, channel=1)
    _take(context, handle, 0, channel=1)
    handle.wait_signal(before, 0)


def _sources(context: Context) -> None:
    """Every other rank's signal is there before the one that is awaited."""
    _, handle = symmetric(context, _COUNT)
    others = [rank for rank in range(context.size) if rank not in (context.rank, neighbours(context)[0])]
    for rank in others:
        handle.put_signal(rank)
    context.make_late(0)
    _pass_on(context, handle, 0)
    _take(context, handle, 0)


def _beside_barrier(context: Context) -> None:
    """A barrier neither takes a signal of another channel, nor leaves one of its own behind."""
    (_, handle), (after, before) = symmetric(context, _COUNT), neighbours(context)
    handle.put_signal(after, 1)
    handle.barrier(0)
    handle.wait_signal(before, 1)
    context.make_late(0)
    _pass_on(context, handle, 0)
    _take(context, handle, 0)


def _signal_pads(context: Context) -> None:
    """They start as zeros, are so again after a barrier, and are the program's to use."""
    (_, handle), (after, before) = symmetric(context, _COUNT), neighbours(context)
    handle.barrier()
    context.synchronize()
    context.exchange()
    own = handle.get_signal_pad(context.rank, dtype=torch.int32)
    context.expect_equal("the signal pad", own, torch.zeros(handle.signal_pad_size // 4, dtype=torch.int32))
    context.exchange()
    handle.get_signal_pad(after, (1,), torch.int32, 5).copy_(
        torch.tensor([context.rank + 1], dtype=torch.int32)
    )
    context.synchronize()
    context.exchange()
    context.expect_equal("a word of the signal pad", own.cpu()[5].item(), before + 1)


def _slow_producer(context: Context, way: str) -> None:
    """A signal is sent only after what its stream had queued."""
    (tensor, handle), (after, before) = symmetric(context, _COUNT), neighbours(context)
    for step in range(3):
        context.exchange()
        with torch.Stream(context.device):
            copy_late(context, tensor, values(context, context.rank, _COUNT, step))
            handle.barrier() if way == "barrier" else handle.put_signal(after)
        if way == "signal":
            handle.wait_signal(before)
        _expect_buffer(context, handle, before, before, step)
        context.synchronize()


def _outlives_owner(context: Context) -> None:
    """A peer's buffer keeps its values when its owner frees it and the group ends."""
    inner = context.within(context.ranks, dist.new_group(list(context.ranks)))
    assert inner is not None
    (tensor, handle), (after, _) = symmetric(inner, _COUNT), neighbours(context)
    tensor.copy_(values(context, context.rank, _COUNT))
    theirs = handle.get_buffer(after, (_COUNT,), torch.float32)
    context.synchronize()
    context.exchange()
    dist.destroy_process_group(inner.group)
    del tensor, handle
    gc.collect()
    context.keep.append(symmetric(context, _COUNT))
    context.expect_equal("the peer's buffer", theirs, values(context, after, _COUNT))


def _bad_calls(context: Context) -> None:
    if context.size > 1:
        with refused(context, "a size that differs between the ranks", "size"):
            symmetric(context, _COUNT + context.rank)
    _, handle = symmetric(context, _COUNT)
    with refused(context, "a buffer beyond the end", str(handle.buffer_size)):
        handle.get_buffer(0, (_COUNT,), torch.float32, 1)
    for rank in (-1, context.size):
        for call in (
            handle.put_signal,
            handle.wait_signal,
            lambda rank: handle.get_buffer(rank, (1,), torch.int8),
        ):
            with refused(context, "a rank outside the group", "rank"):
                call(rank)
    for channel in (-1, 1 << 20):
        with refused(context, "a channel that doesn't exist", "channel"):
            handle.barrier(channel)
    _barrier_late(context)


def _reduce(context: Context, name: str, dtype: torch.dtype, count: int) -> None:
    """Each rank changes its input as soon as the call returns."""
    whole, _ = symmetric(context, count + 16, dtype)
    tensor, wide = whole[8:-8], torch.float32 if dtype.is_floating_point else dtype
    for step in range(ROUNDS // 2):
        if step % context.size == context.rank:
            time.sleep(LATE_SECONDS / 3)
        parts = [values(context, rank, count, step, dtype) for rank in range(context.size)]
        tensor.copy_(parts[context.rank])
        result = getattr(torch.ops.symm_mem, name)(tensor, "sum", context.group.group_name).to(
            "cpu", copy=True
        )
        tensor.copy_(torch.zeros(count, dtype=dtype))
        total = functools.reduce(torch.add, (part.to(wide) for part in parts))
        context.expect_equal(f"the sum in round {step}", result, total.to(dtype))
    context.expect_equal("what lies around the input", whole, torch.zeros(count + 16, dtype=dtype))


def _bad_reductions(context: Context, name: str) -> None:
    (tensor, _), reduce = symmetric(context, _COUNT), getattr(torch.ops.symm_mem, name)
    group_name = context.group.group_name
    with refused(context, "an ordinary tensor", "symm_mem.empty"):
        reduce(torch.zeros(8).to(context.device), "sum", group_name)
    with refused(context, "an unknown reduce op", "sum"):
        reduce(tensor, "median", group_name)
    with refused(context, "a strided tensor", "contiguous"):
        reduce(tensor[::2], "sum", group_name)
    if context.size > 1:
        with refused(context, "a size that differs between the ranks", "mismatch"):
            reduce(tensor[context.rank :], "sum", group_name)
    total = reduce(tensor.copy_(torch.ones(_COUNT)), "sum", group_name)
    context.expect_equal("the next sum", total, torch.full((_COUNT,), float(context.size)))
