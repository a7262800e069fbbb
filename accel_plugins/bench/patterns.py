"""Data that depends on rank and position, and whose reduction is exact in every dtype and order."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from accel_plugins.bench.plan import Cell

# A pattern repeats with this prime period, so a part that lands at a wrong offset shows.
PERIOD = 1009
# int8 and bfloat16 hold every whole number up to this, so no partial sum may pass it.
LARGEST = 120
#: Fills an output before a checked call. No right answer contains it.
POISON = 125

_REDUCTIONS = {
    "sum": torch.sum,
    "prod": torch.prod,
    "min": torch.amin,
    "max": torch.amax,
    "avg": torch.mean,
}


class Patterns:
    """Every rank's input to one call, and their reduction, on the CPU."""

    def __init__(self, cell: Cell, world_size: int, seed: int) -> None:
        self._dtype = getattr(torch, cell.dtype)
        self._reduce_op = cell.reduce_op
        self._periods = _draw(cell.reduce_op, world_size, torch.Generator().manual_seed(seed))

    def of(self, rank: int, count: int, start: int = 0) -> Tensor:
        """Return ``count`` elements of a rank's input, from ``start`` on."""
        return self._repeat(self._periods[rank], count, start)

    def reduced(self, count: int, start: int = 0) -> Tensor:
        assert self._reduce_op is not None
        reduction = _REDUCTIONS[self._reduce_op]
        return self._repeat(reduction(self._periods.double(), dim=0), count, start)  # type: ignore[operator]

    def _repeat(self, period: Tensor, count: int, start: int) -> Tensor:
        return period.roll(-(start % PERIOD)).to(self._dtype).repeat(math.ceil(count / PERIOD))[:count]


def count_wrong(got: Tensor, expected: Tensor, cell: Cell, world_size: int) -> int:
    got = got.cpu()
    if torch.equal(got, expected):
        return 0
    if cell.reduce_op == "avg":
        # A backend may divide first, and round each rank's term.
        tolerance = torch.finfo(got.dtype).eps * (1 + math.sqrt(world_size))
        return int((~torch.isclose(got, expected, rtol=tolerance, atol=0)).sum())
    return int((got != expected).sum())


def _draw(reduce_op: str | None, world_size: int, generator: torch.Generator) -> Tensor:
    shape = (world_size, PERIOD)
    turn = torch.arange(world_size)[:, None] + torch.arange(PERIOD)
    if reduce_op in ("sum", "avg"):
        terms = torch.randint(1, max(1, LARGEST // world_size) + 1, shape, generator=generator)
        return terms * (turn % math.ceil(world_size / LARGEST) == 0)
    if reduce_op == "prod":
        factors = torch.randint(2, math.isqrt(LARGEST) + 1, shape, generator=generator)
        return torch.where(turn % world_size < 2, factors, 1)
    return torch.randint(1, LARGEST + 1, shape, generator=generator)
