"""Opens Communicators once any rank needs them, with all ranks that are still in the group."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Sequence

from torch.distributed import Store

from accel_plugins.communicator import GroupInfo
from accel_plugins.engine.group.doorbell import Doorbell
from accel_plugins.engine.supervision.health import Health
from accel_plugins.engine.threads import Latch, call_with_timeout, start_daemon

_IN, _OUT = "in", "out"
_STORE_PATIENCE = 1.0
_ADVICE = "With ACCEL_PLUGINS_EAGER=1 a group makes all its connections at its start"


class _GaveUp(Exception):
    """The group has failed or ended."""


class Opening:
    """The rank that is first to need them rings the others. Each then says, once, whether it takes part.

    :param subject: No other opening in the store has it.
    :param doorbells: The name of each rank's.
    :param is_ready: Says whether this rank can take part yet.
    :param open: Is given a store and the ranks that take part, on a thread of its own.
    """

    def __init__(
        self,
        subject: str,
        doorbell: Doorbell,
        doorbells: Sequence[str],
        info: GroupInfo,
        health: Health,
        is_ready: Callable[[], bool],
        open: Callable[[Store, Sequence[int]], None],
    ) -> None:
        self._subject, self._doorbell, self._doorbells = subject, doorbell, doorbells
        self._rank, self._global_ranks, self._health = info.rank, info.global_ranks, health
        self._is_ready, self._open = is_ready, open
        self.timeout = info.timeout.total_seconds()
        self._answers, self._ended = itertools.count(), Latch()
        self._threads: list[threading.Thread] = []
        doorbell.listen(subject, info.rank, self._start)

    def wait(self, what: str) -> None:
        """Return once they are open, or raise. No peer's program has to do anything, if its rank is ready."""
        # A little later than the ranks are given to answer, since that failure names them.
        deadline = time.monotonic() + self.timeout + _STORE_PATIENCE
        if not self._ended.done and self._health.failure is None:
            self._start()
        while not self._ended.done and self._health.failure is None:
            self._ended.pause(0.05)
            if time.monotonic() > deadline:
                self._health.fail(
                    f"{what} timed out after {self.timeout:g} s while connecting", None, "TIMEOUT"
                )
        if self._health.failure is not None:
            raise self._health.error()

    def leave(self, patience: float) -> None:
        """Tell the others not to wait for this rank. If it has promised to take part, give that some time."""
        if next(self._answers) == 0:
            with contextlib.suppress(Exception):  # the store may have gone with a peer
                call_with_timeout("leave", self._decline, _STORE_PATIENCE)
            self._ended.open()
        deadline = time.monotonic() + patience
        for thread in list(self._threads):
            thread.join(max(deadline - time.monotonic(), 0))

    def _start(self) -> None:
        self._threads.append(start_daemon("connect", self._take_part))

    def _take_part(self) -> None:
        doorbell, deadline, has_answered = self._doorbell, time.monotonic() + self.timeout, False
        try:
            if self._ended.done:
                return
            if doorbell.is_broken:
                raise ConnectionError(f"the store is gone, and connecting needs it. {_ADVICE}")
            if doorbell.store.add(self._subject, 1) == 1:
                doorbell.ring(self._doorbells, self._subject)
            self._poll(lambda: self._ended.done or self._is_ready(), float("inf"))
            if has_answered := next(self._answers) == 0:
                doorbell.store.set(self._key(self._rank), _IN)
                ranks = self._ranks_taking_part(deadline)
                self._open(doorbell.connect(self._subject), ranks)
        except _GaveUp:
            pass
        except Exception as error:
            self._health.fail_with(error, None)
        if has_answered:
            self._ended.open()
            with contextlib.suppress(RuntimeError):
                doorbell.stop_listening(self._subject, self._rank)

    def _ranks_taking_part(self, deadline: float) -> list[int]:
        store, keys = self._doorbell.store, [self._key(rank) for rank in range(len(self._global_ranks))]
        if not self._poll(lambda: store.check(keys), deadline):
            absent = [
                rank for rank, key in zip(self._global_ranks, keys, strict=True) if not store.check([key])
            ]
            what = f"connecting timed out after {self.timeout:g} s. Ranks that never arrived: {absent}"
            self._health.fail(what, None, "TIMEOUT")
            raise _GaveUp
        return [rank for rank, answer in enumerate(store.multi_get(keys)) if answer.decode() == _IN]

    def _decline(self) -> None:
        try:
            if not self._doorbell.is_broken:
                self._doorbell.store.set(self._key(self._rank), _OUT)
        finally:
            self._doorbell.stop_listening(self._subject, self._rank)

    def _poll(self, condition: Callable[[], bool], deadline: float) -> bool:
        longest = max(0.02, len(self._global_ranks) / 2000)
        pause = longest / 40
        while self._health.failure is None:
            if (has_come := condition()) or time.monotonic() > deadline:
                return has_come
            time.sleep(pause)
            pause = min(pause * 1.3, longest)
        raise _GaveUp

    def _key(self, rank: int) -> str:
        return f"{self._subject}/{rank}"
