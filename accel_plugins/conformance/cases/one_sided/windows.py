"""torch's windows. As on its NCCL, a put also signals, and each wait takes one signal."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel_plugins import empty
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.cases.one_sided.common import (
    claimed_case,
    copy_late,
    neighbours,
    refused,
    values,
)
from accel_plugins.conformance.context import LATE_SECONDS, Context
from accel_plugins.conformance.setting import Setting

_COUNT, _SLOTS = 1031, 4
#: Why the cases can't run on this release, if they can't.
OBSTACLE = "" if hasattr(dist, "_new_window") else f"torch {torch.__version__} has no windows"
_dist: Any = dist


def cases(setting: Setting) -> Iterator[Case]:
    if not setting.has("shares_memory"):
        if setting.strict:
            yield Case(op="window", variant="refused", run=_refused, skip=OBSTACLE)
        return
    case = functools.partial(claimed_case, "window", skip=OBSTACLE)
    yield case("put", _put, False)
    yield case("put-async", _put, True)
    yield case("stream-put", _slow_producer, uses_streams=True)
    for run in (_signal, _pending_wait, _deregister):
        yield case(run.__name__[1:], run)
    yield case("bad_calls", _bad_calls, dtype=None)


def _window(context: Context) -> tuple[Tensor, Any]:
    """Each rank's tensor starts at another place in its memory."""
    tensor = empty(context.rank + _SLOTS * _COUNT, group=context.group)[context.rank :].view(_SLOTS, _COUNT)
    tensor.copy_(torch.zeros(_SLOTS, _COUNT))
    window = _dist._new_window(tensor, context.group)
    context.expect_equal("_supports_window", _dist._supports_window(context.group), True)
    return tensor, window


def _put_slot(context: Context, window: Any, slot: int, is_async: bool = False) -> Any:
    source = values(context, context.rank, _COUNT, slot).to(context.device)
    return window.put(source, neighbours(context)[0], slot * _COUNT, is_async)


def _expect_slot(context: Context, tensor: Tensor, slot: int) -> None:
    context.expect_equal(f"slot {slot}", tensor[slot], values(context, neighbours(context)[1], _COUNT, slot))


def _refused(context: Context) -> None:
    context.expect_equal("_supports_window", _dist._supports_window(context.group), False)
    with refused(context, "a window without `shares_memory`", "share_memory"):
        _window(context)


def _put(context: Context, is_async: bool) -> None:
    tensor, window = _window(context)
    for slot in range(_SLOTS):
        context.make_late(slot % context.size)
        works = (
            _put_slot(context, window, slot, is_async),
            window.wait_signal(neighbours(context)[1], is_async),
        )
        for work in works if is_async else ():
            work.wait()
        _expect_slot(context, tensor, slot)
        context.expect_equal("the later slots", tensor[slot + 1 :], torch.zeros(_SLOTS - slot - 1, _COUNT))
    window.tensor_deregister()


def _slow_producer(context: Context) -> None:
    (tensor, window), (after, before) = _window(context), neighbours(context)
    with torch.Stream(context.device):
        copy_late(context, source := torch.empty_like(tensor[0]), values(context, context.rank, _COUNT))
        window.put(source, after, 0, True)
    window.wait_signal(before, False)
    _expect_slot(context, tensor, 0)
    context.synchronize()


def _signal(context: Context) -> None:
    """Two signals are there before the first wait. A third wait needs a third."""
    (tensor, window), (after, before) = _window(context), neighbours(context)
    _put_slot(context, window, 0)
    window.signal(after, False)
    context.make_late(0)
    window.map_remote_tensor(after)[1].copy_(values(context, context.rank, _COUNT, 1))
    window.signal(after, False)
    for _ in range(3):
        window.wait_signal(before, False)
    for slot in range(2):
        _expect_slot(context, tensor, slot)


def _pending_wait(context: Context) -> None:
    """Every rank starts its wait before any puts."""
    tensor, window = _window(context)
    work = window.wait_signal(neighbours(context)[1], True)
    context.expect_equal("is_completed before the put", work.is_completed(), False)
    with refused(context, "a wait with no signal", "timed out"):
        work.wait(timedelta(seconds=LATE_SECONDS))
    context.exchange()
    _put_slot(context, window, 0)
    work.wait()
    context.expect_equal("is_completed after the wait", work.is_completed(), True)
    _expect_slot(context, tensor, 0)


def _deregister(context: Context) -> None:
    """It waits for the peers' puts. The next tensor starts with none of their signals."""
    tensor, window = _window(context)
    context.make_late(0)
    _put_slot(context, window, 0)
    window.tensor_deregister()
    _expect_slot(context, tensor, 0)
    window.tensor_register(tensor)
    context.make_late(0)
    _put_slot(context, window, 1)
    window.wait_signal(neighbours(context)[1], False)
    _expect_slot(context, tensor, 1)


def _bad_calls(context: Context) -> None:
    pooled, ordinary = empty(8, group=context.group), torch.zeros(8).to(context.device)
    with refused(context, "an ordinary tensor on one rank", "accel_plugins.empty"):
        _dist._new_window(pooled if context.rank else ordinary, context.group)
    with refused(context, "a put without a tensor", "tensor_register"):
        _dist._new_window(group=context.group).put(ordinary, 0, 0, False)
    tensor, window = _window(context)
    for offset in (-1, _SLOTS * _COUNT - 7):
        with refused(context, "a put beyond the window", "fit"):
            window.put(ordinary, 0, offset, False)
    with refused(context, "a put of another dtype", "int32"):
        window.put(ordinary.view(torch.int32), 0, 0, False)
    with refused(context, "a rank outside the group", "rank"):
        window.put(ordinary, context.size, 0, False)
    context.make_late(0)
    _put_slot(context, window, 0)
    window.wait_signal(neighbours(context)[1], False)
    _expect_slot(context, tensor, 0)
