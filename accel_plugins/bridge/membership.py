"""Who is in a backend's group, and how its engine groups are replaced when that changes."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import math
import re
import time
import uuid
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import DistBackendError, PrefixStore, Store

from accel_plugins.engine.dispatch.channel import GRACE_SECONDS
from accel_plugins.engine.group.group import Group
from accel_plugins.engine.supervision import watchdog
from accel_plugins.engine.supervision.heartbeat import Participant
from accel_plugins.engine.supervision.losses import FailureDetector
from accel_plugins.engine.supervision.regrouping import QUIET_SECONDS, Regrouping
from accel_plugins.engine.transport import devices

UNCONNECTED = "the group was made with enable_reconfigure, and has no members yet. Call _reconfigure first."
_SHRUNK = "the group was given up for a shrink. Use the group that shrink_group returned, or call it again."
_RECONFIGURING = "the group was given up for a reconfigure that has not finished. Call _reconfigure again."
_HANDLE = re.compile(r"(?P<backend>.+):(?P<global_rank>\d+):(?P<participant>[0-9a-f]+\.\d+)")


class Membership:
    """One rank's membership of a group. It outlasts an abort, and ends when the group is destroyed.

    :param groups: The backend's own list, which changes.
    """

    def __init__(self, groups: list[Group]) -> None:
        self._groups, first = groups, groups[0]
        self._participant: Participant | None = first.participant
        self._participant.progress = lambda: _progress(groups)
        self._detector: FailureDetector | None = None
        self._shrinks: collections.Counter[str] = collections.Counter()
        self._uuids: set[int] = set()
        #: The detector is then that of the handles, and no longer that of the groups.
        self._is_reconfiguring = False
        #: What other ranks need to know of this one for a reconfigure.
        self.handle = (
            f"{first.plugin.name}:{first.info.global_ranks[first.info.rank]}:{self._participant.name}"
        )
        if first.health.failure != UNCONNECTED:
            self.enrol()

    def enrol(self) -> None:
        """Begin the detector of newly connected groups."""
        first = self._groups[0]
        self._detector = FailureDetector(
            first.health.label,
            first.token,
            self._own_participant(),
            first.participants,
            first.collectives.timeout,
            self._groups,
        )

    def note_abort(self, timeout: timedelta) -> None:
        for group in self._groups:
            group.health.has_seen_failure = True
        if self._participant is not None:
            self._participant.keep_after_abort(timeout.total_seconds())

    def end(self) -> None:
        if (participant := self._participant) is not None:
            self._participant = self._detector = None
            participant.leave()

    def lost_ranks(self) -> list[int]:
        detector = self._own_detector()
        for group in self._groups:
            group.health.has_seen_failure |= group.health.failure is not None
            group.health.note_report()
        detector.timeout = self._groups[0].collectives.timeout
        return detector.lost()

    def shrunk(
        self, excluded: Collection[int], aborts: bool, is_world: bool, timeout: timedelta, pg_options: Any
    ) -> list[Group]:
        """End the groups, and return those of the other ranks. A world's ranks are numbered afresh."""
        detector, old = self._own_detector(), self._groups[0]
        if self._is_reconfiguring:
            raise DistBackendError(f"{detector.label}: {_RECONFIGURING}")
        members = [rank for rank in range(old.info.size) if rank not in excluded]
        if detector.rank in excluded or len(members) + len(excluded) != old.info.size:
            raise ValueError(
                f"{detector.label}: can't shrink without the ranks {list(excluded)}. Name other ranks of the "
                f"group, each once, and only on the ranks that stay."
            )
        self._give_up(GRACE_SECONDS if not aborts and self._finish_work(detector) else 0, _SHRUNK)
        self._shrinks[kind := _digest(sorted(excluded))] += 1
        # A token in place of a further prefix, or keys would grow with every shrink.
        key = f"shrink/{kind}/{self._shrinks[kind]}"
        token = detector.ask(detector.store.compare_set, key, "", uuid.uuid4().hex).decode()
        ranks = range(len(members)) if is_world else [old.info.global_ranks[rank] for rank in members]
        options = old.info.pg_options if pg_options is None else pg_options
        changes = {"name": token[:16], "timeout": timeout, "pg_options": options}
        attempt = Regrouping("the shrink", self._store_for(token), detector, members)
        return self._connect(
            attempt, token, members.index(detector.rank), ranks, is_world, timeout, changes, None
        )

    def reconfigure(
        self, number: int, handles: Collection[str], is_world: bool, patience: timedelta, timeout: timedelta
    ) -> str:
        """Replace the groups with those of these handles. Return a token that only their ranks share.

        Once the arguments are accepted, ``place`` is this rank's among the handles, even if connecting fails.

        :param patience: For this call.
        :param timeout: For the new groups' operations.
        """
        label = self._groups[0].health.label
        participants, ranks = self._read(handles, is_world)
        token = _digest([number, participants])
        store = self._store_for(token)
        detector = FailureDetector(
            label, token, self._own_participant(), participants, timeout.total_seconds()
        )
        attempt = Regrouping("the reconfigure", store, detector, range(len(participants)))
        if number in self._uuids:
            problem = f"the uuid {number} was already used. Give each reconfigure a new one."
            attempt.call_off(problem)
            raise DistBackendError(f"{label}: {problem}")
        self._uuids.add(number)
        self._give_up(GRACE_SECONDS, _RECONFIGURING)
        self._detector, self._is_reconfiguring = detector, True
        self._groups[:] = self._connect(
            attempt,
            token,
            detector.rank,
            ranks,
            is_world,
            patience,
            {"timeout": timeout},
            self._own_participant(),
        )
        self._is_reconfiguring = False
        for group in self._groups:
            group.health.is_handled = True
        self.enrol()
        return token

    def place(self) -> tuple[int, int] | None:
        """Return this rank and the group's size, unless it has no members."""
        return (self._detector.rank, len(self._detector.participants)) if self._detector else None

    def _read(self, handles: Collection[str], is_world: bool) -> tuple[list[str], Sequence[int]]:
        """Return the participant and the global rank of each new group rank."""
        label, backend = self._groups[0].health.label, self._groups[0].plugin.name
        matches = []
        for handle in handles:
            if not (match := _HANDLE.fullmatch(handle)) or match["backend"] != backend:
                raise ValueError(
                    f"{label}: {handle!r} is no handle of {backend}. Get it from _get_reconfigure_handle."
                )
            matches.append((int(match["global_rank"]), match["participant"]))
        if self.handle not in handles or len(set(handles)) < len(handles):
            raise ValueError(f"{label}: the handles must include this rank's own, and none of them twice.")
        if isinstance(handles, set):
            matches.sort()
        ranks = range(len(matches)) if is_world else [rank for rank, _ in matches]
        if len(set(ranks)) < len(ranks):
            raise ValueError(
                f"{label}: the handles are of the global ranks {ranks}, so they come from different worlds. "
                "Reconfigure the world, and make this group anew."
            )
        return [participant for _, participant in matches], ranks

    def _finish_work(self, detector: FailureDetector) -> bool:
        """Wait for the collectives that were started. They can't end once a rank is lost."""

        def is_idle() -> bool:
            return not any(
                each.health.failure is None and each.collectives.is_blocked() for each in self._groups
            )

        next_probe = time.monotonic() + QUIET_SECONDS
        while not is_idle():
            time.sleep(0.005)
            if time.monotonic() > next_probe:
                detector.report(detector.probe(range(len(detector.participants)), is_idle))
                if detector.known_lost():
                    break
                next_probe = time.monotonic() + QUIET_SECONDS
        return not detector.known_lost()

    def _give_up(self, patience: float, because: str) -> None:
        for group in self._groups:
            group.health.has_seen_failure = group.health.is_reported = True
            group.shutdown(patience if group.health.failure is None else 0, because)

    def _connect(
        self,
        attempt: Regrouping,
        token: str,
        rank: int,
        global_ranks: Sequence[int],
        is_world: bool,
        patience: timedelta,
        changes: dict[str, Any],
        participant: Participant | None,
    ) -> list[Group]:
        """:param participant: The one to keep, or ``None`` for a new one."""
        models, store = [(old, _device_of(old)) for old in self._groups], self._store_for(token)
        place = {"rank": rank, "size": len(global_ranks), "global_ranks": tuple(global_ranks)}

        def connect() -> list[Group]:
            groups: list[Group] = []
            with contextlib.ExitStack() as on_error:
                on_error.callback(_abort, groups)
                for index, (old, device) in enumerate(models):
                    devices.make_current(device)
                    its_store = PrefixStore(f"group{index}", store)
                    info = replace(old.info, store=its_store, device=device, **place, **changes)  # type: ignore[arg-type]
                    world_size, its_participant = (
                        info.size if is_world else old.world_size,
                        groups[0].participant if groups else participant,
                    )
                    groups.append(
                        Group(old.plugin, info, world_size, its_participant, lambda: attempt.has_failed)
                    )
                on_error.pop_all()
            return groups

        return attempt.run(connect, _abort, patience.total_seconds())

    def _store_for(self, token: str) -> Store:
        return self._own_participant().part_of_store(token)

    def _own_participant(self) -> Participant:
        if self._participant is None or self._groups[0].health.is_disowned:
            raise self._groups[0].health.error()
        return self._participant

    def _own_detector(self) -> FailureDetector:
        self._own_participant()
        if self._detector is None:
            raise self._groups[0].health.error()
        return self._detector


def _progress(groups: list[Group]) -> list[float]:
    """A rank that is held up in another group is not absent: it may be waiting there for the one that is."""
    has_seen_failure = watchdog.is_held_up() or any(group.health.has_seen_failure for group in groups)
    return [math.inf if has_seen_failure else group.recorder.collectives.count for group in groups]


def _device_of(group: Group) -> torch.device:
    """One that has made no call may not know its device yet, and only the caller's thread can tell."""
    device = group.info.device
    if device.type == "cpu" or device.index is not None:
        return device
    return torch.device(device.type, torch.accelerator.current_device_index())


def _abort(groups: list[Group]) -> None:
    for group in groups:
        group.abort()


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
