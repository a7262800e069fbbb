"""Every collective, from ``transfer`` alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from accel_plugins.engine.execution.route import Exchange, Reduce, Span
from accel_plugins.engine.planning.draft import Draft
from accel_plugins.engine.transport.declaration import Declaration

#: Up to this many bytes, over all ranks, the number of steps costs more than the volume.
SMALL_BYTES = 64 << 10
#: A reduction's scratch memory, whatever the message's size. It grows only to give each peer SMALL_BYTES.
SCRATCH_BYTES = 4 << 20
#: In smaller groups a logarithmic all-to-all saves too few messages to pay for its copies.
_BRUCK_ALL_TO_ALL_RANKS = 8
_IS_SMALL = f"Up to {SMALL_BYTES >> 10} KiB, the number of steps costs more than the volume."
_IS_LARGE = f"Over {SMALL_BYTES >> 10} KiB, each byte should cross the wire as few times as it can."
_FEW_RANKS = "With so few ranks, no other way saves enough messages."

Edges = Iterable[tuple[Span, int]]


class Derived:
    """Adds a collective's steps to a draft. The methods take what Communicator's take, with spans.

    Reductions combine the ranks' values in rank order, so that every rank gets the same bits.
    """

    def __init__(self, draft: Draft, declaration: Declaration, on_fallback: bool) -> None:
        self._draft, self._device, self._on_fallback = draft, declaration.device, on_fallback
        self.rank, self.size = declaration.rank, declaration.size
        # Each rank starts with a different peer, so that no peer is everyone's first.
        self._peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        self._distances = [1 << power for power in range((self.size - 1).bit_length())]

    def barrier(self) -> None:
        self._draft.choose(
            "dissemination", "Each step doubles the number of ranks that are known to be here."
        )
        token, echo = self._draft.scratch(2, torch.uint8, self._device).equal_parts(2)
        for distance in self._distances:
            self._exchange([(token, self._at(distance))], [(echo, self._at(-distance))])

    def broadcast(self, tensor: Span, root: int) -> None:
        if self.size <= 2 or tensor.nbytes <= SMALL_BYTES:
            self._draft.choose("binomial tree", _FEW_RANKS if self.size <= 2 else _IS_SMALL)
            parent, children = self._tree(root)
            self._exchange([], [(tensor, peer) for peer, _ in parent])
            self._exchange([(tensor, peer) for peer, _ in children], [])
            return
        self._draft.choose("scatter and all_gather", _IS_LARGE)
        others = [rank for rank in range(self.size) if rank != root]
        shares = dict(zip(others, tensor.equal_parts(len(others)), strict=True))
        if self.rank == root:
            self._exchange([(shares[peer], peer) for peer in others], [])
            return
        mine, peers = shares[self.rank], [peer for peer in self._peers if peer != root]
        self._exchange([], [(mine, root)])
        self._exchange([(mine, peer) for peer in peers], [(shares[peer], peer) for peer in peers])

    def all_gather(self, output: Span, input: Span) -> None:
        if self._goes_directly(output.nbytes, "Bruck"):
            shares = output.equal_parts(self.size)
            self._exchange([(input, peer) for peer in self._peers], self._with_peers(shares))
            self._draft.copy(shares[self.rank], input)
            return
        # The run of parts that starts with this rank's doubles at each step.
        count, ring = input.length, self._draft.like(output, output.length)
        self._draft.copy(ring.part(0, count), input)
        for distance in self._distances:
            length, start = min(distance, self.size - distance) * count, distance * count
            outgoing, incoming = ring.part(0, length), ring.part(start, start + length)
            self._exchange([(outgoing, self._at(-distance))], [(incoming, self._at(distance))])
        self._rotate(output, ring, self.rank * count)

    def gather(self, output: Span | None, input: Span, root: int) -> None:
        if self._goes_directly(input.nbytes * self.size, "binomial tree"):
            if output is None:
                self._exchange([(input, root)], [])
            else:
                shares = output.equal_parts(self.size)
                self._exchange([], self._with_peers(shares))
                self._draft.copy(shares[root], input)
            return
        subtree, parent, children = self._subtree(input, root)
        self._draft.copy(subtree.part(0, input.length), input)
        self._exchange([], children)
        self._exchange(parent, [])
        if output is not None:
            self._rotate(output, subtree, root * input.length)

    def scatter(self, output: Span, input: Span | None, root: int) -> None:
        if self._goes_directly(output.nbytes * self.size, "binomial tree"):
            if input is None:
                self._exchange([], [(output, root)])
            else:
                shares = input.equal_parts(self.size)
                self._exchange(self._with_peers(shares), [])
                self._draft.copy(output, shares[root])
            return
        subtree, parent, children = self._subtree(output, root)
        if input is not None:
            self._rotate(subtree, input, (self.size - root) * output.length)
        self._exchange([], parent)
        self._exchange(children, [])
        self._draft.copy(output, subtree.part(0, output.length))

    def all_to_all(self, output: Span, input: Span) -> None:
        outputs, inputs = output.equal_parts(self.size), input.equal_parts(self.size)
        if self._goes_directly(input.nbytes, "Bruck", _BRUCK_ALL_TO_ALL_RANKS):
            self.all_to_all_list(outputs, inputs)
            return
        # The part for the rank `step` ahead travels the binary digits of `step`.
        held = [inputs[self._at(step)] for step in range(self.size)]
        for distance in self._distances:
            steps = [step for step in range(self.size) if step & distance]
            outgoing = self._draft.joined([held[step] for step in steps])
            incoming = self._draft.like(outgoing, outgoing.length)
            self._exchange([(outgoing, self._at(distance))], [(incoming, self._at(-distance))])
            for step, part in zip(steps, incoming.equal_parts(len(steps)), strict=True):
                held[step] = part
        for step, part in enumerate(held):
            self._draft.copy(outputs[self._at(-step)], part)

    def all_to_all_v(
        self, output: Span, input: Span, output_counts: Sequence[int], input_counts: Sequence[int]
    ) -> None:
        self.all_to_all_list(output.parts(output_counts), input.parts(input_counts))

    def all_to_all_list(self, outputs: Sequence[Span], inputs: Sequence[Span]) -> None:
        self._draft.choose("direct", "No rank knows the sizes that the others exchange.")
        self._exchange(self._with_peers(inputs), self._with_peers(outputs))
        self._draft.copy(outputs[self.rank], inputs[self.rank])

    def all_reduce(self, tensor: Span, op: str) -> None:
        if tensor.nbytes * self.size <= SMALL_BYTES:
            self._draft.steps.append(Reduce(tensor, self._all_gathered(tensor), op))
            return
        self._draft.choose("reduce_scatter and all_gather", _IS_LARGE)
        scratch = self._scratch(tensor, -(-tensor.length // self.size))
        # Block by block, so that a reduced share is still in the cache when it is sent.
        for block in tensor.blocks(scratch[0].length * self.size):
            shares = block.equal_parts(self.size)
            mine = shares[self.rank]
            self._reduce_shares(mine, shares, op, scratch)
            self._exchange([(mine, peer) for peer in self._peers], self._with_peers(shares))

    def reduce(self, tensor: Span, op: str, root: int) -> None:
        if tensor.nbytes * self.size <= SMALL_BYTES:
            self._draft.choose("gather and a local reduction", _IS_SMALL)
            gathered = self._draft.like(tensor, tensor.length * self.size) if self.rank == root else None
            self.gather(gathered, tensor, root)
            if gathered is not None:
                self._draft.steps.append(Reduce(tensor, gathered.equal_parts(self.size), op))
            return
        self._draft.choose("reduce_scatter and gather", _IS_LARGE)
        scratch = self._scratch(tensor, -(-tensor.length // self.size))
        for block in tensor.blocks(scratch[0].length * self.size):
            shares = block.equal_parts(self.size)
            if self.rank == root:
                self._reduce_shares(shares[root], shares, op, scratch)
                self._exchange([], self._with_peers(shares))
            else:
                result = scratch[0].part(0, shares[self.rank].length)
                self._reduce_shares(result, shares, op, scratch)
                self._exchange([(result, root)], [])

    def reduce_scatter(self, output: Span, input: Span, op: str) -> None:
        if self.size > 3 and input.nbytes * self.size <= SMALL_BYTES:
            start = self.rank * output.length
            mine = [whole.part(start, start + output.length) for whole in self._all_gathered(input)]
            self._draft.steps.append(Reduce(output, mine, op))
            return
        self._draft.choose("direct", _FEW_RANKS if self.size <= 3 else _IS_LARGE)
        scratch = self._scratch(output, output.length)
        blocks = [span.blocks(scratch[0].length) for span in (output, *input.equal_parts(self.size))]
        for result, *shares in zip(*blocks, strict=True):
            self._reduce_shares(result, shares, op, scratch)

    def _goes_directly(self, nbytes: int, otherwise: str, least_ranks: int = 4) -> bool:
        """Choose between sending each part straight to its owner, and a logarithmic algorithm."""
        if self.size >= least_ranks and nbytes <= SMALL_BYTES:
            self._draft.choose(otherwise, _IS_SMALL)
            return False
        self._draft.choose("direct", _FEW_RANKS if self.size < least_ranks else _IS_LARGE)
        return True

    def _reduce_shares(self, result: Span, shares: Sequence[Span], op: str, scratch: Sequence[Span]) -> None:
        """Send each peer its share, and reduce what everyone has for this rank into ``result``."""
        values = list(shares)
        for peer, space in zip(self._peers, scratch, strict=False):
            values[peer] = space.part(0, result.length)
        self._exchange(self._with_peers(shares), self._with_peers(values))
        self._draft.steps.append(Reduce(result, values, op))

    def _scratch(self, like: Span, count: int) -> Sequence[Span]:
        """Return room for ``count`` elements from each peer, or for as many as the budget allows."""
        peers = max(self.size - 1, 1)
        count = min(count, -(-max(SCRATCH_BYTES // peers, SMALL_BYTES) // like.buffer.dtype.itemsize))
        return self._draft.like(like, count * peers).equal_parts(peers)

    def _all_gathered(self, tensor: Span) -> Sequence[Span]:
        self._draft.choose("all_gather and a local reduction", _IS_SMALL)
        self.all_gather(gathered := self._draft.like(tensor, tensor.length * self.size), tensor)
        return gathered.equal_parts(self.size)

    def _tree(self, root: int) -> tuple[list[tuple[int, range]], list[tuple[int, range]]]:
        """Return this rank's edge to its parent (none at the root) and to its children, in a binomial tree.

        With each peer come the ranks below that edge, counted from this rank.
        """
        place = (self.rank - root) % self.size
        reach = place & -place or self.size
        below = min(reach, self.size - place)
        parent = [(self._at(-reach), range(below))] if place else []
        children = [
            (self._at(d), range(d, min(2 * d, below))) for d in reversed(self._distances) if d < below
        ]
        return parent, children

    def _subtree(self, part: Span, root: int) -> tuple[Span, Edges, Edges]:
        """Return room for the parts of this rank and those below it, and what goes along each edge."""
        edges, count = self._tree(root), part.length
        subtree = self._draft.like(part, count * (len(edges[0][0][1]) if edges[0] else self.size))
        parent, children = (
            [(subtree.part(ranks.start * count, ranks.stop * count), peer) for peer, ranks in side]
            for side in edges
        )
        return subtree, parent, children

    def _rotate(self, output: Span, input: Span, shift: int) -> None:
        """Copy ``input`` to ``output``, moved ``shift`` elements on and wrapped round."""
        split = input.length - shift
        self._draft.copy(output.part(shift, output.length), input.part(0, split))
        self._draft.copy(output.part(0, shift), input.part(split, input.length))

    def _at(self, distance: int) -> int:
        return (self.rank + distance) % self.size

    def _with_peers(self, shares: Sequence[Span]) -> Edges:
        """Pair each peer with its share."""
        return [(shares[peer], peer) for peer in self._peers]

    def _exchange(self, sends: Edges, recvs: Edges) -> None:
        outgoing, incoming = ([edge for edge in side if edge[0].length] for side in (sends, recvs))
        if outgoing or incoming:
            self._draft.steps.append(Exchange(outgoing, incoming, self._on_fallback))
