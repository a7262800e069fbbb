"""Tells a peer's death from its orderly end, with no thread and no traffic while nothing happens.

Each rank keeps a receive posted for every peer's last word, which gloo writes there by itself. A connection
that closes without one is a death.
"""

from __future__ import annotations

import contextlib
import threading
import time
from datetime import timedelta
from typing import Any

import torch

from accel_plugins import GroupInfo
from accel_relay.mesh import Mesh

_UNUSED_TAG, _WORD_TAG, _RECEIPT_TAG = range(2**31 - 3, 2**31)
_SILENT, _FAILED, _LEFT = range(3)
_DEEDS = "died or failed", "failed", "destroyed the group"
#: A rank that exits at once after its last call looks dead. Its peers get this long to finish that call.
_DEATH_GRACE_SECONDS = 0.4
_GOODBYE_SECONDS = 2.0
#: Between two looks at the sockets, and, where they can't be seen, between two trials of the connections.
_LOOK_SECONDS, _TRIAL_SECONDS = 0.1, 1.0


class PeerLost(ConnectionError):
    """A peer's connection has closed."""


class Fates:
    """What has become of each peer, and this rank's own end."""

    def __init__(self, group: GroupInfo, mesh: Mesh) -> None:
        self._mesh, self._global_ranks = mesh, group.global_ranks
        self._peers = [peer for peer in range(group.size) if peer != group.rank]
        self._words = bytearray(group.size)
        self._connected = set(self._peers)
        #: The peers that have died or failed, and when that was seen, oldest first.
        self._lost: list[tuple[int, float]] = []
        self._sockets, self._next_look = mesh.count(), 0.0
        self._lock = threading.RLock()
        #: Gloo forgets a send or receive whose ``Work`` is dropped.
        self._posted: list[Any] = []
        words, receipt = torch.frombuffer(self._words, dtype=torch.uint8), _byte()
        for peer in self._peers:
            try:
                self._posted.append(self._mesh.recv(words[peer : peer + 1], peer, _WORD_TAG))
                self._posted.append(self._mesh.send(receipt, peer, _RECEIPT_TAG))
            except RuntimeError:
                self._note_closed(peer)

    def check(self) -> None:
        """Raise if a peer has died or failed."""
        if (now := time.monotonic()) > self._next_look:
            self._look()
        if self._lost and now > self._lost[0][1] + _DEATH_GRACE_SECONDS:
            raise self.error(self._lost[0][0])

    def error(self, peer: int) -> PeerLost:
        """Explain a closed connection. A peer that has failed has likely done so for another's death."""
        if self._words[peer] == _FAILED:
            self._look()
            peer = next((each for each, _ in self._lost if self._words[each] == _SILENT), peer)
        return PeerLost(f"rank {self._global_ranks[peer]} has {_DEEDS[self._words[peer]]}")

    def dead_peers(self) -> list[int]:
        self._look()
        return [peer for peer, _ in self._lost if self._words[peer] == _SILENT]

    def leave(self) -> None:
        """A peer's gloo sends the receipt once it has read all that came before the request for it."""
        self._say(_LEFT)
        deadline, receipts = time.monotonic() + _GOODBYE_SECONDS, []
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                receipts.append(self._mesh.recv(_byte(), peer, _RECEIPT_TAG))
        for receipt in receipts:
            with contextlib.suppress(RuntimeError):
                receipt.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.002)))
        self._cut()

    def fail(self) -> None:
        self._say(_FAILED)
        self._cut()

    def _say(self, word: int) -> None:
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                self._posted.append(self._mesh.send(_byte(word), peer, _WORD_TAG))

    def _cut(self) -> None:
        """Close every connection, which frees all waits here and at the peers. Gloo's abort frees none."""
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                self._mesh.recv(_byte(), peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _look(self) -> None:
        with self._lock:
            before, self._sockets = self._sockets, self._mesh.count()
            # A trial leaves a receive behind in gloo, so it is made only when there is reason to.
            if self._sockets < before or self._is_blind():
                for peer in sorted(self._connected):
                    try:
                        self._mesh.recv(_byte(), peer, _UNUSED_TAG)
                    except RuntimeError:
                        self._note_closed(peer)
            self._next_look = time.monotonic() + (_TRIAL_SECONDS if self._is_blind() else _LOOK_SECONDS)

    def _is_blind(self) -> bool:
        return self._sockets < len(self._connected)

    def _note_closed(self, peer: int) -> None:
        self._connected.remove(peer)
        if self._words[peer] != _LEFT:
            self._lost.append((peer, time.monotonic()))


def _byte(value: int = 0) -> torch.Tensor:
    return torch.frombuffer(bytearray([value]), dtype=torch.uint8)
