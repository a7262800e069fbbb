"""Subgroups and roots. A group's ranks differ from the global ones, and a backend must not mix them up."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist

from accel_plugins.conformance.calls import OPS, REDUCING, ROOTED, CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.operations import case_for, perform
from accel_plugins.conformance.setting import Needs, Setting

_ALL_REDUCE = CallSpec("all_reduce", shape=(128,))


def subgroups(world_size: int) -> list[tuple[int, ...]]:
    """Return groups of 1 to 4 ranks: without rank 0, with gaps, and out of order."""
    last = world_size - 1
    wanted = [
        (last,),
        (0, last),
        (last - 1, last),
        (last - 2, last - 1, last),
        (last, 0),
        (last, 0, 1),
        (1, last - 2, last - 1, last),
    ]
    valid = (
        ranks for ranks in wanted if len(set(ranks)) == len(ranks) and 0 <= min(ranks) <= max(ranks) <= last
    )
    return [ranks for ranks in dict.fromkeys(valid) if ranks != tuple(range(world_size))]


def cases(setting: Setting) -> Iterator[Case]:
    for ranks in (None, *subgroups(setting.world_size)):
        size = len(ranks) if ranks else setting.world_size
        yield from (case_for(call, ranks) for op in OPS for call in _calls(op, size) if call.possible(size))
    if setting.world_size > 1:
        tail = tuple(range(setting.world_size))[-3:]
        for first in (CallSpec("send", shape=(128,)), _ALL_REDUCE):
            if setting.capabilities is None or setting.declares(first.needs, tail):
                run = partial(_first_use, ranks=tail, first=first)
                yield Case(op="new_group", variant=f"first_use-{first.op}", run=run, needs=first.needs)
    yield Case(op="new_group", variant="destroy_and_remake", run=_remake, needs=_ALL_REDUCE.needs)
    in_new_world = partial(Case, needs=_ALL_REDUCE.needs, ends_group=True, patience=4)
    yield in_new_world(op="new_group", variant="before_any_call", run=_before_any_call)
    yield in_new_world(op="init_process_group", variant="again-late_rank0", run=_init_again)
    yield in_new_world(
        op="split_group",
        variant="odd_and_even",
        run=_split,
        needs=Needs("all_reduce", "float32", "sum", flags=("supports_splitting",), nbytes=512),
        skip=_why_torch_cannot_split(setting.device_type),
    )


def _why_torch_cannot_split(device_type: str) -> str:
    if device_type == "cpu":
        return "torch splits groups only on an accelerator"
    if device_type != "cuda" and torch.__version__ < "2.13":
        return f"torch {torch.__version__} splits groups only on cuda"
    return ""


def _calls(op: str, size: int) -> Iterator[CallSpec]:
    for root in range(size) if op in ROOTED else (0,):
        yield CallSpec(op, shape=(31,), root=root)
        yield CallSpec(op, "int32", (128,), "max", root=root, asynchronous=True)
    yield CallSpec(op, shape=(50021,), root=(size - 1) * (op in ROOTED))
    yield CallSpec(op, shape=(0,))
    if size == 1:  # libraries have a path of their own for it, with its own loops and tails
        for reduce_op in ("sum", "avg", "premul_sum") if op in REDUCING else ("sum",):
            yield from (CallSpec(op, shape=(length,), reduce_op=reduce_op) for length in (2**18, 2**20 + 3))
            yield CallSpec(op, "bfloat16", (300007,), reduce_op)
    if op in REDUCING:
        for dtype, reduce_op in (
            ("float32", "avg"),
            ("int32", "avg"),
            ("float32", "premul_sum"),
            ("bool", "sum"),
        ):
            yield CallSpec(op, dtype, (31,), reduce_op)
    if op in ("all_to_all_single", "all_gather", "reduce_scatter"):
        yield CallSpec(op, shape=(3,), form="uneven")
    if op == "batch_isend_irecv":
        yield CallSpec(op, form="self_send")


def _first_use(context: Context, ranks: tuple[int, ...], first: CallSpec) -> None:
    """Make a new group's first call. A send between two members must not wait for the others."""
    group = dist.new_group(list(ranks))
    if member := context.within(ranks, group):
        if first.op != "send":
            perform(member, first)
        elif pair := context.within(ranks[-2:], group):
            perform(pair, first)
    context.exchange()
    dist.destroy_process_group(group)


def _remake(context: Context) -> None:
    for step in range(3):
        group = dist.new_group(list(context.ranks))
        _all_reduce_in(context, context.ranks, group, step)
        dist.destroy_process_group(group)
    perform(context, _ALL_REDUCE)


def _before_any_call(context: Context) -> None:
    _new_world(context)
    _all_reduce_in(context, context.ranks, dist.new_group(list(context.ranks)), 1)
    _all_reduce_in(context, context.ranks, dist.group.WORLD, 2)


def _init_again(context: Context) -> None:
    perform(context, _ALL_REDUCE)
    for step in (1, 2):
        _new_world(context)
        _all_reduce_in(context, context.ranks, dist.group.WORLD, step)


def _split(context: Context) -> None:
    _new_world(context, device_id=context.device)
    halves = [half for half in (context.ranks[::2], context.ranks[1::2]) if half]
    group = dist.split_group(split_ranks=[list(half) for half in halves])
    _all_reduce_in(context, halves[context.rank % 2], group, 1)
    _all_reduce_in(context, context.ranks, dist.group.WORLD, 2)


def _new_world(context: Context, **options: torch.device) -> None:
    context.exchange()
    dist.destroy_process_group()
    context.make_late(0)
    context.process.init_process_group(**options)


def _all_reduce_in(context: Context, ranks: tuple[int, ...], group: object, step: int) -> None:
    member = context.within(ranks, group)
    assert member is not None
    perform(member, _ALL_REDUCE, step)
    context.exchange()
