"""The messages of collectives, whose sizes both ends know.

Gloo sends nothing until it has heard of the receive. So a small message travels in a packet whose receive
was posted beforehand. That saves the trip there, and a packet that has come needs no thread to wait for it.
"""

from __future__ import annotations

import contextlib
import ctypes
import struct
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from accel_plugins import Handle, Message
from accel_relay.connections import Completion, Connections, Posted, as_tensor
from accel_relay.fates import PeerLost

_SMALL_BYTES, _PACKET_TAG, _SPARE_PACKETS = 4096, 1, 2
#: Follows the payload: the sender's ``posted`` and ``large_received``, and a byte that is never 0.
_TRAILER = struct.Struct("<qq?")


@dataclass(slots=True)
class _Link:
    """What has gone to and come from one peer. The last two fields are the peer's own, as last heard."""

    spares: deque[tuple[bytearray, Posted]] = field(default_factory=deque)
    sent: int = 0
    large_sent: int = 0
    posted: int = 0
    large_received: int = 0
    its_posted: int = 0
    its_large_received: int = 0

    def is_clear(self) -> bool:
        """Say whether all packets have left: each had a receive, and no large message was in its way."""
        return self.sent <= self.its_posted and self.large_sent == self.its_large_received


class _Incoming(NamedTuple):
    """A small message, and the packet that it will come in."""

    message: Message
    link: _Link
    packet: bytearray
    posted: Posted

    def has_come(self) -> bool:
        """Gloo fills the packet in order, on its own thread."""
        return bool(self.packet[self.message.tensor.nbytes + _TRAILER.size - 1])

    def unpack(self) -> None:
        tensor, link = self.message.tensor, self.link
        ctypes.memmove(tensor.data_ptr(), bytes(self.packet), tensor.nbytes)
        link.its_posted, link.its_large_received, _ = _TRAILER.unpack_from(self.packet, tensor.nbytes)


class Exchanges:
    """Starts one group's batches."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._links: defaultdict[int, _Link] = defaultdict(_Link)

    def start(self, sends: Sequence[Message], recvs: Sequence[Message]) -> Handle:
        batch = _Batch(self._connections)
        for message in recvs:
            self._receive(message, batch)
        for message in sends:
            self._send(message, batch)
        if any(message.tensor.nbytes > _SMALL_BYTES for message in (*sends, *recvs)):
            batch.follow()
        for message, link, *_ in batch.incoming:
            with contextlib.suppress(PeerLost):  # it may have sent all that it had to, and left
                while len(link.spares) < _SPARE_PACKETS:
                    self._post_spare(link, message.peer)
        return batch

    def _receive(self, message: Message, batch: _Batch) -> None:
        link = self._links[message.peer]
        if message.tensor.nbytes > _SMALL_BYTES:
            batch.others.append(self._connections.recv(message.tensor, message.peer))
            batch.large_sources.append(link)
            return
        if not link.spares:
            self._post_spare(link, message.peer)
        batch.incoming.append(_Incoming(message, link, *link.spares.popleft()))

    def _send(self, message: Message, batch: _Batch) -> None:
        link, tensor = self._links[message.peer], message.tensor
        batch.targets.append(link)
        if tensor.nbytes > _SMALL_BYTES:
            batch.others.append(self._connections.send(tensor, message.peer))
            link.large_sent += 1
            return
        packet = bytearray(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
        packet += _TRAILER.pack(link.posted, link.large_received, True)
        batch.others.append(self._connections.send(as_tensor(packet), message.peer, _PACKET_TAG))
        link.sent += 1

    def _post_spare(self, link: _Link, peer: int) -> None:
        packet = bytearray(_SMALL_BYTES + _TRAILER.size)
        link.spares.append((packet, self._connections.recv(as_tensor(packet), peer, _PACKET_TAG)))
        link.posted += 1


class _Batch:
    """A handle. A wait in gloo hides Ctrl-C, so the caller's thread makes only those that return at once."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self.incoming: deque[_Incoming] = deque()
        #: The sends, and the large receives.
        self.others: list[Posted] = []
        self.targets: list[_Link] = []
        self.large_sources: list[_Link] = []
        self._completion: Completion | None = None

    def follow(self) -> Completion:
        """Have a thread wait for all that is left."""
        posted = [*(each.posted for each in self.incoming), *self.others]
        self._completion = Completion(len(posted))
        self._connections.follow(posted, self._completion, self._connections.threads)
        return self._completion

    def wait(self, timeout: float) -> bool:
        if self._completion is None and self._end_here():
            return True
        if not (self._completion or self.follow()).wait(timeout):
            return False
        while self.incoming:
            self.incoming.popleft().unpack()
        while self.large_sources:
            self.large_sources.pop().large_received += 1
        return True

    def _end_here(self) -> bool:
        """Finish what gloo is known to be done with, in a batch of packets. Return whether that was all."""
        while self.incoming and self.incoming[0].has_come():
            self._connections.wait((first := self.incoming.popleft()).posted)
            first.unpack()
        while self.others and all(link.is_clear() for link in self.targets):
            self._connections.wait(self.others.pop())
        return not (self.incoming or self.others)
