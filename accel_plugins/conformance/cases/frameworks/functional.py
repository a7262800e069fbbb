"""Functional collectives: with autograd, compiled and exported."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import Tensor, nn

from accel_plugins.conformance.case import Case
from accel_plugins.conformance.cases.frameworks.job import ROWS, WIDTH, Job, Result, Results, case, sample
from accel_plugins.conformance.setting import Setting

#: What each collective gives a rank, from the inputs of all.
_REFERENCES: dict[str, Callable[[Sequence[Tensor], int], Tensor]] = {
    "all_reduce": lambda inputs, rank: torch.stack(list(inputs)).sum(0),
    "all_gather": lambda inputs, rank: torch.cat(list(inputs)),
    "all_gather_into_tensor": lambda inputs, rank: torch.cat(list(inputs)),
    "reduce_scatter_tensor": lambda inputs, rank: torch.stack(list(inputs)).sum(0).chunk(len(inputs))[rank],
    "all_to_all_single": lambda inputs, rank: torch.cat([part.chunk(len(inputs))[rank] for part in inputs]),
}


def cases(setting: Setting) -> Iterator[Case]:
    for op in ("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"):
        yield case("functional_autograd", op, autograd, op)
    yield case("expert_parallel", "uneven_splits", expert_parallel)
    yield case("compile", "aot_eager", compiled)
    for op in _REFERENCES:
        yield case("export", op, exported, op)


def _inputs(job: Job, seed: int = 0) -> list[Tensor]:
    return list(sample(seed, job.size, ROWS * job.size, WIDTH))


def _differentiable(op: str, tensor: Tensor, *splits: list[int]) -> Tensor:
    def either(*names: str) -> Callable[..., Tensor]:
        return next(getattr(funcol, name) for name in names if hasattr(funcol, name))

    world = dist.group.WORLD
    if op == "all_gather_into_tensor":
        return either("all_gather_single_autograd", "all_gather_tensor_autograd")(tensor, 0, world)
    if op == "reduce_scatter_tensor":
        reduce_scatter = either("reduce_scatter_single_autograd", "reduce_scatter_tensor_autograd")
        return reduce_scatter(tensor, "sum", 0, world)
    return either("all_to_all_single_autograd")(tensor, *(splits or (None, None)), world)


def autograd(job: Job, op: str) -> Results:
    """Each rank weights its output differently, so a gradient shows which ranks it came from."""
    inputs = [tensor.requires_grad_() for tensor in _inputs(job)]
    outputs = [_REFERENCES[op](inputs, rank) for rank in range(job.size)]
    weights = [sample(rank + 1, *output.shape) for rank, output in enumerate(outputs)]
    expected = torch.autograd.grad(outputs, inputs, weights)[job.rank]

    own = inputs[job.rank].detach().to(job.device, copy=True).requires_grad_()
    output = _differentiable(op, own)
    (gradient,) = torch.autograd.grad((output * weights[job.rank].to(job.device)).sum(), own)
    yield Result("the output", output, outputs[job.rank])
    yield Result("the gradient", gradient, expected)


def expert_parallel(job: Job) -> Results:
    """Each rank holds one expert. The tokens choose theirs, so splits are uneven, and some are zero."""
    experts = sample(1, job.size, WIDTH, WIDTH).requires_grad_()
    tokens = sample(2, job.size, 2 * job.size + 1, WIDTH).requires_grad_()
    choices = (tokens[..., 0].abs() * job.size).long().clamp(max=job.size - 1)
    choices[0] = job.size - 1
    expected = torch.einsum("rti,rtio->rto", tokens, experts[choices])
    token_gradients, expert_gradients = torch.autograd.grad(expected.square().sum(), (tokens, experts))

    expert = experts[job.rank].detach().to(job.device, copy=True).requires_grad_()
    own = tokens[job.rank].detach().to(job.device, copy=True).requires_grad_()
    order = choices[job.rank].argsort(stable=True)
    sent = choices[job.rank].bincount(minlength=job.size).to(job.device)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    arrived = _differentiable("all_to_all_single", own[order], received.tolist(), sent.tolist())
    returned = _differentiable("all_to_all_single", arrived @ expert, sent.tolist(), received.tolist())
    output = returned[order.argsort()]
    gradients = torch.autograd.grad(output.square().sum(), (own, expert))
    yield Result("the output", output, expected[job.rank])
    yield Result("the tokens' gradient", gradients[0], token_gradients[job.rank])
    yield Result("the expert's gradient", gradients[1], expert_gradients[job.rank])


class _Collectives(nn.Module):
    """Plain torch.distributed calls between other operators, which tracing turns into functional ones."""

    def __init__(self, ops: Sequence[str], size: int) -> None:
        super().__init__()
        self.ops, self.size = ops, size

    def forward(self, tensor: Tensor) -> list[Tensor]:
        return [self._call(op, tensor * 2) + 1 for op in self.ops]

    def _call(self, op: str, tensor: Tensor) -> Tensor:
        if op == "all_reduce":
            dist.all_reduce(tensor)
            return tensor
        if op == "all_gather":
            parts = [torch.empty_like(tensor) for _ in range(self.size)]
            dist.all_gather(parts, tensor)
            return torch.cat(parts)
        if op == "all_gather_into_tensor":
            output = tensor.new_empty(len(tensor) * self.size, WIDTH)
            dist.all_gather_into_tensor(output, tensor)
        elif op == "reduce_scatter_tensor":
            output = tensor.new_empty(ROWS, WIDTH)
            dist.reduce_scatter_tensor(output, tensor)
        else:
            output = torch.empty_like(tensor)
            dist.all_to_all_single(output, tensor)
        return output


def compiled(job: Job) -> Results:
    """Needs no code generator for the device: the graph runs on its eager kernels."""
    torch.compiler.reset()
    module = _Collectives(list(_REFERENCES), job.size)
    yield from _check(job, module.ops, torch.compile(module, backend="aot_eager", fullgraph=True))


def exported(job: Job, op: str) -> Results:
    example = _inputs(job)[job.rank].to(job.device, copy=True)
    program = torch.export.export(_Collectives([op], job.size), (example,), strict=False)
    yield from _check(job, [op], program.module())


def _check(job: Job, ops: Sequence[str], program: Callable[[Tensor], list[Tensor]]) -> Results:
    # Data that tracing has not seen shows a collective that was folded into a constant.
    for seed in (1, 2):
        inputs = _inputs(job, seed)
        for op, got in zip(ops, program(inputs[job.rank].to(job.device, copy=True)), strict=True):
            yield Result(op, got, _REFERENCES[op]([tensor * 2 for tensor in inputs], job.rank) + 1)
