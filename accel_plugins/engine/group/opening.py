"""Opens Communicators once any rank needs them, with all ranks that are still in the group."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from torch.distributed import PrefixStore, Store

from accel_plugins.communicator import GroupInfo
from accel_plugins.engine.group.doorbell import Doorbell
from accel_plugins.engine.stores import poll
from accel_plugins.engine.supervision.health import Health
from accel_plugins.engine.threads import Latch, call_with_timeout, start_daemon

_OUT = "out"
_OVERDUE_SECONDS = 1.0
_STORE_PATIENCE = 1.0
_ADVICE = "With ACCEL_PLUGINS_EAGER=1 a group makes all its connections at its start"


class Opening:
    """The rank that is first to need them rings the others. Each then says, once, whether it takes part.

    If that fails, the group fails only on the ranks that call ``wait``.

    :param subject: No other opening in the store has it.
    :param doorbells: The name of each rank's.
    :param answer: Returns a word for the others once this rank can take part. It is told if that is overdue.
    :param open: Is given a store and the answer of each rank that takes part, on a thread of its own. It must
        not block in that store.
    """

    def __init__(
        self,
        subject: str,
        doorbell: Doorbell,
        doorbells: Sequence[str],
        info: GroupInfo,
        health: Health,
        answer: Callable[[bool], str | None],
        open: Callable[[Store, Mapping[int, str]], None],
    ) -> None:
        self._subject, self._doorbell, self._doorbells = subject, doorbell, doorbells
        self._rank, self._global_ranks, self._health = info.rank, info.global_ranks, health
        self._answer, self._open = answer, open
        self.timeout = info.timeout.total_seconds()
        self._claims, self._ended = itertools.count(), Latch()
        self._problem: Exception | None = None
        self._threads: list[threading.Thread] = []
        doorbell.listen(subject, info.rank, self._start)

    def wait(self, what: str) -> None:
        """Return once they are open, or fail the group and raise."""
        # A little later than the ranks are given to answer, since that failure names them.
        health, deadline = self._health, time.monotonic() + self.timeout + _STORE_PATIENCE
        if not self._ended.done and health.failure is None:
            self._start()
            self._ended.pause(0.1)
        while not self._ended.done and health.failure is None:
            if problem := self._peers_problem():
                health.fail(f"{what} could not connect, since {problem}", None, "REMOTE_ERROR")
            elif time.monotonic() > deadline:
                health.fail(f"{what} timed out after {self.timeout:g} s while connecting", None, "TIMEOUT")
            else:
                self._ended.pause(max(0.1, len(self._global_ranks) / 1000))
        if isinstance(self._problem, TimeoutError):
            health.fail(f"{what} {self._problem}", None, "TIMEOUT")
        elif self._problem is not None:
            health.fail_with(self._problem, None)
        if health.failure is not None:
            raise health.error()

    def leave(self, patience: float) -> None:
        """Tell the others not to wait for this rank. If it has promised to take part, give that some time."""
        if self._is_first_to_answer():
            self._problem = ConnectionAbortedError("the group has been destroyed")
            with contextlib.suppress(Exception):  # the store may have gone with a peer
                call_with_timeout("leave", lambda: self._end(str(self._rank), _OUT), _STORE_PATIENCE)
            self._ended.open()
        deadline = time.monotonic() + patience
        for thread in list(self._threads):
            thread.join(max(deadline - time.monotonic(), 0))

    def _start(self) -> None:
        try:
            self._threads.append(start_daemon("connect", self._take_part))
        except RuntimeError:  # newer Pythons start no thread once the interpreter is exiting
            self._take_part()

    def _take_part(self) -> None:
        doorbell, start, is_mine = self._doorbell, time.monotonic(), False
        overdue = start + min(_OVERDUE_SECONDS, self.timeout / 4)
        try:
            if doorbell.is_broken():
                raise ConnectionError(f"the store is gone, and connecting needs it. {_ADVICE}")
            if not self._ended.done and doorbell.store.add(self._subject, 1) == 1:
                doorbell.ring(self._doorbells, self._subject)
            self._poll(lambda: self._ended.done or bool(self._answer(time.monotonic() > overdue)), math.inf)
            if not (is_mine := self._is_first_to_answer()):
                return
            doorbell.store.set(f"{self._subject}/{self._rank}", self._answer(True) or _OUT)
            answers = self._all_answers(start + self.timeout)
            self._open(PrefixStore(self._subject, doorbell.store), answers)
        except Exception as error:
            if not (is_mine or self._is_first_to_answer()):
                return
            self._problem = error
        with contextlib.suppress(RuntimeError):
            problem = f"rank {self._global_ranks[self._rank]}: {self._problem}"
            self._end("problem", problem if self._problem else None)

    def _is_first_to_answer(self) -> bool:
        return next(self._claims) == 0

    def _all_answers(self, deadline: float) -> dict[int, str]:
        store, keys = (
            self._doorbell.store,
            [f"{self._subject}/{rank}" for rank in range(len(self._doorbells))],
        )
        if not self._poll(lambda: store.check(keys), deadline):
            absent = [
                rank for rank, key in zip(self._global_ranks, keys, strict=True) if not store.check([key])
            ]
            raise TimeoutError(f"timed out after {self.timeout:g} s. Ranks that never arrived: {absent}")
        answers = enumerate(each.decode() for each in store.multi_get(keys))
        return {rank: answer for rank, answer in answers if answer != _OUT}

    def _end(self, key: str, last_word: str | None) -> None:
        try:
            if last_word and not self._doorbell.is_broken():
                self._doorbell.store.set(f"{self._subject}/{key}", last_word)
        finally:
            self._ended.open()
            self._doorbell.stop_listening(self._subject, self._rank)

    def _peers_problem(self) -> str | None:
        store, key = self._doorbell.store, f"{self._subject}/problem"
        with contextlib.suppress(Exception):
            if call_with_timeout("store", lambda: store.check([key]), _STORE_PATIENCE):
                return store.get(key).decode()
        return None

    def _poll(self, condition: Callable[[], bool], deadline: float) -> bool:
        def is_over() -> bool:
            if self._health.failure is not None:
                raise ConnectionAbortedError(self._health.failure)
            return condition()

        return poll(is_over, len(self._global_ranks), lambda: time.monotonic() > deadline)
