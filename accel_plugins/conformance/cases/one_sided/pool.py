"""Tensors from ``accel_plugins.empty``. Without a pool they are ordinary ones, and must work too."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel_plugins import empty
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.cases.one_sided.common import (
    ROUNDS,
    claimed_case,
    copy_late,
    neighbours,
    values,
)
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.setting import Needs, Setting

#: Takes the context, an output and an input, each with room for a part from every rank, and a part's length.
Call = Callable[[Context, Tensor, Tensor, int], object]
_SMALL, _LARGE = 131, 300_007
#: Around each tensor. It is odd, so that the tensor starts no cache line.
_GUARD = 17


def _ring(context: Context, output: Tensor, input: Tensor, count: int) -> None:
    after, before = (context.ranks[rank] for rank in neighbours(context))
    ops = [
        dist.P2POp(dist.isend, input, after, context.group),
        dist.P2POp(dist.irecv, output, before, context.group),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()


def _gather_in_place(context: Context, output: Tensor, input: Tensor, count: int) -> None:
    dist.all_gather_into_tensor(output, output[context.rank * count :][:count], context.group)


def _gather(context: Context, output: Tensor, input: Tensor, count: int) -> None:
    dist.gather(
        input[:count], [*output.split(count)] if context.rank == 0 else None, context.ranks[0], context.group
    )


def _scatter(context: Context, output: Tensor, input: Tensor, count: int) -> None:
    dist.scatter(
        output[:count], [*input.split(count)] if context.rank == 0 else None, context.ranks[0], context.group
    )


#: By variant, the operation that a call needs, and the call.
_CALLS: dict[str, tuple[str, Call]] = {
    "all_reduce": ("all_reduce", lambda c, _, input, n: dist.all_reduce(input[:n], group=c.group)),
    "all_reduce-async": (
        "all_reduce",
        lambda c, _, input, n: dist.all_reduce(input, group=c.group, async_op=True).wait(),
    ),
    "reduce": ("reduce", lambda c, _, input, n: dist.reduce(input[:n], c.ranks[-1], group=c.group)),
    "broadcast": ("broadcast", lambda c, _, input, n: dist.broadcast(input[:n], c.ranks[-1], c.group)),
    "all_gather": (
        "all_gather",
        lambda c, out, input, n: dist.all_gather_into_tensor(out, input[:n], c.group),
    ),
    "all_gather-in_place": ("all_gather", _gather_in_place),
    "gather": ("gather", _gather),
    "scatter": ("scatter", _scatter),
    "reduce_scatter": (
        "reduce_scatter",
        lambda c, out, input, n: dist.reduce_scatter_tensor(out[:n], input, group=c.group),
    ),
    "all_to_all": ("all_to_all", lambda c, out, input, n: dist.all_to_all_single(out, input, group=c.group)),
    "batch_isend_irecv": ("transfer", _ring),
}
#: Given a rank, whether its output and its input are from the pool.
_PLACES: dict[str, Callable[[int], tuple[bool, bool]]] = {
    "pooled": lambda rank: (True, True),
    "rank0_unpooled": lambda rank: (rank > 0, rank > 0),
    "rank0_pooled": lambda rank: (rank == 0, rank == 0),
    "output_pooled": lambda rank: (True, False),
}


def cases(setting: Setting) -> Iterator[Case]:
    has_pool = setting.has("shares_memory")
    forms = [("float32", _SMALL, "pooled"), *(("float32", _LARGE, place) for place in _PLACES)]
    for name, (op, call) in _CALLS.items():
        reduces = "reduce" in op
        for dtype, count, place in [*forms, *[("bfloat16", _LARGE, "pooled")] * reduces][
            : None if has_pool else 1
        ]:
            yield Case(
                op="pool",
                variant=f"{name}-{dtype}-n{count}-{place}",
                run=partial(_same_bits, call=call, dtype=getattr(torch, dtype), count=count, place=place),
                needs=Needs(op, dtype, "sum" if reduces else None),
                skip="it needs two ranks or more" if setting.world_size < 2 else "",
            )
    if setting.strict:
        yield Case(op="pool", variant="fsdp2", run=_fsdp2, needs=Needs(dtype="float32"), patience=3)
    if has_pool:
        for run in (_freed_at_different_times, _levels_off, _outlives_group):
            yield claimed_case("pool", run.__name__[1:], run)
        yield claimed_case("pool", "too_large", _too_large, dtype=None)
        for run in (_other_stream, _record_stream):
            yield claimed_case("pool", f"stream-{run.__name__[1:]}", run, uses_streams=True)


def _pooled(context: Context, host: Tensor) -> Tensor:
    return empty(host.shape, dtype=host.dtype, group=context.group).copy_(host)


def _same_bits(context: Context, call: Call, dtype: torch.dtype, count: int, place: str) -> None:
    length, results = count * context.size + 2 * _GUARD, []
    for are_pooled in ((False, False), _PLACES[place](context.rank)):
        hosts = [values(context, context.rank, length, step, dtype) for step in range(2)]
        output, input = (
            _pooled(context, host) if is_pooled else host.to(context.device)
            for host, is_pooled in zip(hosts, are_pooled, strict=True)
        )
        context.make_late(0)
        call(context, output[_GUARD:-_GUARD], input[_GUARD:-_GUARD], count)
        results.append([each.to("cpu", copy=True) for each in (output, input)])
        for each in (output, input):  # they are the program's again, so no peer may still be reading them
            each.copy_(torch.zeros(length, dtype=dtype))
    for name, expected, got in zip(("output", "input"), *results, strict=True):
        context.expect_equal(f"{name}, against the same call on ordinary tensors,", got, expected)


def _freed_at_different_times(context: Context) -> None:
    """Each rank keeps other tensors, so one grows its pool while another reuses memory."""
    alike, own = random.Random(context.seed), random.Random(context.seed + 1 + context.rank)
    kept: list[tuple[Tensor, int]] = []
    for step in range(2 * ROUNDS):
        tensor = _pooled(context, torch.full((alike.randrange(1, 1 << alike.randrange(4, 20)),), step + 1.0))
        dist.all_reduce(tensor, group=context.group)
        kept.append((tensor, (step + 1) * context.size))
        del tensor
        while kept and (own.random() < 0.4 or step == 2 * ROUNDS - 1):
            got, total = kept.pop(own.randrange(len(kept)))
            context.expect_equal("a tensor that was kept", got, torch.full(got.shape, float(total)))


def _levels_off(context: Context) -> None:
    addresses, steps = set(), 5 * ROUNDS
    for step in range(steps):
        tensor = _pooled(context, torch.ones(20_000 + 1000 * (step % 7)))
        dist.all_reduce(tensor, group=context.group)
        context.synchronize()
        addresses.add(tensor.data_ptr())
    if len(addresses) > steps // 2:
        context.wrong("freed memory is not reused", f"{steps} tensors in turn had {len(addresses)} addresses")


def _outlives_group(context: Context) -> None:
    group: Any = dist.new_group(list(context.ranks))
    tensor = empty(_LARGE, group=group).copy_(torch.ones(_LARGE))
    dist.all_reduce(tensor, group=group)
    context.synchronize()
    context.exchange()
    dist.destroy_process_group(group)
    context.exchange()
    context.keep.append(_pooled(context, torch.zeros(_LARGE)))
    dist.all_reduce(tensor, group=context.group)
    context.expect_equal("the tensor", tensor, torch.full((_LARGE,), float(context.size**2)))


def _too_large(context: Context) -> None:
    """Only one rank asks, and the group goes on."""
    if context.rank == 0:
        try:
            empty(1 << 50, dtype=torch.uint8, group=context.group)
            context.wrong("a petabyte is allocated, so a later access will fail")
        except torch.OutOfMemoryError:
            pass
    dist.all_reduce(ones := _pooled(context, torch.ones(_LARGE)), group=context.group)
    context.expect_equal("the sum", ones, torch.full((_LARGE,), float(context.size)))


def _other_stream(context: Context) -> None:
    """Memory that one stream has yet to read is not given to another."""
    expected, result = values(context, 0, _LARGE), torch.empty(_LARGE, device=context.device)
    with torch.Stream(context.device):
        copy_late(context, tensor := empty(_LARGE, group=context.group), expected)
        result.copy_(tensor)
    del tensor
    _expect_no_reuse(context, result, expected)


def _record_stream(context: Context) -> None:
    expected, result = values(context, 0, _LARGE), torch.empty(_LARGE, device=context.device)
    tensor = _pooled(context, expected)
    context.synchronize()
    with torch.Stream(context.device) as stream:
        copy_late(context, result, torch.zeros(_LARGE))
        result.copy_(tensor)
    tensor.record_stream(stream)
    del tensor
    _expect_no_reuse(context, result, expected)


def _expect_no_reuse(context: Context, result: Tensor, expected: Tensor) -> None:
    litter = [_pooled(context, torch.zeros(_LARGE)) for _ in range(4)]
    context.synchronize()
    context.expect_equal("what the other stream read", result, expected)
    for each in litter:
        context.expect_equal("a later tensor", each, torch.zeros(_LARGE))


def _fsdp2(context: Context) -> None:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    context.require_kernels()
    torch.manual_seed(context.seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(384, 384) for _ in range(3)))
    mesh, weights = DeviceMesh.from_group(context.group, context.device.type), []
    for uses_pool in (False, True):
        sharded = copy.deepcopy(model).to(context.device)
        for module in (*sharded, sharded):
            fully_shard(module, mesh=mesh).set_allocate_memory_from_process_group_for_comm(uses_pool)
        optimizer = torch.optim.SGD(sharded.parameters(), lr=1e-4, foreach=False)
        for step in range(3):
            batch = values(context, context.rank, 4 * 384, step).view(4, -1).to(context.device)
            sharded(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        weights.append([each.to_local() for each in sharded.parameters()])  # type: ignore[attr-defined]
    for expected, got in zip(*weights, strict=True):
        context.expect_equal("a weight, against that without the pool,", got, expected)
