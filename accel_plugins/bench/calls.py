"""Each collective as one rank calls it: its buffers, the call, and the answer that it should give."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from accel_plugins.bench.plan import COLLECTIVES, IN_PLACE_ONLY, Cell
from accel_plugins.support.exact_data import PERIOD, PREMUL_FACTOR, Pattern, Segment, pattern

_REDUCE_OPS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "avg": dist.ReduceOp.AVG,
}
_PATTERN_OPS = {"prod": "product", "mulsum": "premul_sum"}
#: How far each seed moves the data along its pattern.
_SEED_STEP = 101
# Newer torch releases renamed these two, and warn about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass
class TimedCall:
    """One rank's buffers and call for a cell. The backends that are compared share the buffers.

    :param slots: How many calls the buffers have room for. ``moved`` reaches those after the first.
    :param copies: Make a collective of ``IN_PLACE_ONLY`` out of place, by copying its input first.
    """

    cell: Cell
    rank: int
    world_size: int
    device: torch.device
    slots: int = 1
    copies: bool = False

    def __post_init__(self) -> None:
        cell = self.cell
        if cell.collective == "barrier":
            return
        part, whole = cell.count, cell.count * (self.world_size if COLLECTIVES[cell.collective].split else 1)
        output_length = part if cell.collective in ("reduce_scatter", "scatter") else whole
        input_length = part if cell.collective in ("all_gather", "gather") else whole
        if cell.in_place or (cell.collective in IN_PLACE_ONLY and not self.copies):
            shared, mine = self._filled(whole), slice(self.rank * part, (self.rank + 1) * part)
            rows = [
                shared if length == whole else shared[:, mine] for length in (output_length, input_length)
            ]
        else:
            rows = [self._filled(output_length), self._filled(input_length)]
        self._outputs, self._inputs = rows
        self.output, self.input = self._outputs[0], self._inputs[0]

    def _filled(self, length: int) -> torch.Tensor:
        """Return a buffer with a row for each slot."""
        buffer = torch.empty(self.slots * length, dtype=getattr(torch, self.cell.dtype), device=self.device)
        # Timed calls reduce their own results again and again. Whole numbers from 1 up never become
        # subnormal that way, which would slow a CPU down.
        numbers = torch.randint(1, 121, (PERIOD,), generator=torch.Generator().manual_seed(self.rank))
        Segment(numbers.to(buffer.dtype), 0, buffer.numel()).fill(buffer)
        return buffer.view(self.slots, length)

    def moved(self, slot: int) -> TimedCall:
        """Return the same call on another stretch of the buffers."""
        call = copy.copy(self)
        call.output, call.input = self._outputs[slot], self._inputs[slot]
        return call

    def bind(self, group: dist.ProcessGroup) -> Callable[..., Any]:
        """Return the blocking call on ``group``, with nothing left to look up while it is timed."""
        run, cell = self._bind_collective(group), self.cell
        if not self.copies or (cell.collective == "broadcast" and self.rank != cell.root):
            return run

        def copy_and_run(**options: Any) -> Any:
            self.output.copy_(self.input)
            return run(**options)

        return copy_and_run

    def messages(self, group: dist.ProcessGroup) -> list[dist.P2POp]:
        source, destination = self._neighbours()
        send = dist.P2POp(dist.isend, self.input, destination, group)
        return [send, dist.P2POp(dist.irecv, self.output, source, group)]

    def _bind_collective(self, group: dist.ProcessGroup) -> Callable[..., Any]:
        cell, op = self.cell, _reduce_op(self.cell.reduce_op or "sum")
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
                parts = list(self.output.tensor_split(self.world_size)) if is_root else None
                return partial(dist.gather, self.input, parts, cell.root, group)
            case "scatter":
                parts = list(self.input.tensor_split(self.world_size)) if is_root else None
                return partial(dist.scatter, self.output, parts, cell.root, group)
            case "batch_isend_irecv":
                return partial(_exchange, self.messages(group))
            case _:
                return partial(dist.barrier, group)

    def check(self, run: Callable[[], object], seed: int) -> int:
        """Make the call on fresh data, and return how many elements it got wrong."""
        if not self.cell.count:
            run()
            return 0
        cell, start = self.cell, seed * _SEED_STEP
        data = pattern(cell.dtype, _PATTERN_OPS.get(cell.reduce_op or "", cell.reduce_op), self.world_size)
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


def bind_as_group(calls: Sequence[TimedCall], group: dist.ProcessGroup) -> Callable[[], object]:
    """Return a blocking function that makes these calls together, as nearly as torch has a way to."""
    collective = calls[0].cell.collective
    if collective == "batch_isend_irecv":
        return partial(_exchange, [message for call in calls for message in call.messages(group)])
    runs = [call.bind(group) for call in calls]
    if len(runs) == 1:
        return runs[0]

    def coalesced() -> None:
        with dist._coalescing_manager(group):
            for run in runs:
                run()

    def overlapped() -> None:
        for work in [run(async_op=True) for run in runs]:
            work.wait()

    return coalesced if collective in ("all_reduce", "all_gather", "reduce_scatter") else overlapped


def _reduce_op(name: str) -> Any:
    return dist._make_nccl_premul_sum(PREMUL_FACTOR) if name == "mulsum" else _REDUCE_OPS[name]  # type: ignore[attr-defined]


def _exchange(operations: list[dist.P2POp]) -> None:
    for work in dist.batch_isend_irecv(operations):
        work.wait()
