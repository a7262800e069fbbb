"""The algorithms that combine the ranks' values.

Each element is combined in one order, on one rank or alike on all, so that all ranks get the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

import torch

from accel_plugins.engine.execution.arithmetic import accumulator
from accel_plugins.engine.execution.route import Divide, Reduce, Scale, Span
from accel_plugins.engine.planning.algorithms import movement
from accel_plugins.engine.planning.algorithms.links import (
    PEERS_AT_ONCE,
    Links,
    Shares,
    doubling_turns,
    few_at_a_time,
    fitting,
)
from accel_plugins.engine.transport.tensors import DeviceLimits

_FILLS = {"direct": movement.fill_directly, "ring": movement.fill_by_ring}


def partial_dtype(dtype: torch.dtype, op: str, limits: DeviceLimits) -> torch.dtype | None:
    """Return the dtype in which a result over some of the ranks loses nothing, if the device has one."""
    wide = dtype if op in ("min", "max") else accumulator(dtype)
    if op == "avg" and not (dtype.is_floating_point or dtype.is_complex):
        return None
    # Widening multiplies by 1, which turns the other half of a complex infinity into NaN.
    return wide if wide is dtype or (limits.stores(wide) and not dtype.is_complex) else None


class Reductions:
    """Plans one reduction with the named algorithm.

    Most first give each rank the result for its share of a block. Those methods put it in ``result``, or
    anywhere if that is ``None``, and return its place.

    :param wide: From ``partial_dtype``. Without one, only ``direct`` and ``bruck`` are possible.
    """

    def __init__(
        self, links: Links, algorithm: str, op: str, dtype: torch.dtype, wide: torch.dtype | None
    ) -> None:
        self._links, self._rank, self._size = links, links.rank, links.size
        self._algorithm, self._op, self._dtype = algorithm, op, dtype
        self._wide, self._widens = wide or dtype, wide not in (None, dtype)
        self._by_windows = wide is not None and links.size - 1 > PEERS_AT_ONCE
        #: The longest share that the algorithm has scratch for. A tree and doubling have no shares.
        self._longest = {
            "doubling": fitting(self._wide),
            "tree": fitting(self._wide, PEERS_AT_ONCE),
            "halving": fitting(self._wide, links.size),
            "ring": fitting(self._wide, 2),
            "bruck": movement.longest_to_deal(dtype, links.size),
            "direct": fitting(wide, PEERS_AT_ONCE)
            if wide and self._by_windows
            else fitting(dtype, links.size - 1),
        }[algorithm]

    def all_reduce(self, tensor: Span) -> None:
        if self._algorithm == "doubling":
            for block in tensor.blocks(self._longest):
                self._by_doubling(block)
            return
        in_place = self._algorithm == "halving" and not self._widens
        # Block by block, so that a reduced share is still in the cache when it is sent.
        for block in [tensor] if in_place else tensor.blocks(self._longest * self._size):
            shares = Shares(block, self._size)
            if self._algorithm == "halving":
                self._by_halving(shares[self._rank], self._widened(block, "total"), self._rank)
            else:
                self._from_shares(shares[self._rank], block.equal_parts(self._size))
            _FILLS.get(self._algorithm, movement.fill_by_bruck)(self._links, shares)

    def reduce(self, tensor: Span, root: int) -> None:
        if self._algorithm == "tree":
            for block in tensor.blocks(self._longest):
                self._by_tree(block, root)
            return
        reach = 1 if self._algorithm == "direct" else self._size
        for block in tensor.blocks(self._longest * self._size):
            result = Shares(block, self._size)[root] if self._rank == root else None
            if self._algorithm == "halving":
                total = self._scratch("total", block, block.length)
                self._links.copy(total, self._widened(block, "total"))
                result = self._by_halving(result, total, self._rank)
            else:
                result = self._from_shares(result, block.equal_parts(self._size))
            movement.gather(self._links, block, result, block.length, root, reach)

    def reduce_scatter(self, output: Span, input: Span) -> None:
        pieces = movement.in_pieces(input, self._size, self._longest)
        for result, shares in zip(output.blocks(self._longest), pieces, strict=True):
            if self._algorithm == "halving":
                # This rank's share comes first, so that no run is split into two messages.
                scratch = self._links.scratch("rotated", input, result.length * self._size)
                rotated = self._links.pack(scratch, [*shares[self._rank :], *shares[: self._rank]])
                self._by_halving(result, self._widened(rotated, "total"), 0)
            else:
                self._from_shares(result, shares)

    def _by_doubling(self, block: Span) -> None:
        links, total = self._links, self._widened(block, "total")
        turns = doubling_turns(self._rank, self._size)
        for turn in (each for each in turns if each.combines):
            theirs = self._scratch("incoming", block, block.length)
            links.exchange([(total, turn.peer)] if turn.sends else (), [(theirs, turn.peer)])
            self._combine(total, [total, theirs] if self._rank < turn.peer else [theirs, total])
        if turns and not turns[0].receives:
            links.exchange([(total, turns[0].peer)])
            links.exchange(recvs=[(block, turns[0].peer)])
        else:
            self._finish(block, total)
            links.exchange([(block, turn.peer) for turn in turns if not turn.receives])

    def _by_tree(self, block: Span, root: int) -> None:
        parent, children = self._links.tree(root)
        total = self._widened(block, "total")
        for branches in few_at_a_time(children):
            parts = self._scratch("incoming", block, block.length * len(branches)).equal_parts(len(branches))
            self._links.exchange(recvs=zip(parts, (branch.peer for branch in branches), strict=True))
            total = self._combine(self._scratch("total", block, block.length), [total, *parts])
        if parent is None:
            self._finish(block, total)
        else:
            self._links.exchange([(total, parent.peer)])

    def _by_halving(self, result: Span | None, total: Span, mine: int) -> Span:
        """Bruck's all_gather backwards, in ``total``, whose share at index ``mine`` is this rank's.

        At each step a rank gives away up to half of the shares that it holds, and adds to those it keeps.
        """
        shares, most = Shares(total, self._size), fitting(self._wide)
        scratch = self._scratch(
            "incoming", total, min(self._size // 2 * shares[0].length, total.length, most)
        )
        for distance in reversed(self._links.distances):
            count = min(distance, self._size - distance)
            runs = (_cut(shares.run(first, count), most) for first in (mine + distance, mine))
            for given, kept in zip_longest(*runs, fillvalue=()):
                incoming = scratch.parts([span.length for span in kept])
                self._links.shift(distance, given, incoming)
                for ours, theirs in zip(kept, incoming, strict=True):
                    self._combine(ours, [ours, theirs])
        return self._finish(result, shares[mine])

    def _from_shares(self, result: Span | None, shares: Sequence[Span]) -> Span:
        if self._algorithm == "ring":
            return self._by_ring(result, shares)
        if self._algorithm == "direct" and self._by_windows:
            return self._window_by_window(result, shares)
        values = (
            movement.deal_by_bruck(self._links, shares) if self._algorithm == "bruck" else self._dealt(shares)
        )
        result = result or values[self._links.at(1)]
        if result.length:
            self._links.draft.steps.append(Reduce(result, values, self._op))
        return result

    def _dealt(self, shares: Sequence[Span]) -> list[Span]:
        """Send each peer its share. Return where each rank's for this one is."""
        mine, peers = shares[self._rank], self._size - 1
        values = self._links.scratch("incoming", mine, mine.length * peers).parts([mine.length] * peers)
        values.insert(self._rank, mine)
        self._links.exchange_with_all(shares.__getitem__, values.__getitem__)
        return values

    def _window_by_window(self, result: Span | None, shares: Sequence[Span]) -> Span:
        """Like ``_dealt``, but add up what a few peers have sent before hearing from the next."""
        mine = shares[self._rank]
        total = self._widened(mine, "total")
        for targets, sources in self._links.windows():
            incoming = self._links.scratch("incoming", mine, mine.length * len(sources))
            recvs = zip(incoming.equal_parts(len(sources)), sources, strict=True)
            self._links.exchange([(shares[peer], peer) for peer in targets], recvs)
            parts = self._widened(incoming, "widened").equal_parts(len(sources))
            total = self._combine(self._scratch("total", mine, mine.length), [total, *parts])
        return self._finish(result, total)

    def _by_ring(self, result: Span | None, shares: Sequence[Span]) -> Span:
        buffers = [self._scratch(purpose, shares[0], shares[0].length) for purpose in ("total", "incoming")]
        total = self._widened(shares[self._rank - 1], "total")
        for step in range(2, self._size + 1):
            share = shares[self._links.at(-step)]
            next_total, theirs = (scratch.part(0, share.length) for scratch in buffers)
            self._links.shift(1, [total], [theirs])
            total = self._combine(next_total, [theirs, self._widened(share, "total")])
        return self._finish(result, total)

    def _scratch(self, purpose: str, beside: Span, length: int) -> Span:
        return self._links.scratch(purpose, beside, length, self._wide)

    def _widened(self, span: Span, purpose: str) -> Span:
        """Return the values in the dtype of partial results: the span itself, if it has that."""
        if not self._widens:
            return span
        wide = self._scratch(purpose, span, span.length)
        if span.length:
            self._links.draft.steps.append(Scale(wide, span, 1))
        return wide

    def _combine(self, target: Span, parts: Sequence[Span]) -> Span:
        if target.length:
            self._links.draft.steps.append(Reduce(target, parts, "sum" if self._op == "avg" else self._op))
        return target

    def _finish(self, result: Span | None, total: Span) -> Span:
        """Turn the total over all ranks into the result, with the one rounding that there is."""
        result = result or (
            self._links.scratch("result", total, total.length, self._dtype) if self._widens else total
        )
        if self._op == "avg" and self._size > 1 and total.length:
            self._links.draft.steps.append(Divide(total, self._size))
        if self._widens and total.length:
            self._links.draft.steps.append(Scale(result, total, 1))
        else:
            self._links.copy(result, total)
        return result


def _cut(run: Sequence[Span], most: int) -> list[Sequence[Span]]:
    """Divide a run between steps that carry at most ``most`` elements."""
    if sum(span.length for span in run) <= most:
        return [run]
    return [[block] for span in run for block in span.blocks(most)]
