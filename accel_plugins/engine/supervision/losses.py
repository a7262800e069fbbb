"""Finds a group's lost ranks by a roll call, and has all survivors agree on them through the store."""

from __future__ import annotations

import json
import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from torch.distributed import DistBackendError

from accel_plugins.engine import switches
from accel_plugins.engine.stores import read_existing
from accel_plugins.engine.supervision import pulse
from accel_plugins.engine.supervision.health import TIMED_OUT_IN
from accel_plugins.engine.threads import Abandoned, call_with_timeout

Result = TypeVar("Result")
_STORE_SECONDS = 10.0


class StoreLost(DistBackendError):
    """The store has failed, or doesn't answer."""


class Roster:
    """Who a group's ranks are, and which of them are lost.

    The store holds a series of verdicts, each of which adds ranks to the one before. Every rank is given them
    in order, so a death between two ranks' questions doesn't make their answers differ.

    :param token: Names the roster's part of the store.
    :param seats: The name of each rank's seat.
    """

    def __init__(self, label: str, token: str, seat: pulse.Seat, seats: Sequence[str]) -> None:
        self.label, self.seat, self.seats = label, seat, list(seats)
        self.store, self._lock = seat.part_of_store(token), threading.RLock()
        self.rank = self.seats.index(seat.name)
        self._verdicts: list[list[int]] = []
        self._given = 0

    def lost(self) -> list[int]:
        """Return the first verdict that this rank hasn't been given, or else call the roll for a new one."""

        def has_news() -> bool:
            self.known_lost()
            return self._given < len(self._verdicts)

        with self._lock:
            if not has_news():
                self.report(self.call_roll(range(len(self.seats)), has_news, finds_absent=True))
            self._given = min(self._given + 1, len(self._verdicts))
            return list(self._verdicts[self._given - 1]) if self._given else []

    def known_lost(self) -> list[int]:
        """Return the latest verdict."""
        with self._lock:
            while self.ask(self.store.check, [key := self._next_key()]):
                self._verdicts.append(json.loads(self.ask(self.store.get, key)))
            return self._verdicts[-1] if self._verdicts else []

    def report(self, ranks: Collection[int]) -> None:
        """Add a verdict, unless another rank has added one since this one last looked."""
        with self._lock:
            known = set(self._verdicts[-1] if self._verdicts else ())
            if not known.issuperset(ranks):
                verdict = json.dumps(sorted(known.union(ranks)))
                first = self.ask(self.store.compare_set, self._next_key(), "", verdict)
                self._verdicts.append(json.loads(first))

    def call_roll(
        self, ranks: Collection[int], is_needless: Callable[[], bool], finds_absent: bool = False
    ) -> list[int]:
        """Return those of the ranks that don't answer and aren't known to be lost, or none if cut short.

        :param finds_absent: Also return those that have not come to a collective that timed out.
        """
        silent = set(ranks) - {self.rank, *self.known_lost()}
        needed = 0
        if finds_absent and self.ask(self.store.check, [TIMED_OUT_IN]):
            needed = int(self.ask(self.store.get, TIMED_OUT_IN))
        number, pause = self.ask(self.seat.store.add, pulse.ROLL_CALLS, 1), self.seat.period / 4
        # Only the pauses count, so a slow store or a loaded host gives the others more time too.
        for _ in range(math.ceil(max(switches.lost_seconds(), 4 * self.seat.period) / pause)):
            if not silent or is_needless():
                return []
            time.sleep(pause)
            answers = self.ask(self._answers, sorted(silent))
            fresh = {rank: each.progress for rank, each in answers.items() if each.heard >= number}
            silent -= {rank for rank, reached in fresh.items() if reached is not None and reached >= needed}
            if any(fresh.get(rank) is not None for rank in silent):  # they may still come, so ask again
                self.ask(self.seat.store.add, pulse.ROLL_CALLS, 1)
            elif all(rank in fresh or self._is_gone(rank, answers[rank]) for rank in silent):
                break
        for rank in silent - fresh.keys():
            self.seat.missed[pulse.answer_key(self.seats[rank])] = number
        return [] if is_needless() else sorted(silent)

    def _is_gone(self, rank: int, answer: pulse.Answer) -> bool:
        """Say whether a rank's process has ended, or has been silent since another group's roll call."""
        return answer.has_exited or answer.heard < self.seat.missed.get(pulse.answer_key(self.seats[rank]), 0)

    def ask(self, question: Callable[..., Result], *arguments: object) -> Result:
        """Put a question to the store, which would never answer if its host has dropped off the network."""
        try:
            return call_with_timeout("store", lambda: question(*arguments), _STORE_SECONDS)
        except (Abandoned, RuntimeError, OSError) as error:
            why = f"no answer in {_STORE_SECONDS:g} s" if isinstance(error, Abandoned) else str(error)
            raise StoreLost(
                f"{self.label}: the store is gone ({why.partition(chr(10))[0]}), and without it the "
                "survivors can't find each other. It may have died with its host, which by default is "
                "rank 0. Restart the job, with the store in a process that is no rank."
            ) from None

    def _answers(self, ranks: list[int]) -> dict[int, pulse.Answer]:
        """Return the last answer of each rank's process."""
        seats = {rank: self.seats[rank] for rank in ranks}
        keys = sorted({pulse.answer_key(seat) for seat in seats.values()})
        found = read_existing(self.seat.store, keys)
        return {
            rank: pulse.read_answer(found.get(pulse.answer_key(seat)), seat) for rank, seat in seats.items()
        }

    def _next_key(self) -> str:
        return f"lost/{len(self._verdicts)}"
