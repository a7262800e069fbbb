"""Calls that can't be right. Each should raise, and the good call that follows must work."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel_plugins.conformance.calls import CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.operands import torch_reduce_op
from accel_plugins.conformance.operations import perform, wait_for
from accel_plugins.conformance.setting import Setting

_GOOD = CallSpec("all_reduce", shape=(128,))
_GOOD_BATCH = CallSpec("batch_isend_irecv", shape=(128,))
_PART = 128
#: A backend that doesn't check sizes runs into this much spare memory, and not into the heap.
_SLACK = 4 * _PART
_MEANINGLESS = (
    ("float32", "band"),
    ("bfloat16", "bxor"),
    ("bool", "avg"),
    ("int32", "premul_sum"),
    ("complex64", "max"),
)

BadCall = Callable[[Context], object]


def cases(setting: Setting) -> Iterator[Case]:
    calls: dict[tuple[str, str], BadCall] = {
        ("broadcast", "root"): lambda c: dist.broadcast(_tensor(c), group_src=c.size),
        ("reduce", "root"): lambda c: dist.reduce(_tensor(c), group_dst=c.size),
        ("all_gather", "list_length"): lambda c: dist.all_gather(_tensors(c, c.size + 1), _tensor(c)),
        ("reduce_scatter", "list_length"): lambda c: dist.reduce_scatter(_tensor(c), _tensors(c, c.size + 1)),
        ("all_to_all", "list_length"): _lists_too_long,
        ("all_gather_into_tensor", "size"): lambda c: dist.all_gather_into_tensor(_too_short(c), _tensor(c)),
        ("reduce_scatter_tensor", "size"): lambda c: dist.reduce_scatter_tensor(_tensor(c), _too_short(c)),
        ("all_to_all_single", "splits"): partial(_with_splits, extra=1),
        ("all_to_all_single", "split_count"): partial(_with_splits, more=[0]),
        ("all_gather_into_tensor", "dtypes"): _mixed_dtypes,
    }
    for dtype, reduce_op in _MEANINGLESS:
        if dtype in setting.dtypes:
            for op in ("all_reduce", "reduce_scatter_tensor"):
                calls[op, f"{dtype}-{reduce_op}"] = partial(
                    _reduction, op=op, dtype=dtype, reduce_op=reduce_op
                )
    if setting.device_type != "cpu":
        calls["all_gather_into_tensor", "device"] = _mixed_devices
    for (op, word), call in calls.items():
        yield Case(op=op, variant=f"bad_call-{word}", run=partial(_refused, call=call), needs=_GOOD.needs)
        if setting.strict:
            run = partial(_refused, call=call, only_on=0)
            yield Case(op=op, variant=f"bad_call-{word}-one_rank", run=run)
    yield Case(op="all_reduce", variant="bad_call-destroyed_group", run=_destroyed_group, needs=_GOOD.needs)
    # torch doesn't check a peer, and native backends hang or crash on a bad one.
    if setting.world_size > 1 and setting.strict:
        yield Case(op="send", variant="bad_call-peer", run=partial(_refused, call=_send_to_nobody))
        yield Case(op="batch_isend_irecv", variant="bad_call-peer", run=partial(_bad_batch, good_first=False))
        if setting.has("supports_coalescing"):
            run = partial(_bad_batch, good_first=True)
            yield Case(op="batch_isend_irecv", variant="bad_call-peer-after_good_ones", run=run)


def _refused(context: Context, call: BadCall, only_on: int | None = None) -> None:
    """If only one rank makes the bad call, the good one shows whether it had sent something."""
    if only_on in (None, context.rank):
        try:
            call(context)
            context.synchronize()
        except (ValueError, TypeError):
            pass
        except Exception as error:
            cause = "a bad call raises neither ValueError nor TypeError"
            if context.setting.strict:
                context.wrong(cause, f"{cause}, but {error!r}")
        else:
            context.advise("a call that can't be right is accepted")
    perform(context, _GOOD)


def _bad_batch(context: Context, good_first: bool) -> None:
    """An error from the middle of a batch makes torch skip the next all_reduce without a word."""

    def call(context: Context) -> None:
        after, before = (context.rank + 1) % context.size, (context.rank - 1) % context.size
        batch = [
            dist.P2POp(dist.isend, _tensor(context), after),
            dist.P2POp(dist.irecv, _tensor(context), before),
        ]
        bad = dist.P2POp(dist.isend, _tensor(context), context.size)
        wait_for(dist.batch_isend_irecv([*batch, bad] if good_first else [bad]))

    perform(context, _GOOD_BATCH)
    _refused(context, call)
    perform(context, _GOOD_BATCH, step=1)


def _destroyed_group(context: Context) -> None:
    group: Any = dist.new_group(list(context.ranks))
    context.exchange()
    dist.destroy_process_group(group)
    try:
        dist.all_reduce(_tensor(context), group=group)
    except Exception:
        pass
    else:
        context.advise("a destroyed group is accepted")
    perform(context, _GOOD)


def _tensor(context: Context, length: int = _PART, dtype: str = "float32") -> Tensor:
    memory = torch.ones(length + _SLACK * context.size, dtype=getattr(torch, dtype)).to(context.device)
    context.keep.append(memory)
    return memory[:length]


def _tensors(context: Context, count: int) -> list[Tensor]:
    return [_tensor(context) for _ in range(count)]


def _too_short(context: Context) -> Tensor:
    return _tensor(context, _PART * context.size - 1)


def _with_splits(context: Context, extra: int = 0, more: list[int] | None = None) -> None:
    splits = [_PART + extra] * context.size + (more or [])
    output, tensor = (_tensor(context, _PART * context.size) for _ in range(2))
    dist.all_to_all_single(output, tensor, splits, splits)


def _lists_too_long(context: Context) -> None:
    dist.all_to_all(_tensors(context, context.size + 1), _tensors(context, context.size + 1))


def _mixed_dtypes(context: Context) -> None:
    dist.all_gather_into_tensor(_tensor(context, _PART * context.size, "int32"), _tensor(context))


def _mixed_devices(context: Context) -> None:
    dist.all_gather_into_tensor(_tensor(context, _PART * context.size), torch.ones(_PART))


def _send_to_nobody(context: Context) -> None:
    dist.send(_tensor(context), group_dst=context.size)


def _reduction(context: Context, op: str, dtype: str, reduce_op: str) -> None:
    tensor = _tensor(context, _PART, dtype)
    inputs = [] if op == "all_reduce" else [_tensor(context, _PART * context.size, dtype)]
    getattr(dist, op)(tensor, *inputs, torch_reduce_op(reduce_op))
