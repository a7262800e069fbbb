"""Finds a group's lost ranks by a liveness probe, and has all survivors agree on them through the store."""

from __future__ import annotations

import itertools
import json
import operator
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import Protocol, TypeVar

from torch.distributed import DistBackendError, Store

from accel_plugins.api.communicator import GroupInfo
from accel_plugins.engine import switches
from accel_plugins.engine.stores import read_existing
from accel_plugins.engine.supervision import heartbeat
from accel_plugins.engine.supervision.health import TIMED_OUT_IN

Result = TypeVar("Result")
_STORE_SECONDS = 10.0
#: How long a rank has to answer, where something else suggests that it is lost.
_ANSWER_SECONDS = 1.5


class Group(Protocol):
    """What a detector needs of a group."""

    token: str
    dead_ranks: frozenset[int]

    @property
    def info(self) -> GroupInfo: ...


class StoreLost(DistBackendError):
    """The store has failed, or doesn't answer."""


class FailureDetector:
    """Who a group's ranks are, and which of them are lost.

    The store holds a series of verdicts, each of which adds ranks to the one before. Every rank is given them
    in order, so a death between two ranks' questions doesn't make their answers differ.

    :param token: Names the detector's part of the store.
    :param participants: The name of each rank's participant.
    :param timeout: After this long, silence alone makes a rank lost.
    :param groups: Those that the ranks are in, one for each device.
    """

    def __init__(
        self,
        label: str,
        token: str,
        participant: heartbeat.Participant,
        participants: Sequence[str],
        timeout: float,
        groups: Sequence[Group] = (),
    ) -> None:
        self.timeout, self._groups = timeout, groups
        self.label, self.participant, self.participants = label, participant, list(participants)
        self.store, self._lock = participant.part_of_store(token), threading.RLock()
        self.rank = self.participants.index(participant.name)
        self._verdicts: list[list[int]] = []
        self._given = 0

    def lost(self) -> list[int]:
        """Return the first verdict that this rank hasn't been given, or else probe for a new one."""

        def has_news() -> bool:
            self.known_lost()
            return self._given < len(self._verdicts)

        with self._lock:
            if not has_news():
                self.report(self.probe(range(len(self.participants)), has_news, finds_absent=True))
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

    def probe(
        self, ranks: Collection[int], is_needless: Callable[[], bool], finds_absent: bool = False
    ) -> list[int]:
        """Return those of the ranks that are gone and aren't known to be lost, or none if cut short.

        A rank that holds the GIL is silent too. So silence counts at once only with other evidence, and
        otherwise after the group's timeout.

        :param finds_absent: Also return those that have not come to a collective that timed out.
        """
        unsure, gone = set(ranks) - {self.rank, *self.known_lost()}, set()
        timeouts = [
            self.ask(read_existing, timeout_store, [TIMED_OUT_IN]) for timeout_store in self._timeout_stores()
        ]
        needed = [int(each.get(TIMED_OUT_IN, 0)) * finds_absent for each in timeouts]
        number, pause = self.ask(self.participant.store.add, heartbeat.PROBES, 1), self.participant.period / 4
        patience, start = (
            max(switches.lost_seconds() or _ANSWER_SECONDS, 4 * self.participant.period),
            time.monotonic(),
        )
        # Only the pauses count, so a slow store or a loaded host gives the others more time too.
        for pauses in itertools.count(1):
            if is_needless():
                return []
            if not unsure:
                break
            time.sleep(pause)
            is_late = pauses * pause >= patience
            is_overdue = any(timeouts) or switches.lost_seconds() or time.monotonic() - start > self.timeout
            answers = self.ask(self._answers, sorted(unsure))
            for rank, answer in answers.items():
                if answer.heard >= number and answer.progress is not None:
                    is_lost = any(map(operator.lt, answer.progress, needed))
                    is_known = is_late or not is_lost  # it may still come
                elif answer.heard >= number or answer.state == "ended" or self._has_missed(rank, answer):
                    is_lost = is_known = True
                else:
                    is_lost = answer.state == "stopped" or rank in self._seen_dying()
                    is_lost |= bool(is_overdue) and answer.state is None
                    is_known = is_late and (is_lost or answer.state == "running")
                    if is_known and is_lost:
                        self.participant.missed[heartbeat.answer_key(self.participants[rank])] = number
                if is_known:
                    unsure.remove(rank)
                    gone |= {rank} if is_lost else set()
            if any(answers[rank].heard >= number for rank in unsure):
                self.ask(self.participant.store.add, heartbeat.PROBES, 1)
        return sorted(gone)

    def _has_missed(self, rank: int, answer: heartbeat.Answer) -> bool:
        """Say whether a rank has been silent since another group's liveness probe found it lost."""
        return answer.heard < self.participant.missed.get(heartbeat.answer_key(self.participants[rank]), 0)

    def _timeout_stores(self) -> list[Store]:
        return [self.participant.part_of_store(group.token) for group in self._groups]

    def _seen_dying(self) -> set[int]:
        return {group.info.global_ranks.index(rank) for group in self._groups for rank in group.dead_ranks}

    def ask(self, question: Callable[..., Result], *arguments: object) -> Result:
        """Put a question to the store, which would never answer if its host has dropped off the network."""
        try:
            return self.participant.client.ask(lambda: question(*arguments), _STORE_SECONDS)
        except RuntimeError as error:
            raise StoreLost(
                f"{self.label}: the store is gone ({str(error).partition(chr(10))[0]}), and without it the "
                "survivors can't find each other. It may have died with its host, which by default is "
                "rank 0. Restart the job, with the store in a process that is no rank."
            ) from None

    def _answers(self, ranks: list[int]) -> dict[int, heartbeat.Answer]:
        """Return the last answer of each rank's process."""
        participants = {rank: self.participants[rank] for rank in ranks}
        keys = sorted({heartbeat.answer_key(participant) for participant in participants.values()})
        found = read_existing(self.participant.store, keys)
        return {
            rank: heartbeat.read_answer(found.get(heartbeat.answer_key(participant)), participant)
            for rank, participant in participants.items()
        }

    def _next_key(self) -> str:
        return f"lost/{len(self._verdicts)}"
