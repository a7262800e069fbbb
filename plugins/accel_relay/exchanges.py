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
#: Follows the payload: how many receives the sender has posted for this peer, and a byte that is never 0.
_TRAILER = struct.Struct("<q?")


@dataclass(slots=True)
class _Link:
    """The packets to and from one peer. Those sent with a number up to ``allowed`` leave at once."""

    spares: deque[tuple[bytearray, Posted]] = field(default_factory=deque)
    posted: int = 0
    sent: int = 0
    allowed: int = 0


class _Incoming(NamedTuple):
    """A small message, and the packet that it will come in."""

    message: Message
    link: _Link
    packet: bytearray

    def has_come(self) -> bool:
        """Gloo fills the packet in order, on its own thread."""
        posted, is_whole = _TRAILER.unpack_from(self.packet, self.message.tensor.nbytes)
        if is_whole:
            self.link.allowed = max(self.link.allowed, posted)
        return bool(is_whole)

    def unpack(self) -> None:
        self.has_come()
        ctypes.memmove(self.message.tensor.data_ptr(), bytes(self.packet), self.message.tensor.nbytes)


class Exchanges:
    """Starts one group's batches."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._links: defaultdict[int, _Link] = defaultdict(_Link)
        #: The batches with large messages, behind which a packet may have to wait.
        self._large: deque[Completion] = deque()

    def start(self, sends: Sequence[Message], recvs: Sequence[Message]) -> Handle:
        batch = _Batch(self._connections)
        for message in recvs:
            self._receive(message, batch)
        for message in sends:
            self._send(message, batch)
        while self._large and self._large[0].has_ended:
            self._large.popleft()
        if len(batch.posted) > len(batch.incoming) + len(batch.outgoing):
            self._large.append(batch.follow())
        elif self._large and batch.posted:
            batch.follow()
        for message, link, _ in batch.incoming:
            with contextlib.suppress(PeerLost):  # it may have sent all that it had to, and left
                while len(link.spares) < _SPARE_PACKETS:
                    self._post_spare(link, message.peer)
        return batch

    def _receive(self, message: Message, batch: _Batch) -> None:
        if message.tensor.nbytes > _SMALL_BYTES:
            batch.posted.append(self._connections.recv(message.tensor, message.peer))
            return
        if not (link := self._links[message.peer]).spares:
            self._post_spare(link, message.peer)
        packet, posted = link.spares.popleft()
        batch.posted.append(posted)
        batch.incoming.append(_Incoming(message, link, packet))

    def _send(self, message: Message, batch: _Batch) -> None:
        link, tensor = self._links[message.peer], message.tensor
        if tensor.nbytes > _SMALL_BYTES:
            batch.posted.append(self._connections.send(tensor, message.peer))
            link.allowed = 0  # it may fill the socket's buffer, until the peer is next heard from
            return
        packet = bytearray(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
        packet += _TRAILER.pack(link.posted, True)
        batch.posted.append(self._connections.send(as_tensor(packet), message.peer, _PACKET_TAG))
        link.sent += 1
        batch.outgoing.append((link, link.sent))

    def _post_spare(self, link: _Link, peer: int) -> None:
        packet = bytearray(_SMALL_BYTES + _TRAILER.size)
        link.spares.append((packet, self._connections.recv(as_tensor(packet), peer, _PACKET_TAG)))
        link.posted += 1


class _Batch:
    """A handle. A wait in gloo hides Ctrl-C, so the caller's thread makes only those that return at once."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self.posted: list[Posted] = []
        self.incoming: list[_Incoming] = []
        #: Each packet's link, and its number there.
        self.outgoing: list[tuple[_Link, int]] = []
        self._completion: Completion | None = None

    def follow(self) -> Completion:
        self._completion = Completion(len(self.posted))
        self._connections.follow(self.posted, self._completion, self._connections.threads)
        return self._completion

    def wait(self, timeout: float) -> bool:
        if self._completion is None and self._has_ended_in_gloo():
            while self.posted:
                self._connections.wait(self.posted.pop())
        elif not (self._completion or self.follow()).wait(timeout):
            return False
        while self.incoming:
            self.incoming.pop().unpack()
        self.outgoing.clear()
        return True

    def _has_ended_in_gloo(self) -> bool:
        have_come = all(each.has_come() for each in self.incoming)
        return have_come and all(number <= link.allowed for link, number in self.outgoing)
