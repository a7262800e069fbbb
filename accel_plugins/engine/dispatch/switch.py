"""The messages of a group that has several islands."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import Tensor

from accel_plugins.engine.call import Call
from accel_plugins.engine.dispatch.messages import MessageChannel
from accel_plugins.engine.execution.operation import Operation
from accel_plugins.engine.supervision.recorder import Record


class MessageSwitch:
    """Takes a ``MessageChannel``'s calls, and gives each to the channel that reaches its peer.

    :param neighbours: The ranks that ``near`` reaches.
    """

    def __init__(self, near: MessageChannel, far: MessageChannel, neighbours: Collection[int]) -> None:
        # `near` refuses a receive from any source, which `far` would only half serve.
        self._near, self._far, self._near_peers = near, far, {None, *neighbours}
        self.runs_in_order = near.runs_in_order or far.runs_in_order

    def describe(self, name: str, tensor: Tensor, peer: int | None, tag: int) -> Call:
        # A tag that the vendor lacks is refused for every peer, so a program doesn't depend on its islands.
        is_refused = tag and not self._near.declaration.capabilities.tags
        return (self._near if is_refused else self._channel(peer)).describe(name, tensor, peer, tag)

    def start(self, calls: Sequence[tuple[Call, Tensor]], is_batch: bool) -> list[Operation]:
        operations = []
        for channel in (self._far, self._near):  # a vendor's first message may block
            if its := [(call, tensor) for call, tensor in calls if self._channel(call.peer) is channel]:
                operations += channel.start(its, is_batch)
        return operations

    def running(self) -> list[Record]:
        return [*self._near.running(), *self._far.running()]

    def _channel(self, peer: int | None) -> MessageChannel:
        return self._near if peer in self._near_peers else self._far
