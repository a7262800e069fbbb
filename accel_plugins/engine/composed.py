"""Collectives made of a vendor's other collectives, for a library that can't send and receive."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from accel_plugins.engine.arithmetic import reduce_into
from accel_plugins.engine.derived import SCRATCH_BYTES
from accel_plugins.engine.device import equal_parts
from accel_plugins.engine.link import Link
from accel_plugins.engine.native import Route

FindNative = Callable[[str, torch.dtype, str | None], Route | None]


def composed_route(
    link: Link, native: FindNative, op: str, dtype: torch.dtype, reduce_op: str | None
) -> Route | None:
    """Return a route for ``op`` that stays on the device, if the vendor's collectives allow one."""
    if op == "barrier":
        return _barrier(link, native)
    if op in ("reduce", "reduce_scatter") and (all_reduce := native("all_reduce", dtype, reduce_op)):
        return getattr(_FromAllReduce(link, all_reduce), op)
    all_gather = native("all_gather", dtype, None)
    if all_gather is None and (broadcast := native("broadcast", dtype, None)):
        all_gather = _all_gather_by_broadcasts(link, broadcast)
    return all_gather and getattr(_FromAllGather(link, all_gather), op, None)


def _barrier(link: Link, native: FindNative) -> Route | None:
    if all_gather := native("all_gather", torch.uint8, None):
        return lambda: all_gather(*_empty(link, link.size + 1, torch.uint8).split([link.size, 1]))
    for support in link.supports("all_reduce"):
        for dtype in (getattr(torch, name) for name in sorted(support.dtypes)):
            if all_reduce := native("all_reduce", dtype, op := min(support.reduce_ops)):
                return lambda: all_reduce(_empty(link, 1, dtype), op)
    return None


def _empty(link: Link, count: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(count, dtype=dtype, device=link.device)


def _all_gather_by_broadcasts(link: Link, broadcast: Route) -> Route:
    def all_gather(output: Tensor, input: Tensor) -> None:
        shares = equal_parts(output, link.size)
        shares[link.rank].copy_(input)
        for root, share in enumerate(shares):
            broadcast(share, root)

    return all_gather


class _FromAllReduce:
    def __init__(self, link: Link, all_reduce: Route) -> None:
        self._link, self._all_reduce = link, all_reduce

    def reduce(self, tensor: Tensor, op: str, root: int) -> None:
        self._all_reduce(tensor if self._link.rank == root else self._link.limits.join([tensor]), op)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str) -> None:
        self._all_reduce(total := self._link.limits.join([input]), op)
        output.copy_(equal_parts(total, self._link.size)[self._link.rank])


class _FromAllGather:
    """Shows every rank all the data, a block at a time, and lets each keep what it needs."""

    def __init__(self, link: Link, all_gather: Route) -> None:
        self._link = link
        self.all_gather = all_gather

    def broadcast(self, tensor: Tensor, root: int) -> None:
        for span, values in self._blocks(tensor):
            if self._link.rank != root:
                tensor[span].copy_(values[root])

    def gather(self, output: Tensor | None, input: Tensor, root: int) -> None:
        size = input.numel() * self._link.size
        self.all_gather(input.new_empty(size) if output is None else output, input)

    def scatter(self, output: Tensor, input: Tensor | None, root: int) -> None:
        whole = output.new_empty(output.numel() * self._link.size) if input is None else input
        self.broadcast(whole, root)
        output.copy_(equal_parts(whole, self._link.size)[self._link.rank])

    def all_to_all(self, output: Tensor, input: Tensor) -> None:
        for owner, share in enumerate(equal_parts(input, self._link.size)):
            self.gather(output if owner == self._link.rank else None, share, owner)

    def all_reduce(self, tensor: Tensor, op: str) -> None:
        self._reduce(tensor, tensor, op)

    def reduce(self, tensor: Tensor, op: str, root: int) -> None:
        self._reduce(tensor if self._link.rank == root else None, tensor, op)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str) -> None:
        for owner, share in enumerate(equal_parts(input, self._link.size)):
            self._reduce(output if owner == self._link.rank else None, share, op)

    def _reduce(self, output: Tensor | None, input: Tensor, op: str) -> None:
        for span, values in self._blocks(input):
            if output is not None:
                reduce_into(output[span], values, op, self._link.limits)

    def _blocks(self, tensor: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
        size = self._link.size
        step = max(SCRATCH_BYTES // size // tensor.itemsize, 1)
        for start in range(0, tensor.numel(), step):
            block = tensor[span := slice(start, start + step)]
            self.all_gather(gathered := block.new_empty(block.numel() * size), block)
            yield span, list(equal_parts(gathered, size))
