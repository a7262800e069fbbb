"""The algorithms that move data and don't combine it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from accel_plugins.engine.execution.route import Span
from accel_plugins.engine.planning.algorithms.links import (
    Branch,
    Edges,
    Links,
    Shares,
    bounds,
    few_at_a_time,
    fitting,
)


def barrier(links: Links) -> None:
    token, echo = links.draft.scratch(2, torch.uint8, links.device).equal_parts(2)
    for distance in links.distances:
        links.shift(distance, [token], [echo])


def broadcast_by_tree(links: Links, tensor: Span, root: int) -> None:
    _down_the_tree(links, root, lambda branch: [(tensor, branch.peer)])


def broadcast_by_halving(links: Links, tensor: Span, root: int) -> None:
    """Scatter down a tree, and all_gather. Nobody is sent a run of shares that it has passed down."""
    shares = Shares(tensor, links.size)
    _down_the_tree(links, root, lambda branch: [(span, branch.peer) for span in shares.run(*branch[1:])])
    for distance in links.distances:
        count = min(distance, links.size - distance)
        they_lack, we_lack = (
            links.ranks_below((rank - root) % links.size, links.size) < distance + count
            for rank in (links.at(-distance), links.rank)
        )
        outgoing, incoming = shares.run(links.rank, count), shares.run(links.at(distance), count)
        links.shift(-distance, outgoing if they_lack else [], incoming if we_lack else [])


def broadcast_directly(links: Links, tensor: Span, root: int) -> None:
    """The root sends each other rank one share, which that rank sends to the rest."""
    shares, nothing = Shares(tensor, links.size - 1), tensor.part(0, 0)

    def share(rank: int) -> Span:
        return nothing if rank == root else shares[rank - (rank > root)]

    if links.rank == root:
        links.exchange_with_all(share, lambda peer: nothing)
    else:
        links.exchange(recvs=[(mine := share(links.rank), root)])
        links.exchange_with_all(lambda peer: nothing if peer == root else mine, share)


def fill_directly(links: Links, shares: Shares) -> None:
    """The ``fill`` functions are an all_gather in place: each rank has its own share, and gets the rest."""
    mine = shares[links.rank]
    links.exchange_with_all(lambda peer: mine, shares.__getitem__)


def fill_by_ring(links: Links, shares: Shares) -> None:
    for step in range(links.size - 1):
        links.shift(1, [shares[links.rank - step]], [shares[links.rank - step - 1]])


def fill_by_bruck(links: Links, shares: Shares, mine: int | None = None) -> None:
    """The run of shares that starts with this rank's, at index ``mine``, doubles at each step."""
    mine = links.rank if mine is None else mine
    for distance in links.distances:
        count = min(distance, links.size - distance)
        links.shift(-distance, shares.run(mine, count), shares.run(mine + distance, count))


def all_gather_rotated(links: Links, output: Span, input: Span) -> None:
    """Bruck's, in scratch that starts with this rank's share, so that no run is split into two messages."""
    rotated, split = links.scratch("rotated", output, output.length), links.rank * input.length
    links.copy(rotated.part(0, input.length), input)
    fill_by_bruck(links, Shares(rotated, links.size), 0)
    ours, before = rotated.parts([output.length - split, split])
    links.copy(output.part(split, output.length), ours)
    links.copy(output.part(0, split), before)


def gather(links: Links, whole: Span | None, mine: Span, length: int, root: int, reach: int) -> None:
    """Collect the shares of ``length`` elements in the root's ``whole``, up ``links.tree(root, reach)``."""
    parent, children = links.tree(root, reach)
    own, edges = _subtree(links, whole, mine, length, parent)
    for branches in few_at_a_time(children):
        links.exchange(recvs=[edge for branch in branches for edge in edges(branch)])
    links.copy(own, mine)
    links.exchange(edges(parent) if parent else ())


def scatter(links: Links, mine: Span, whole: Span | None, root: int, reach: int) -> None:
    own, edges = _subtree(links, whole, mine, mine.length * links.size, links.tree(root, reach)[0])
    _down_the_tree(links, root, edges, reach)
    links.copy(mine, own)


def _subtree(
    links: Links, whole: Span | None, mine: Span, length: int, parent: Branch | None
) -> tuple[Span, Callable[[Branch], Edges]]:
    """Find scratch for the shares of this rank and those below. Return its own, and what takes each edge."""
    start_of_mine = bounds(length, links.size, links.rank, 1)[0][0]
    if parent is None:
        assert whole is not None
        held, origin = whole, 0
    else:
        needed = sum(stop - start for start, stop in bounds(length, links.size, *parent[1:]))
        held, origin = links.scratch("subtree", mine, needed) if parent.ranks > 1 else mine, start_of_mine

    def part(start: int, stop: int) -> Span:
        offset = (start - origin) % length
        return held.part(offset, offset + stop - start)

    def edges(branch: Branch) -> Edges:
        return [(part(*each), branch.peer) for each in bounds(length, links.size, *branch[1:])]

    return part(start_of_mine, start_of_mine + mine.length), edges


def _down_the_tree(
    links: Links, root: int, edges: Callable[[Branch], Edges], reach: int | None = None
) -> None:
    parent, children = links.tree(root, reach)
    links.exchange(recvs=edges(parent) if parent else ())
    for branches in few_at_a_time(sorted(children, key=lambda branch: -branch.ranks)):
        links.exchange([edge for branch in branches for edge in edges(branch)])


def deal_by_bruck(links: Links, shares: Sequence[Span]) -> list[Span]:
    """Send each rank its share, whose length all ranks know. Return where each rank's for this one is.

    The share for the rank ``step`` ahead travels the binary digits of ``step``. The highest goes first, so
    that the shares that travel together lie together.
    """
    size, held = links.size, [shares[links.at(step)] for step in range(links.size)]
    outgoing = links.scratch("outgoing", shares[0], size // 2 * shares[0].length)
    for distance in reversed(links.distances):
        steps = [step for step in range(size) if step & distance]
        lengths = [shares[links.at(step % distance)].length for step in steps]
        incoming = links.scratch(f"from {distance} behind", outgoing, sum(lengths))
        links.shift(distance, [links.pack(outgoing, (held[step] for step in steps))], [incoming])
        for step, part in zip(steps, incoming.parts(lengths), strict=True):
            held[step] = part
    return [held[(links.rank - rank) % size] for rank in range(size)]


def longest_to_deal(dtype: torch.dtype, size: int) -> int:
    """Return the longest share that ``deal_by_bruck`` has scratch for: half of all, once and at each step."""
    return fitting(dtype, size // 2 * ((size - 1).bit_length() + 1))


def all_to_all_by_bruck(links: Links, output: Span, input: Span) -> None:
    most = longest_to_deal(input.buffer.dtype, links.size)
    for targets, sources in zip(
        *(in_pieces(each, links.size, most) for each in (output, input)), strict=True
    ):
        for target, part in zip(targets, deal_by_bruck(links, sources), strict=True):
            links.copy(target, part)


def in_pieces(whole: Span, size: int, most: int) -> list[Sequence[Span]]:
    """Cut each of ``size`` equal shares into pieces. Return all the first ones, all the second, and so on."""
    return list(zip(*(share.blocks(most) for share in whole.equal_parts(size)), strict=True))
