"""``symm_mem``'s fused operators: alone, and in the graphs of Inductor's async tensor parallel."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from accel_plugins.conformance.case import Case
from accel_plugins.conformance.cases.frameworks import job
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.setting import Needs, Setting

GATHER, SCATTER = "fused_all_gather_matmul", "fused_matmul_reduce_scatter"
_COLLECTIVES = {GATHER: "all_gather", SCATTER: "reduce_scatter"}
#: The shape of one rank's part of what travels, and the dimension along which the parts lie.
_SMALL = [((5, 7), 0), ((5, 7), 1), ((2, 3, 7), 0), ((2, 3, 7), 1), ((2, 3, 7), 2), ((1, 1), 0), ((0, 7), 0)]
#: Enough rows and bytes to travel in several pieces, which are uneven.
_LARGE = [((517, 521), 0), ((517, 521), 1), ((3, 173, 521), 1)]
#: The length of the dimension that doesn't travel.
_OTHER = 6


@dataclass(frozen=True)
class Fused:
    """One call of an operator.

    :param is_transposed: The factors' last two dimensions are stored the other way round.
    :param is_uneven: The ranks' weights differ in the length of the dimension that doesn't travel.
    """

    op: str
    shape: tuple[int, ...]
    dim: int
    dtype: str = "float32"
    reduce_op: str = "sum"
    weights: int = 1
    returns_gathered: bool = True
    is_transposed: bool = False
    is_uneven: bool = False

    def other(self, rank: int) -> int:
        return _OTHER + rank * self.is_uneven


def cases(setting: Setting) -> Iterator[Case]:
    for case in _cases():
        if setting.device_type in ("cuda", "xpu"):
            yield replace(case, skip=f"on {setting.device_type} these are torch's own, and use no backend")
        elif not (case.uses_streams and setting.device_type == "cpu"):
            yield case


def _cases() -> Iterator[Case]:
    for op in _COLLECTIVES:
        yield from (_case(Fused(op, *each)) for each in (*_SMALL, *_LARGE))
        for call in (Fused(op, *_SMALL[0]), Fused(op, *_LARGE[0])):
            yield from (_case(replace(call, dtype=dtype)) for dtype in ("bfloat16", "float16", "float64"))
            yield _case(replace(call, is_transposed=True), "transposed")
            yield _case(replace(call, is_uneven=True), "uneven_weights")
            if op == GATHER:
                yield _case(replace(call, weights=3), "three_weights")
                yield _case(replace(call, returns_gathered=False), "products_only")
            else:
                yield _case(replace(call, reduce_op="avg"), "avg")
            yield from (_case(call, ranks=ranks) for ranks in ((1,), (1, 2), (2, 0)))
            yield _case(call, "late_peer", _with_late_peers)
            yield replace(_case(call, "stream", _on_a_side_stream), uses_streams=True)
        yield _case(Fused(op, *_SMALL[0]), "bad_calls", _after_bad_calls)
    yield job.case("async_tensor_parallel", "inductor_pass", tensor_parallel, needs=_needs(GATHER, "float32"))


def _case(
    call: Fused,
    word: str = "",
    run: Callable[..., None] | None = None,
    ranks: tuple[int, ...] | None = None,
) -> Case:
    words = (call.dtype, "n" + "x".join(map(str, call.shape)), f"dim{call.dim}", word)
    return Case(
        op=call.op,
        variant="-".join(filter(None, words)),
        run=partial(run or _check, call=call),
        needs=replace(_needs(call.op, call.dtype), nbytes=0 if 0 in call.shape else None),
        ranks=ranks,
    )


def _needs(op: str, dtype: str) -> Needs:
    return Needs(_COLLECTIVES[op], dtype, forms=("fused",))


def _operator(name: str) -> Any:
    importlib.import_module("torch.distributed._symmetric_memory")  # defines them
    return getattr(torch.ops.symm_mem, name)


def _factors(context: Context, call: Fused, rank: int, step: int) -> list[Tensor]:
    """Return a rank's A and its Bs. They hold -1, 0 and 1, so that sums are exact in any order."""
    shape = list(call.shape)
    if call.op == GATHER:
        width = shape[-1] * (context.size if call.dim == len(shape) - 1 else 1)
        shapes = [shape, *([width, call.other(rank) + index] for index in range(call.weights))]
    else:
        shape[call.dim] *= context.size
        shapes = [[*shape[:-1], call.other(rank)], [call.other(rank), shape[-1]]]
    generator = torch.Generator().manual_seed(context.seed + step * context.size + rank)
    factors = [
        torch.randint(-1, 2, each, generator=generator).to(getattr(torch, call.dtype)) for each in shapes
    ]
    return [each.mT.contiguous().mT for each in factors] if call.is_transposed else factors


