"""Every collective, from ``transfer`` alone. The methods take what Communicator's take.

Small messages take a logarithmic number of steps. Large ones go straight to their owner, so each byte
crosses the wire as few times as it can. Reductions combine the ranks' values in rank order, on one rank.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from accel_plugins.communicator import Message
from accel_plugins.engine.arithmetic import reduce_into
from accel_plugins.engine.device import equal_parts, parts
from accel_plugins.engine.transfers import Transfers

#: Up to this many bytes, over all ranks, the number of steps costs more than the volume.
SMALL_BYTES = 64 << 10
#: A reduction's scratch memory, whatever the message's size.
SCRATCH_BYTES = 4 << 20
#: In smaller groups a logarithmic all-to-all saves too few messages to pay for its copies.
_BRUCK_ALL_TO_ALL_RANKS = 8

Edges = Iterable[tuple[Tensor, int]]


class Derived:
    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._limits = transfers.link.limits
        self.rank, self.size = transfers.rank, transfers.size
        # Each rank starts with a different peer, so that no link is everyone's first.
        self._peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        self._distances = [1 << power for power in range((self.size - 1).bit_length())]

    def barrier(self) -> None:
        token, echo = torch.empty(2, dtype=torch.uint8, device=self._transfers.link.device).split(1)
        for distance in self._distances:
            self._exchange([(token, self._at(distance))], [(echo, self._at(-distance))])

    def broadcast(self, tensor: Tensor, root: int) -> None:
        if self.size <= 2 or tensor.nbytes <= SMALL_BYTES:
            parent, children = self._tree(root)
            self._exchange([], [(tensor, peer) for peer, _ in parent])
            self._exchange([(tensor, peer) for peer, _ in children], [])
            return
        # The root sends each byte once; the others pass their shares among themselves.
        others = [rank for rank in range(self.size) if rank != root]
        shares = dict(zip(others, equal_parts(tensor, len(others)), strict=True))
        if self.rank == root:
            self._exchange([(shares[peer], peer) for peer in others], [])
            return
        mine, peers = shares[self.rank], [peer for peer in self._peers if peer != root]
        self._exchange([], [(mine, root)])
        self._exchange([(mine, peer) for peer in peers], [(shares[peer], peer) for peer in peers])

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        if self.size <= 3 or output.nbytes > SMALL_BYTES:
            shares = equal_parts(output, self.size)
            self._exchange([(input, peer) for peer in self._peers], self._with_peers(shares))
            shares[self.rank].copy_(input)
            return
        # Bruck's algorithm: the run of parts that starts with this rank's doubles at each step.
        count, ring = input.numel(), torch.empty_like(output)
        ring[:count].copy_(input)
        for distance in self._distances:
            length, start = min(distance, self.size - distance) * count, distance * count
            self._exchange(
                [(ring[:length], self._at(-distance))], [(ring[start : start + length], self._at(distance))]
            )
        _rotate(output, ring, self.rank * count)

    def gather(self, output: Tensor | None, input: Tensor, root: int) -> None:
        if self.size <= 3 or input.nbytes * self.size > SMALL_BYTES:
            if output is None:
                self._exchange([(input, root)], [])
            else:
                shares = equal_parts(output, self.size)
                self._exchange([], self._with_peers(shares))
                shares[root].copy_(input)
            return
        count, (parent, children) = input.numel(), self._tree(root)
        subtree = input.new_empty(count * (parent[0][1].stop if parent else self.size))
        subtree[:count].copy_(input)
        self._exchange([], [(subtree[_scaled(ranks, count)], peer) for peer, ranks in children])
        self._exchange([(subtree, peer) for peer, _ in parent], [])
        if output is not None:
            _rotate(output, subtree, root * count)

    def scatter(self, output: Tensor, input: Tensor | None, root: int) -> None:
        if self.size <= 3 or output.nbytes * self.size > SMALL_BYTES:
            if input is None:
                self._exchange([], [(output, root)])
            else:
                shares = equal_parts(input, self.size)
                self._exchange(self._with_peers(shares), [])
                output.copy_(shares[root])
            return
        count, (parent, children) = output.numel(), self._tree(root)
        subtree = output.new_empty(count * (parent[0][1].stop if parent else self.size))
        if input is not None:
            _rotate(subtree, input, (self.size - root) * count)
        self._exchange([], [(subtree, peer) for peer, _ in parent])
        self._exchange([(subtree[_scaled(ranks, count)], peer) for peer, ranks in children], [])
        output.copy_(subtree[:count])

    def all_to_all(self, output: Tensor, input: Tensor) -> None:
        outputs, inputs = equal_parts(output, self.size), equal_parts(input, self.size)
        if self.size < _BRUCK_ALL_TO_ALL_RANKS or input.nbytes > SMALL_BYTES:
            self.all_to_all_list(outputs, inputs)
            return
        # Bruck's algorithm: the part for the rank `step` ahead travels the binary digits of `step`.
        held = [inputs[self._at(step)] for step in range(self.size)]
        for distance in self._distances:
            steps = [step for step in range(self.size) if step & distance]
            outgoing = self._limits.join([held[step] for step in steps])
            incoming = torch.empty_like(outgoing)
            self._exchange([(outgoing, self._at(distance))], [(incoming, self._at(-distance))])
            for step, part in zip(steps, equal_parts(incoming, len(steps)), strict=True):
                held[step] = part
        for step, part in enumerate(held):
            outputs[self._at(-step)].copy_(part)

    def all_to_all_v(
        self, output: Tensor, input: Tensor, output_counts: Sequence[int], input_counts: Sequence[int]
    ) -> None:
        self.all_to_all_list(parts(output, output_counts), parts(input, input_counts))

    def all_to_all_list(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        self._exchange(self._with_peers(inputs), self._with_peers(outputs))
        outputs[self.rank].copy_(inputs[self.rank])

    def all_reduce(self, tensor: Tensor, op: str) -> None:
        if tensor.nbytes * self.size <= SMALL_BYTES:
            reduce_into(tensor, self._everyones(tensor), op, self._limits)
            return
        scratch = self._scratch(tensor, -(-tensor.numel() // self.size))
        # Block by block, so that a reduced share is still in the cache when it is sent.
        for block in tensor.split(scratch[0].numel() * self.size):
            shares = equal_parts(block, self.size)
            mine = shares[self.rank]
            self._reduce_shares(mine, shares, op, scratch)
            self._exchange([(mine, peer) for peer in self._peers], self._with_peers(shares))

    def reduce(self, tensor: Tensor, op: str, root: int) -> None:
        if tensor.nbytes * self.size <= SMALL_BYTES:
            gathered = tensor.new_empty(tensor.numel() * self.size) if self.rank == root else None
            self.gather(gathered, tensor, root)
            if gathered is not None:
                reduce_into(tensor, equal_parts(gathered, self.size), op, self._limits)
            return
        scratch = self._scratch(tensor, -(-tensor.numel() // self.size))
        for block in tensor.split(scratch[0].numel() * self.size):
            shares = equal_parts(block, self.size)
            if self.rank == root:
                self._reduce_shares(shares[root], shares, op, scratch)
                self._exchange([], self._with_peers(shares))
            else:
                result = scratch[0][: shares[self.rank].numel()]
                self._reduce_shares(result, shares, op, scratch)
                self._exchange([(result, root)], [])

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str) -> None:
        count = output.numel()
        if self.size > 3 and input.nbytes * self.size <= SMALL_BYTES:
            mine = slice(self.rank * count, (self.rank + 1) * count)
            reduce_into(output, [whole[mine] for whole in self._everyones(input)], op, self._limits)
            return
        scratch, shares = self._scratch(output, count), equal_parts(input, self.size)
        step = scratch[0].numel()
        for start in range(0, count, step):
            span = slice(start, start + step)
            self._reduce_shares(output[span], [share[span] for share in shares], op, scratch)

    def _reduce_shares(
        self, result: Tensor, shares: Sequence[Tensor], op: str, scratch: Sequence[Tensor]
    ) -> None:
        """Send each peer its share, and reduce what everyone has for this rank into ``result``."""
        values = list(shares)
        for peer, space in zip(self._peers, scratch, strict=False):
            values[peer] = space[: result.numel()]
        self._exchange(self._with_peers(shares), self._with_peers(values))
        reduce_into(result, values, op, self._limits)

    def _scratch(self, like: Tensor, count: int) -> Sequence[Tensor]:
        """Return room for ``count`` elements from each peer, or for as many as the budget allows."""
        peers = max(self.size - 1, 1)
        count = min(count, max(SCRATCH_BYTES // peers, SMALL_BYTES) // like.itemsize)
        return equal_parts(like.new_empty(count * peers), peers)

    def _everyones(self, tensor: Tensor) -> Sequence[Tensor]:
        gathered = tensor.new_empty(tensor.numel() * self.size)
        self.all_gather(gathered, tensor)
        return equal_parts(gathered, self.size)

    def _tree(self, root: int) -> tuple[list[tuple[int, slice]], list[tuple[int, slice]]]:
        """Return this rank's edge to its parent (none at the root) and to its children, in a binomial tree.

        With each peer come the ranks below that edge, counted from this rank.
        """
        place = (self.rank - root) % self.size
        reach = place & -place or self.size
        span = min(reach, self.size - place)
        parent = [(self._at(-reach), slice(0, span))] if place else []
        children = [(self._at(d), slice(d, min(2 * d, span))) for d in reversed(self._distances) if d < span]
        return parent, children

    def _at(self, distance: int) -> int:
        return (self.rank + distance) % self.size

    def _with_peers(self, shares: Sequence[Tensor]) -> Edges:
        """Pair each peer with its share."""
        return [(shares[peer], peer) for peer in self._peers]

    def _exchange(self, sends: Edges, recvs: Edges) -> None:
        outgoing = [Message(tensor, peer) for tensor, peer in sends if tensor.numel()]
        incoming = [Message(tensor, peer) for tensor, peer in recvs if tensor.numel()]
        if outgoing or incoming:
            self._transfers.run(outgoing, incoming)


def _scaled(ranks: slice, count: int) -> slice:
    return slice(ranks.start * count, ranks.stop * count)


def _rotate(output: Tensor, input: Tensor, shift: int) -> None:
    """Copy ``input`` to ``output``, moved ``shift`` elements on and wrapped round."""
    split = input.numel() - shift
    output[shift:].copy_(input[:split])
    output[:shift].copy_(input[split:])
