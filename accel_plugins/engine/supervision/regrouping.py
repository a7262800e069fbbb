"""Has some of a detector's ranks connect anew, so that either all of them succeed or all of them raise."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from torch.distributed import DistBackendError, PrefixStore, Store

from accel_plugins.engine.stores import AllGather
from accel_plugins.engine.supervision.losses import FailureDetector, StoreLost
from accel_plugins.engine.threads import start_daemon

Made = TypeVar("Made")
_OUTCOME, _DONE = "outcome", "done"
#: How long a rank waits for the others before it probes them, and between two probes.
QUIET_SECONDS = 0.5


class Regrouping:
    """One attempt. Its outcome is the first that any member writes.

    :param what: Its name in an error, such as "the shrink".
    :param store: Shared by the members, and by no other attempt.
    :param members: Their ranks in ``detector``, by which errors name them.
    """

    def __init__(self, what: str, store: Store, detector: FailureDetector, members: Sequence[int]) -> None:
        #: The attempt has come to nothing, so ``connect`` should give up.
        self.has_failed = False
        self._what, self._store, self._detector, self._members = what, store, detector, members
        self._here, self._connected = (
            AllGather(PrefixStore(each, store), members) for each in ("here", "connected")
        )

    def run(self, connect: Callable[[], Made], discard: Callable[[Made], None], timeout: float) -> Made:
        """Call ``connect`` once all members are here, on a thread that can be abandoned if one dies."""
        ask, deadline = self._detector.ask, time.monotonic() + timeout
        made: Future[Made] = Future()
        try:
            ask(self._here.arrive, self._detector.rank)
            self._wait(lambda: ask(self._here.is_complete) or self._has(_OUTCOME), deadline, timeout)
            if not self._has(_OUTCOME):
                start_daemon("regroup", lambda: self._connect(connect, made))
                self._wait(lambda: self._has(_OUTCOME), deadline, timeout)
            outcome = ask(self._store.get, _OUTCOME).decode()
        except BaseException as error:
            self._give_up(made, discard)
            if not isinstance(error, StoreLost):
                self.call_off(f"rank {self._detector.rank} was interrupted.")
            raise
        if outcome == _DONE:
            return made.result()
        self._give_up(made, discard)
        raise DistBackendError(f"{self._detector.label}: {self._what} failed, because {outcome}")

    def call_off(self, because: str) -> None:
        """Make the other members raise, unless the attempt has an outcome already."""
        with contextlib.suppress(StoreLost):
            self._detector.ask(self._store.compare_set, _OUTCOME, "", because)

    def _give_up(self, made: Future[Made], discard: Callable[[Made], None]) -> None:
        self.has_failed = True
        made.add_done_callback(lambda _: discard(made.result()))

    def _has(self, key: str) -> bool:
        return self._detector.ask(self._store.check, [key])

    def _connect(self, connect: Callable[[], Made], made: Future[Made]) -> None:
        try:
            made.set_result(connect())
            self._connected.arrive(self._detector.rank)
            if self._connected.is_complete():
                self._store.compare_set(_OUTCOME, "", _DONE)
        except Exception as error:
            self.call_off(f"rank {self._detector.rank} could not connect: {error}")

    def _wait(self, is_over: Callable[[], bool], deadline: float, timeout: float) -> None:
        detector, next_probe = self._detector, time.monotonic() + QUIET_SECONDS
        pause = detector.participant.period / 200
        while not is_over():
            if time.monotonic() > deadline:
                self.call_off(f"it timed out after {timeout:g} s.{self._absentees()}")
            elif time.monotonic() > next_probe:
                detector.report(detector.probe(self._members, is_over))
                if lost := sorted(set(detector.known_lost()).intersection(self._members)):
                    self.call_off(f"ranks {lost} are lost. Ask lost_ranks, and try again without them.")
                next_probe = time.monotonic() + QUIET_SECONDS
            time.sleep(pause)
            pause = min(pause * 1.3, detector.participant.period / 4)

    def _absentees(self) -> str:
        absent = self._detector.ask(self._here.absent)
        return f" Ranks that never arrived: {absent}. All must make the same call." if absent else ""
