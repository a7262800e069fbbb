"""Gives each of a group's messages to the channel that reaches its peer."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import Tensor

from accel_plugins.engine.call import Call
from accel_plugins.engine.dispatch.messages import Edge, MessageChannel
from accel_plugins.engine.execution.operation import Operation
from accel_plugins.engine.supervision.recorder import Record
from accel_plugins.engine.transport.tensors import sharing_memory


class MessageSwitch:
    """A carrier's channel takes all its messages, or else only checks them, and each edge has a channel.

    :param carriers: One channel, or one inside this rank's island and one between islands.
    :param neighbours: The ranks that the first of several reaches.
    """

    def __init__(self, carriers: Sequence[MessageChannel], rank: int, neighbours: Collection[int]) -> None:
        self._near, self._far, self._rank = carriers[0], carriers[-1], rank
        # `near` refuses a receive from any source, which `far` would only half serve.
        self._near_peers = {None, *neighbours}
        self._edges: dict[Edge, MessageChannel] = {}
        self.channels = list(carriers)
        self.runs_in_order = any(carrier.runs_in_order for carrier in carriers)

    def describe(self, name: str, tensor: Tensor, peer: int | None, tag: int) -> Call:
        # A tag that the vendor lacks is refused for every peer, so a program doesn't depend on its islands.
        is_near = peer in self._near_peers or (tag and not self._near.declaration.capabilities.tags)
        return (self._near if is_near else self._far).describe(name, tensor, peer, tag)

    def channel_for(self, call: Call) -> MessageChannel:
        peer, rank = call.peer, self._rank
        carrier = self._near if peer in self._near_peers else self._far
        if carrier.make_edge is None or peer is None or peer == rank:
            return carrier
        if (edge := (peer, rank) if call.outputs else (rank, peer)) not in self._edges:
            with carrier.health.lock:
                if carrier.health.failure is not None:
                    raise carrier.health.error()
                if edge not in self._edges:
                    self.channels.append(channel := carrier.make_edge(edge))
                    self._edges[edge] = channel
        return self._edges[edge]

    def start(self, calls: Sequence[tuple[Call, Tensor]], is_batch: bool) -> list[Operation]:
        """Start calls together."""
        near = self._near
        batch = near.recorder.messages.count + 1 if is_batch else None
        if len(calls) == 1:
            return self.channel_for(calls[0][0]).start(calls, batch)
        if len({tensor.device for _, tensor in calls}) > 1:
            raise near.refusal("batch_isend_irecv", ValueError("its tensors must all be on one device"))
        by_channel: dict[MessageChannel, list[tuple[Call, Tensor]]] = {}
        for call, tensor in _with_sends_kept_apart(calls):
            by_channel.setdefault(self.channel_for(call), []).append((call, tensor))
        # A start may wait for the peer, so all ranks take the edges in one order, after the islands' wire.
        ordered = sorted(by_channel, key=lambda channel: (channel.edge or (), channel is near))
        return [operation for channel in ordered for operation in channel.start(by_channel[channel], batch)]

    def running(self) -> list[Record]:
        return [record for channel in list(self.channels) for record in channel.running()]


def _with_sends_kept_apart(calls: Sequence[tuple[Call, Tensor]]) -> Sequence[tuple[Call, Tensor]]:
    """Have a send whose memory one of the batch's receives writes go from a copy."""
    written = {place for place, (call, _) in enumerate(calls) if call.outputs}
    if not 0 < len(written) < len(calls):
        return calls
    runs = sharing_memory({place: tensor for place, (_, tensor) in enumerate(calls)}, written)
    copied = {place for run in runs for place in run} - written
    return [
        (call, each.data.clone() if place in copied else each) for place, (call, each) in enumerate(calls)
    ]
