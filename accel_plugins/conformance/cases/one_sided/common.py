"""What the cases of the pool, of symmetric memory and of windows share. A device needs only to copy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from accel_plugins.api.errors import SetupError
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.setting import Needs

#: A faulty backend can win a race by luck.
ROUNDS = 20
_BUSY_KERNELS = 8
#: The first case may have to compile what torch needs in C++.
_PATIENCE = 3


def claimed_case(
    op: str,
    variant: str,
    run: Callable[..., object],
    *arguments: Any,
    dtype: str | None = "float32",
    **more: Any,
) -> Case:
    """Return the case that calls ``run(context, *arguments)`` on a backend that shares memory."""

    def run_on_one_island(context: Context) -> None:
        try:
            run(context, *arguments)
        except SetupError as error:
            if not is_about_islands(error):
                raise
            context.skip("the group has several islands")

    needs = Needs(dtype=dtype, flags=("shares_memory",))
    return Case(op=op, variant=variant, run=run_on_one_island, needs=needs, patience=_PATIENCE, **more)


def is_about_islands(error: Exception) -> bool:
    return isinstance(error, SetupError) and "several islands" in str(error)


def values(
    context: Context, rank: int, count: int, step: int = 0, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return a rank's values on the host. The order in which floats are added shows in their sum's bits."""
    generator = torch.Generator().manual_seed(context.seed + 1009 * step + rank)
    return torch.randn(count, generator=generator, device="cpu").mul_(100).to(dtype)


def symmetric(context: Context, count: int, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Any]:
    """Return zeros in symmetric memory and their handle, once all ranks have theirs."""
    import torch.distributed._symmetric_memory as symm_mem

    tensor = symm_mem.empty(count, dtype=dtype, device=context.device)
    tensor.copy_(torch.zeros(count, dtype=dtype))
    context.synchronize()
    context.exchange()  # the first allocation may compile
    return tensor, symm_mem.rendezvous(tensor, context.group)


def copy_late(context: Context, target: Tensor, source: Tensor) -> None:
    """Queue a copy from the host behind other work, so that it is still to come when this returns."""
    on_device, busy = source.to(context.device), torch.ones(256, 256).to(context.device)
    result = torch.empty_like(busy)
    for _ in range(_BUSY_KERNELS):
        torch.mm(busy, busy, out=result)
    target.copy_(on_device)


@contextlib.contextmanager
def refused(context: Context, what: str, saying: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if is_about_islands(error):
            raise
        if saying not in str(error):
            context.wrong(f"the error for {what} doesn't say why", f"{what} gave: {error}")
    else:
        context.wrong(f"{what} is accepted")


def neighbours(context: Context) -> tuple[int, int]:
    """Return the next rank and the previous one."""
    return (context.rank + 1) % context.size, (context.rank - 1) % context.size
