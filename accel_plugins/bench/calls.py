"""Each collective as one rank calls it: its buffers, the call, and the answer that it should give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from accel_plugins.bench.plan import COLLECTIVES, Cell
from accel_plugins.exact_data import PERIOD, Pattern, Segment, pattern

_REDUCE_OPS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "avg": dist.ReduceOp.AVG,
}
#: How far each seed moves the data along its pattern.
_SEED_STEP = 101
# Newer torch releases renamed these two, and warn about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass
class TimedCall:
    """One rank's buffers and call for a cell. The backends that are compared share the buffers."""

    cell: Cell
    rank: int
    world_size: int
    device: torch.device

    def __post_init__(self) -> None:
        cell = self.cell
        if cell.collective == "barrier":
            return
        part, whole = cell.count, cell.count * (self.world_size if COLLECTIVES[cell.collective].split else 1)
        mine = slice(self.rank * part, (self.rank + 1) * part)
        new = partial(torch.empty, dtype=getattr(torch, cell.dtype), device=self.device)
        match cell.collective:
            case "all_reduce" | "broadcast" | "reduce":
                self.input = self.output = new(whole)
            case "all_gather" | "gather":
                self.output = new(whole)
                self.input = self.output[mine] if cell.in_place else new(part)
            case "reduce_scatter" | "scatter":
                self.input = new(whole)
                self.output = self.input[mine] if cell.in_place else new(part)
            case _:
                self.input, self.output = new(whole), new(whole)
        # Timed calls reduce their own results again and again. Whole numbers from 1 up never become
        # subnormal that way, which would slow a CPU down.
        numbers = torch.randint(1, 121, (PERIOD,), generator=torch.Generator().manual_seed(self.rank))
        for buffer in (self.output, self.input):
            Segment(numbers.to(buffer.dtype), 0, buffer.numel()).fill(buffer)

    def bind(self, group: dist.ProcessGroup) -> Callable[[], object]:
        """Return the blocking call on ``group``, with nothing left to look up while it is timed."""
        cell = self.cell
        op = _REDUCE_OPS[cell.reduce_op or "sum"]
        is_root = self.rank == cell.root
        match cell.collective:
            case "all_reduce":
                return partial(dist.all_reduce, self.output, op, group)
            case "all_gather":
                return partial(_all_gather, self.output, self.input, group)
            case "reduce_scatter":
                return partial(_reduce_scatter, self.output, self.input, op, group)
            case "all_to_all":
                return partial(dist.all_to_all_single, self.output, self.input, group=group)
            case "broadcast":
                return partial(dist.broadcast, self.output, cell.root, group)
            case "reduce":
                return partial(dist.reduce, self.output, cell.root, op, group)
            case "gather":
                parts = list(self.output.split(cell.count)) if is_root else None
                return partial(dist.gather, self.input, parts, cell.root, group)
            case "scatter":
                parts = list(self.input.split(cell.count)) if is_root else None
                return partial(dist.scatter, self.output, parts, cell.root, group)
            case "batch_isend_irecv":
                source, destination = self._neighbours()
                send = dist.P2POp(dist.isend, self.input, destination, group)
                receive = dist.P2POp(dist.irecv, self.output, source, group)
                return partial(_exchange, [send, receive])
            case _:
                return partial(dist.barrier, group)

    def check(self, run: Callable[[], object], seed: int) -> int:
        """Make the call on fresh data, and return how many elements it got wrong."""
        if self.cell.collective == "barrier":
            run()
            return 0
        cell, start = self.cell, seed * _SEED_STEP
        data = pattern(cell.dtype, "product" if cell.reduce_op == "prod" else cell.reduce_op, self.world_size)
        parts = list(zip(self._expected(data, start), self.output.split(cell.count), strict=False))
        for expected, part in parts:
            expected.poison().fill(part)
        data.segment(self.rank, start, self.input.numel()).fill(self.input)
        run()
        return sum(expected.count_wrong(part) for expected, part in parts)

    def _expected(self, data: Pattern, start: int) -> list[Segment]:
        """Return what each part of the output should hold, or nothing if this rank gets no result."""
        cell = self.cell
        sources: Sequence[int | None]
        match cell.collective:
            case "reduce" | "gather" if self.rank != cell.root:
                sources = []
            case "all_reduce" | "reduce" | "reduce_scatter":
                sources = [None]
            case "all_gather" | "gather" | "all_to_all":
                sources = range(self.world_size)
            case "broadcast" | "scatter":
                sources = [cell.root or 0]
            case _:
                sources = [self._neighbours()[0]]
        if cell.collective in ("reduce_scatter", "all_to_all", "scatter"):
            start += self.rank * cell.count
        return [data.segment(source, start, cell.count) for source in sources]

    def _neighbours(self) -> tuple[int, int]:
        """Return whom this rank receives from and sends to, in a ring of the ranks that take part."""
        ring = self.cell.pair or range(self.world_size)
        position = ring.index(self.rank)
        return ring[position - 1], ring[(position + 1) % len(ring)]


def _exchange(operations: list[dist.P2POp]) -> None:
    for work in dist.batch_isend_irecv(operations):
        work.wait()
