"""What the derived algorithms are written in: peers, shares of a tensor, trees, exchanges and scratch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch

from accel_plugins.engine.execution.route import Exchange, Span
from accel_plugins.engine.planning.draft import Draft

#: The largest scratch buffer, whatever the size of the message or the group. A call needs under thrice this.
SCRATCH_BYTES = 4 << 20
#: The most ranks that one step sends to, and the most that it receives from.
PEERS_AT_ONCE = 8

Edges = Iterable[tuple[Span, int]]
Item = TypeVar("Item")


class Shares:
    """A span in one nearly equal share for each rank. Indices wrap round, and no list is made."""

    def __init__(self, span: Span, size: int) -> None:
        self._span, self._size = span, size

    def __getitem__(self, index: int) -> Span:
        return self.run(index, 1)[0]

    def run(self, first: int, count: int) -> list[Span]:
        return [self._span.part(*each) for each in bounds(self._span.length, self._size, first, count)]


def bounds(length: int, size: int, first: int, count: int) -> list[tuple[int, int]]:
    """Return the start and stop of ``count`` shares from ``first`` on, or two pairs if they wrap round."""
    share, longer = divmod(length, size)
    first, stop = first % size, first % size + count
    arcs = [(first, stop)] if stop <= size else [(first, size), (0, stop - size)]
    return [(low * share + min(low, longer), high * share + min(high, longer)) for low, high in arcs]


class Branch(NamedTuple):
    """An edge of a tree: the rank at its other end, and the run of ranks below it."""

    peer: int
    first: int
    ranks: int


class Links:
    """One rank's place in a group, and the steps that it adds to a draft for one collective."""

    def __init__(self, draft: Draft, rank: int, size: int, device: torch.device, on_fallback: bool) -> None:
        self.draft, self.rank, self.size, self.device = draft, rank, size, device
        #: The powers of two below the group's size.
        self.distances = [1 << power for power in range((size - 1).bit_length())]
        self._on_fallback = on_fallback
        self._buffers: dict[tuple[str, torch.dtype], Span] = {}

    def at(self, distance: int) -> int:
        return (self.rank + distance) % self.size

    def exchange(self, sends: Edges = (), recvs: Edges = ()) -> None:
        outgoing, incoming = ([edge for edge in side if edge[0].length] for side in (sends, recvs))
        if outgoing or incoming:
            self.draft.steps.append(Exchange(outgoing, incoming, self._on_fallback))

    def shift(self, distance: int, outgoing: Sequence[Span], incoming: Sequence[Span]) -> None:
        """Send to the rank ``distance`` ahead, and receive from the one as far behind."""
        ahead, behind = self.at(distance), self.at(-distance)
        self.exchange([(span, ahead) for span in outgoing], [(span, behind) for span in incoming])

    def windows(self) -> Iterator[tuple[list[int], list[int]]]:
        """Yield all peers, a few at a time: those to send to, and those that send to this rank meanwhile."""
        for distances in few_at_a_time(range(1, self.size)):
            yield [self.at(each) for each in distances], [self.at(-each) for each in distances]

    def exchange_with_all(self, outgoing: Callable[[int], Span], incoming: Callable[[int], Span]) -> None:
        """Send each peer its span, and receive one from it."""
        for targets, sources in self.windows():
            self.exchange(
                [(outgoing(peer), peer) for peer in targets], [(incoming(peer), peer) for peer in sources]
            )

    def tree(self, root: int, reach: int | None = None) -> tuple[Branch | None, list[Branch]]:
        """Return the edge to this rank's parent in a binomial tree, and those to its children, nearest first.

        :param reach: The most ranks below any edge. The root takes on more children: with 1, all ranks.
        """
        place, most = (self.rank - root) % self.size, 1 << (reach or self.size).bit_length() - 1
        below = self.ranks_below(place, most)
        starts = [*(each for each in self.distances if each < min(below, most)), *range(most, below, most)]
        children = [Branch(self.at(d), self.at(d), self.ranks_below(place + d, most)) for d in starts]
        if not place:
            return None, children
        return Branch(self.at(-(place & -place)) if place % most else root, self.rank, below), children

    def ranks_below(self, place: int, most: int) -> int:
        """Count the subtree of the rank ``place`` ahead of the root, itself included."""
        return min(place & -place, most, self.size - place) if place else self.size

    def scratch(self, purpose: str, like: Span, length: int, dtype: torch.dtype | None = None) -> Span:
        """Return scratch, which is the same memory each time that it is wanted for this purpose."""
        key = purpose, dtype or like.buffer.dtype
        if key not in self._buffers or self._buffers[key].length < length:
            self._buffers[key] = self.draft.scratch(length, key[1], like.buffer.device)
        return self._buffers[key].part(0, length)

    def copy(self, target: Span, source: Span) -> None:
        if target != source:
            self.draft.copy(target, source)

    def pack(self, target: Span, spans: Iterable[Span]) -> Span:
        """Copy spans to the start of ``target``, neighbours in one step. Return the part that they fill."""
        runs: list[Span] = []
        for span in spans:
            if runs and runs[-1].buffer is span.buffer and runs[-1].start + runs[-1].length == span.start:
                runs[-1] = Span(span.buffer, runs[-1].start, runs[-1].length + span.length)
            else:
                runs.append(span)
        lengths = [run.length for run in runs]
        for part, run in zip(target.parts(lengths), runs, strict=True):
            self.copy(part, run)
        return target.part(0, sum(lengths))


class Turn(NamedTuple):
    """One step of recursive doubling. What is received and not combined is the total."""

    peer: int
    sends: bool
    receives: bool
    combines: bool


def doubling_turns(rank: int, size: int) -> list[Turn]:
    """Return the steps after which every rank holds all ranks' values, each combined once.

    The first ranks pair up so that a power of two is left, and one of each pair waits for the total.
    """
    levels = size.bit_length() - 1
    pairs = size - (1 << levels)
    if rank < 2 * pairs and rank % 2:
        return [Turn(rank - 1, True, False, False), Turn(rank - 1, False, True, False)]
    place = max(rank // 2, rank - pairs)
    others = [place ^ 1 << level for level in range(levels)]
    turns = [Turn(other + min(other, pairs), True, True, True) for other in others]
    if rank < 2 * pairs:
        return [Turn(rank + 1, False, True, True), *turns, Turn(rank + 1, True, False, False)]
    return turns


def few_at_a_time(items: Sequence[Item]) -> list[Sequence[Item]]:
    return [items[start : start + PEERS_AT_ONCE] for start in range(0, len(items), PEERS_AT_ONCE)]


def fitting(dtype: torch.dtype, copies: int = 1) -> int:
    """Return the length of which so many ``copies`` fit in one scratch buffer."""
    return max(SCRATCH_BYTES // dtype.itemsize // max(copies, 1), 1)
