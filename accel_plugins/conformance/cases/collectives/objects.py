"""The collectives that pickle. torch picks their device, so they also show whether calls are routed well."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.distributed as dist

from accel_plugins.conformance.case import Case
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.setting import Needs, Setting


def cases(setting: Setting) -> Iterator[Case]:
    last = setting.world_size - 1
    checks = {
        "broadcast_object_list": (_broadcast, "broadcast"),
        "all_gather_object": (_all_gather, "all_gather"),
        "gather_object": (_gather, "gather"),
        "scatter_object_list": (_scatter, "scatter"),
        "send_object_list": (_send, "transfer"),
    }
    for name, (check, op) in checks.items():
        if last == 0 and op == "transfer":
            continue
        for ranks in (None, (last - 1, last))[: 1 + (last > 1)]:
            for root in sorted({0, 1 if ranks else last}):
                run = partial(_run, check=check, root=root)
                yield Case(
                    op="objects", variant=f"{name}-root{root}", run=run, needs=Needs(op, "uint8"), ranks=ranks
                )


def _run(context: Context, check: Callable[[Context, int], None], root: int) -> None:
    context.require_kernels()
    check(context, root)


def _object(context: Context, rank: int, index: int = 0) -> Any:
    return {"from": rank, "seed": context.seed, "text": "é" * (1 + 700 * rank + 13 * index), "none": None}


def _broadcast(context: Context, root: int) -> None:
    expected = [_object(context, root, index) for index in range(3)]
    objects = list(expected) if context.rank == root else [None] * 3
    dist.broadcast_object_list(objects, context.ranks[root], context.group)
    context.expect_equal("object_list", objects, expected)


def _all_gather(context: Context, root: int) -> None:
    objects = [None] * context.size
    dist.all_gather_object(objects, _object(context, context.rank, root), context.group)
    context.expect_equal(
        "object_list", objects, [_object(context, rank, root) for rank in range(context.size)]
    )


def _gather(context: Context, root: int) -> None:
    objects = [None] * context.size if context.rank == root else None
    dist.gather_object(_object(context, context.rank), objects, context.ranks[root], context.group)
    if context.rank == root:
        context.expect_equal("object_list", objects, [_object(context, rank) for rank in range(context.size)])


def _scatter(context: Context, root: int) -> None:
    inputs = [_object(context, rank) for rank in range(context.size)] if context.rank == root else None
    objects = [None]
    dist.scatter_object_list(objects, inputs, context.ranks[root], context.group)
    context.expect_equal("object_list", objects, [_object(context, context.rank)])


def _send(context: Context, root: int) -> None:
    receiver = (root + 1) % context.size
    expected = [_object(context, root, index) for index in range(2)]
    if context.rank == root:
        dist.send_object_list(expected, context.ranks[receiver], context.group)
    elif context.rank == receiver:
        objects = [None] * 2
        dist.recv_object_list(objects, context.ranks[root], context.group)
        context.expect_equal("object_list", objects, expected)
