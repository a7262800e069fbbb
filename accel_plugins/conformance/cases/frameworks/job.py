"""What the framework programs share: their place in the job, a model, and its one-process reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from accel_plugins.conformance.case import Case
from accel_plugins.conformance.context import Context

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

STEPS = 3
#: Not a multiple of 2, 3 or 4, so that shards are uneven.
WIDTH = 7
ROWS = 3
#: Devices and libraries add in different orders. A fault in communication is far larger than that.
_TOLERANCE = 1e-3


class Result(NamedTuple):
    """A value that the ranks computed together, and what one process computes on the CPU."""

    what: str
    got: Tensor
    expected: Tensor


Results = Iterator[Result]


class Job:
    """This rank's view of the default group."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.rank, self.size, self.device = context.rank, context.size, context.device

    def mesh(self, *shape: int) -> DeviceMesh:
        """Return a mesh of all the ranks. It is made once, since its groups last as long as the world."""
        from torch.distributed.device_mesh import init_device_mesh

        meshes = self.context.process.state.setdefault("meshes", {})
        if shape not in meshes:
            names = ("outer", "inner")[-len(shape) :]
            meshes[shape] = init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        return meshes[shape]

    def own(self, tensor: Tensor) -> Tensor:
        """Return this rank's part of a tensor's rows, on the device."""
        return tensor.chunk(self.size)[self.rank].to(self.device, copy=True)


def case(op: str, variant: str, program: Callable[..., Results], *arguments: Any, **members: Any) -> Case:
    """Return the case that compares the results of ``program(job, *arguments)``."""
    # The first case of a kind imports much of torch.
    return Case(op=op, variant=variant, run=partial(_compare, program, arguments), patience=4, **members)


def needs_ranks(size: int, count: int) -> str:
    """Return the reason to skip a case that needs exactly ``count`` ranks, if there is one."""
    return "" if size == count else f"it needs exactly {count} ranks"


def _compare(program: Callable[..., Results], arguments: tuple[Any, ...], context: Context) -> None:
    context.require_kernels()
    for what, result, expected in program(Job(context), *arguments):
        try:
            got = _whole(result).detach().cpu()
            torch.testing.assert_close(got, expected.detach(), rtol=_TOLERANCE, atol=_TOLERANCE / 10)
        except AssertionError as error:
            context.wrong("differs from one process", f"{what}: {' '.join(str(error).split())}")


def sample(seed: int, *shape: int) -> Tensor:
    """Return random values that are the same on every rank."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def seeded(model: nn.Module, seed: int = 0) -> nn.Module:
    with torch.no_grad():
        for index, parameter in enumerate(model.parameters()):
            parameter.copy_(sample(1000 * (seed + 1) + index, *parameter.shape) / 2)
    return model


def block(hidden: int = WIDTH + 4) -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, WIDTH))


def blocks(count: int = 2, hidden: int = WIDTH + 4, seed: int = 0) -> nn.Sequential:
    model = nn.Sequential(*(block(hidden) for _ in range(count)))
    seeded(model, seed)
    return model


def batch(job: Job, step: int) -> Tensor:
    """Return one step's rows for all the ranks together."""
    return sample(step, ROWS * job.size, WIDTH)


def train(model: nn.Module, output_at: Callable[[int], Tensor]) -> None:
    """Take a few steps of plain SGD, which, unlike Adam, shows a gradient that is wrongly scaled."""
    for step in range(STEPS):
        output_at(step).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad, alpha=0.05)
                parameter.grad = None


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def parameters(model: nn.Module, reference: nn.Module) -> Results:
    for (name, got), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        yield Result(f"parameter {name}", got, expected)