def _expected(context: Context, call: Fused, step: int) -> list[Tensor | None]:
    everyones = [
        [each.double() for each in _factors(context, call, rank, step)] for rank in range(context.size)
    ]
    if call.op == GATHER:
        gathered = torch.cat([factors[0] for factors in everyones], call.dim)
        products = [gathered @ weight for weight in everyones[context.rank][1:]]
        return [gathered if call.returns_gathered else None, *products]
    total = torch.stack([left @ right for left, right in everyones]).sum(0)
    return [total.tensor_split(context.size, call.dim)[context.rank]]


def _make(context: Context, call: Fused, factors: list[Tensor]) -> list[Tensor | None]:
    (left, *rights), name = factors, context.group.group_name
    if call.op == SCATTER:
        return [_operator(SCATTER)(left, *rights, call.reduce_op, call.dim, name)]
    gathered, products = _operator(GATHER)(left, rights, call.dim, name, return_A=call.returns_gathered)
    return [gathered, *products]


def _compare(context: Context, call: Fused, results: list[Tensor | None], step: int = 0) -> None:
    names = ["the gathered A", *["a product"] * call.weights] if call.op == GATHER else ["the output"]
    for name, got, expected in zip(names, results, _expected(context, call, step), strict=True):
        if got is None or expected is None:
            context.expect_equal(f"absence of {name}", got is None, expected is None)
        elif call.reduce_op == "avg":  # libraries may multiply by the reciprocal
            torch.testing.assert_close(got.cpu(), (expected / context.size).to(getattr(torch, call.dtype)))
        else:  # adding 0 drops the sign of a zero, which depends on the order of a sum
            context.expect_equal(name, got.cpu() + 0, expected.to(getattr(torch, call.dtype)) + 0)


def _check(context: Context, call: Fused, step: int = 0, before: Callable[[], object] = tuple) -> None:
    context.require_kernels()
    originals = _factors(context, call, context.rank, step)
    factors = [each.to(context.device, copy=True) for each in originals]
    before()
    results = _make(context, call, factors)
    _compare(context, call, results, step)
    for factor, original in zip(factors, originals, strict=True):
        context.expect_equal("an input", factor, original)
    # Inductor asserts that a result has the strides of torch's meta kernel.
    for got, traced in zip(
        results, _make(context, call, [each.to("meta") for each in originals]), strict=True
    ):
        if got is not None and traced is not None and got.numel():
            context.expect_equal("strides", got.squeeze().stride(), traced.squeeze().stride())


def _with_late_peers(context: Context, call: Fused) -> None:
    for rank in range(context.size):
        _check(context, call, step=rank, before=partial(context.make_late, rank))


def _on_a_side_stream(context: Context, call: Fused) -> None:
    """The inputs come from queued work and are overwritten at once. Nothing waits on the host in between."""
    context.require_kernels()
    steps = [
        [each.to(context.device) for each in _factors(context, call, context.rank, step)] for step in (0, 1)
    ]
    factors = [torch.zeros_like(each) for each in steps[0]]
    context.synchronize()
    with torch.Stream(context.device):
        results = []
        for values in steps:
            for factor, value in zip(factors, values, strict=True):
                factor.copy_(value)
            results.append(_make(context, call, factors))
        for factor in factors:
            factor.zero_()
        for step, each in enumerate(results):
            _compare(context, call, each, step)


