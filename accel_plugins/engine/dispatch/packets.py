"""Sends each peer one packet: a collective's header, and its data if that is small."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch

from accel_plugins.api.communicator import Message
from accel_plugins.engine.dispatch.headers import HEADER_BYTES
from accel_plugins.engine.execution.route import Allocate, Copy, Exchange, Native, Route, Start
from accel_plugins.engine.transport.transport import Transport


class Packets:
    """Every packet has the same size, so the exchange is safe when the ranks' calls differ.

    :param carrier: Takes host memory.
    :param capacity: The bytes of data that a packet has room for.
    """

    def __init__(self, carrier: Transport, capacity: int) -> None:
        self._carrier, self.capacity, self._rank = carrier, capacity, carrier.declaration.rank
        self.peers = [peer for peer in range(carrier.declaration.size) if peer != self._rank]
        self._outgoing, self._incoming = (
            {peer: _Packet(HEADER_BYTES + capacity) for peer in self.peers} for _ in range(2)
        )

    def can_carry(self, route: Route, scale: int, on_fallback: bool) -> bool:
        """Say whether a route has at most one exchange, which fits, and before which it changes no tensor."""
        moves = [each for each in enumerate(route.steps) if isinstance(each[1], Exchange | Start | Native)]
        if not moves:
            return self.capacity > 0
        (place, step), *later = moves
        if later or not isinstance(step, Exchange) or step.on_fallback != on_fallback:
            return False
        return all(
            len({peer for _, peer in side}) == len(side)
            and all(
                span.nbytes * scale <= self.capacity and span.buffer.device.type == "cpu" for span, _ in side
            )
            for side in (step.sends, step.recvs)
        ) and all(
            isinstance(each, Allocate)
            or (isinstance(each, Copy) and each.target.buffer.slot not in route.writes)
            for each in route.steps[:place]
        )

    def exchange(self, header: bytes, sends: Sequence[Message] = ()) -> list[bytes]:
        """Return every rank's header."""
        outgoing, incoming = self._outgoing, self._incoming
        for packet in outgoing.values():
            packet.header[:] = header
        for send in sends:
            ctypes.memmove(outgoing[send.peer].data, send.tensor.data_ptr(), send.tensor.nbytes)
        self._carrier.exchange(
            [Message(packet.tensor, peer) for peer, packet in outgoing.items()],
            [Message(packet.tensor, peer) for peer, packet in incoming.items()],
        )
        headers = [packet.header.tobytes() for packet in incoming.values()]
        headers.insert(self._rank, header)
        return headers

    def deliver(self, recvs: Sequence[Message]) -> None:
        """Hand out the data that came with the last headers."""
        for recv in recvs:
            ctypes.memmove(recv.tensor.data_ptr(), self._incoming[recv.peer].data, recv.tensor.nbytes)


class _Packet:
    """:param nbytes: Of its header and its data together."""

    def __init__(self, nbytes: int) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.frombuffer(buffer := bytearray(nbytes), dtype=torch.uint8)
        self.header, self.data = memoryview(buffer)[:HEADER_BYTES], self.tensor.data_ptr() + HEADER_BYTES
