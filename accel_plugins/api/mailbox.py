"""Matches messages with receives by peer and tag, so that no transport has to."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Generic, TypeVar

Receive = TypeVar("Receive")
Arrival = TypeVar("Arrival")
_ANY_PEER = -1


class Mailbox(Generic[Receive, Arrival]):
    """Holds receives that wait for a message, and messages that came before their receive.

    A transport that carries each message's tag calls ``post`` for each receive and ``arrive`` for each
    message, with any objects of its own, and gets back the other half once there is one. Messages of one peer
    and tag match in order, and the receive that was posted first wins. Each call takes constant time. It
    has no lock.
    """

    def __init__(self) -> None:
        self._serial = 0
        self._receives: dict[tuple[int, int], deque[tuple[int, Receive]]] = {}
        self._counts: dict[int, int] = {}
        #: By tag, and then by peer. Peers take turns at receives from any source.
        self._arrivals: dict[int, OrderedDict[int, deque[Arrival]]] = {}

    def post(self, peer: int, tag: int, receive: Receive) -> Arrival | None:
        """Return the message that has come for this receive, or keep the receive. Peer -1 is any source."""
        by_peer = self._arrivals.get(tag)
        if by_peer is None or not (peer == _ANY_PEER or peer in by_peer):
            self._serial += 1
            self._receives.setdefault((peer, tag), deque()).append((self._serial, receive))
            self._counts[peer] = self._counts.get(peer, 0) + 1
            return None
        sender = next(iter(by_peer)) if peer == _ANY_PEER else peer
        arrival = by_peer[sender].popleft()
        by_peer.move_to_end(sender)
        if not by_peer[sender]:
            del by_peer[sender]
        if not by_peer:
            del self._arrivals[tag]
        return arrival

    def arrive(self, peer: int, tag: int, arrival: Arrival) -> Receive | None:
        """Return the receive that is waiting for this message, or keep the message."""
        waiting, from_anyone = self._receives.get((peer, tag)), self._receives.get((_ANY_PEER, tag))
        if from_anyone and not (waiting and waiting[0][0] < from_anyone[0][0]):
            peer, waiting = _ANY_PEER, from_anyone
        if not waiting:
            self._arrivals.setdefault(tag, OrderedDict()).setdefault(peer, deque()).append(arrival)
            return None
        if len(waiting) == 1:
            del self._receives[peer, tag]
        self._counts[peer] -= 1
        return waiting.popleft()[1]

    def expects(self, peer: int) -> bool:
        """Say whether a receive that names this peer, or -1, is waiting."""
        return bool(self._counts.get(peer))

    def waiting(self) -> Iterator[Receive]:
        """Yield every receive that has no message yet."""
        return (receive for receives in self._receives.values() for _, receive in receives)