def _after_bad_calls(context: Context, call: Fused) -> None:
    _check(context, call)
    left, right = (each.to(context.device) for each in _factors(context, call, context.rank, 0))
    bad = {
        "a dimension that A lacks": (replace(call, dim=2), [left, right]),
        "a vector as A": (call, [left[0], right]),
        "factors that don't fit": (call, [left, right[1:]]),
        "factors of two dtypes": (call, [left, right.half()]),
    }
    if call.op == SCATTER:
        bad["the reduce op max"] = (replace(call, reduce_op="max"), [left, right])
    if call.op == SCATTER and context.size > 1:
        bad["rows that the ranks can't share"] = (call, [left[1:], right])
    for step, (what, arguments) in enumerate(bad.items(), 1):
        try:
            _make(context, *arguments)
        except (ValueError, RuntimeError, IndexError):
            _check(context, call, step)
        else:
            context.advise("accepted a bad call", f"it accepted {what}")


def tensor_parallel(place: job.Job) -> job.Results:
    """Train a sequence-parallel model. Its graphs run on eager kernels, so it needs no code generator."""
    from torch._dynamo.backends.common import aot_autograd
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def mlp() -> torch.nn.Module:
        up, down = (job.WIDTH, 2 * place.size), (2 * place.size, job.WIDTH)
        layers = torch.nn.Linear(*up, bias=False), torch.nn.Tanh(), torch.nn.Linear(*down, bias=False)
        return job.seeded(torch.nn.Sequential(*layers))

    _check(place.context, Fused(GATHER, *_SMALL[0]))  # a backend without the operators refuses here
    model, reference = mlp().to(place.device), mlp()
    plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "2": RowwiseParallel(output_layouts=Shard(0))}
    parallelize_module(model, place.mesh(place.size), plan)
    graphs: list[set[str]] = []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=aot_autograd(fw_compiler=partial(_fuse, graphs)), fullgraph=True)
    for step in range(job.STEPS):
        inputs = job.batch(place, step).requires_grad_()
        own = place.own(inputs.detach()).requires_grad_()
        output, expected = compiled(own), reference(inputs)
        output.square().sum().backward()
        expected.square().sum().backward()
        assert own.grad is not None and inputs.grad is not None
        yield job.Result("the output", output, expected.chunk(place.size)[place.rank])
        yield job.Result("the input's gradient", own.grad, inputs.grad.chunk(place.size)[place.rank])
    for got, wanted in zip(model.parameters(), reference.parameters(), strict=True):
        assert got.grad is not None and wanted.grad is not None
        yield job.Result("a weight's gradient", got.grad, wanted.grad)
    if graphs != [set(_COLLECTIVES)] * 2:
        place.context.skip(f"the pass of torch {torch.__version__} left a collective of this model unfused")


def _fuse(graphs: list[set[str]], module: torch.fx.GraphModule, inputs: object) -> Any:
    """Run Inductor's pass on a graph, and note which of the operators it has put in."""
    from functorch.compile import make_boxed_func
    from torch._inductor.fx_passes.micro_pipeline_tp import micro_pipeline_tp_pass
    from torch._inductor.fx_passes.post_grad import remove_noop_ops, view_to_reshape
    from torch.distributed._symmetric_memory import _test_mode

    remove_noop_ops(module.graph)
    view_to_reshape(module)
    # The pass asks for a torch that was built with NCCL, and for a group that has symmetric memory.
    with mock.patch("torch.distributed.is_nccl_available", return_value=True), _test_mode():
        micro_pipeline_tp_pass(module.graph)
    module.recompile()
    graphs.append({op for op in _COLLECTIVES if op in module.code})
    return make_boxed_func(module.forward)
