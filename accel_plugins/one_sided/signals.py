"""Signals and barriers between a group's ranks.

A signal raises a counter in the receiver's memory. Each counter has one writer and is never reset, so no
signal is lost or seen twice, and sending never waits.
"""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from accel_plugins.engine.supervision.health import Kind
from accel_plugins.engine.transport.devices import is_capturing
from accel_plugins.one_sided.peers import Peers
from accel_plugins.support.synchronizing import has_streams

_WRAP = 1 << 31
#: A wait keeps its core for this long, since a sleep is slow to end.
_SPIN_SECONDS = 500e-6
_LONGEST_SLEEP_SECONDS = 0.001
#: How often a long wait asks after its peers.
_INQUIRY_SECONDS = 0.25


class Awaited(NamedTuple):
    """One signal that is due: the one with this number from this peer on this channel."""

    peer: int
    channel: int
    number: int


class Signals:
    """Making one is a collective. Channels have nothing to do with each other."""

    def __init__(self, peers: Peers, channels: int) -> None:
        self._peers, self._words = peers, peers.new_words(channels * peers.size)
        self._device = self._words[0].storage.device
        self._sent: Counter[tuple[int, int]] = Counter()
        self._due: Counter[tuple[int, int]] = Counter()
        self._lock = threading.Lock()

    def check_usable(self, *ranks: int) -> None:
        self._peers.raise_if_stopped()
        for rank in ranks:
            check_rank(rank, self._peers.size)
        if has_streams(self._device) and is_capturing(self._device):
            raise RuntimeError("the host sends and awaits signals, so a graph can't capture them")

    def send(self, peer: int, channel: int) -> None:
        self.check_usable(peer)
        with self._lock:
            self._sent[peer, channel] += 1
            index = channel * self._peers.size + self._peers.rank
            self._words[peer].write(index, self._sent[peer, channel] % _WRAP)

    def expect(self, peer: int, channel: int) -> Awaited:
        """Claim the peer's next signal."""
        self.check_usable(peer)
        with self._lock:
            self._due[peer, channel] += 1
            return Awaited(peer, channel, self._due[peer, channel])

    def has_come(self, signal: Awaited) -> bool:
        count = self._words[self._peers.rank].read(signal.channel * self._peers.size + signal.peer)
        return (count - signal.number) % _WRAP < _WRAP // 2

    def barrier(self, channel: int, name: str, timeout: float | None = None) -> None:
        ranks = range(self._peers.size)  # this one too, which waits for its stream
        for rank in ranks:
            self.send(rank, channel)
        self.wait([self.expect(rank, channel) for rank in ranks], name, timeout)

    def wait(
        self,
        signals: Sequence[Awaited],
        name: str,
        timeout: float | None = None,
        patience: float | None = None,
    ) -> bool:
        """Block the host. A timeout, or a peer that will never send, fails the group.

        :param patience: Return ``False`` after this long, and leave the group as it is.
        """
        try:
            return self._wait(signals, name, timeout or self._peers.group.collectives.timeout, patience)
        except BaseException as error:
            if not isinstance(
                error, Exception
            ):  # the signals are claimed, so later waits would be out of step
                self._peers.health.interrupt(None)
            raise

    def _wait(self, signals: Sequence[Awaited], name: str, timeout: float, patience: float | None) -> bool:
        start, next_inquiry = time.monotonic(), _INQUIRY_SECONDS
        while signals := [each for each in signals if not self.has_come(each)]:
            self._peers.raise_if_stopped()
            if (waited := time.monotonic() - start) > timeout:
                absent = [self._peers.group.info.global_ranks[each.peer] for each in signals]
                what = f"timed out after {timeout:g} s (raise the timeout if it only needs longer)"
                self._fail(f"{name} {what}. Ranks that never arrived: {absent}", "TIMEOUT")
            if waited > next_inquiry:
                next_inquiry = waited + _INQUIRY_SECONDS
                self._inquire(signals, name)
            if patience is not None and waited >= patience:
                return False
            os.sched_yield() if waited < _SPIN_SECONDS else time.sleep(
                min(waited / 8, _LONGEST_SLEEP_SECONDS)
            )
        return True

    def _inquire(self, signals: Sequence[Awaited], name: str) -> None:
        group = self._peers.group
        if failure := group.health.peer_failure():
            self._fail(f"{name} was abandoned by {failure}", "REMOTE_ERROR")
        for each in signals:
            if (error := self._peers.absence(each.peer)) and not self.has_come(
                each
            ):  # it may have sent first
                what = f"rank {group.info.global_ranks[each.peer]} has died or destroyed the group"
                self._fail(f"{name} failed: {what} ({error})", "REMOTE_ERROR")

    def _fail(self, what: str, kind: Kind) -> None:
        self._peers.health.fail(what, None, kind)
        self._peers.raise_if_stopped()


def check_rank(rank: int, size: int) -> None:
    if not 0 <= rank < size:
        raise ValueError(f"there is no rank {rank} in a group of {size}")
