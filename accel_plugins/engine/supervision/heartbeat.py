"""Answers liveness probes for this process, so that a rank that is busy or has aborted isn't taken for dead.

The store's client reads one key a few times a second, however many groups there are. It writes only when
somebody has sent a probe.
"""

from __future__ import annotations

import json
import math
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from torch.distributed import PrefixStore, Store

from accel_plugins.engine.stores import require_atomics, without_prefixes
from accel_plugins.engine.supervision.store_client import StoreClient
from accel_plugins.engine.supervision.sweeper import Sweeper

#: Counts the liveness probes. Whoever adds to it gets an answer from every process.
PROBES = "accel_plugins/probes"
#: The processes of a large job read that key about this often, all together.
_READS_PER_SECOND = 2000


State = Literal["running", "stopped", "ended"]


class Answer(NamedTuple):
    """The last probe that a process heard, and a participant's progress then, unless it had been left.

    :param progress: For each of the participant's groups, how many collectives it had started.
    :param state: What this host says of the process now, if it is on this host.
    """

    heard: int
    progress: list[float] | None
    state: State | None = None


def period(world_size: int) -> float:
    """Return the seconds that may pass before a rank hears of a liveness probe."""
    return max(0.2, world_size / _READS_PER_SECOND)


def answer_key(participant: str) -> str:
    """Return the key that holds the answer of a participant's process."""
    return f"accel_plugins/answers/{participant.partition('.')[0]}"


def read_answer(text: bytes | None, participant: str) -> Answer:
    if text is None:
        return Answer(0, None)
    heard, progress, host, pid = json.loads(text)
    return Answer(heard, progress.get(participant), _state(pid) if host == _host() else None)


class Participant:
    """One rank's place in one group. Its process answers for it until it is left, or collected."""

    #: Unique among all processes.
    name: str

    def __init__(self, store: Store, world_size: int) -> None:
        #: Returns how many collectives the rank has started in each of its groups. It must not block.
        self.progress: Callable[[], list[float]] = list
        self.period = period(world_size)
        #: By token, the size of each group that was made on this participant.
        self.groups: dict[str, int] = {}
        store = without_prefixes(store)
        # Clones of a store are other objects, so only a key tells that two are the same.
        running = (each for each in list(_heartbeats) if store.check([answer_key(each.name)]))
        self._heartbeat = next((each for each in running if each.add(self)), None) or _Heartbeat(store, self)
        self.client: StoreClient = self._heartbeat.client
        self.store: Store = self.client.store
        #: By answer key, a probe that the process has let pass. It is shared by the store's participants.
        self.missed: dict[str, int] = self._heartbeat.missed

    def part_of_store(self, token: str) -> Store:
        return PrefixStore(f"accel_plugins/{token}", self.store)

    def keep_after_abort(self, seconds: float) -> None:
        """Answer for this long even if the participant is collected, since the rank is alive."""
        self._heartbeat.aborted[self.name] = time.monotonic() + seconds

    def leave(self) -> None:
        while self.groups:
            self._heartbeat.sweeper.note_left(*self.groups.popitem())
        self._heartbeat.remove(self)
        self.progress = list  # it held the groups, which hold this participant


class _Heartbeat:
    """Answers for this process's participants in one store."""

    def __init__(self, store: Store, first: Participant) -> None:
        self.name, self._count, self._period = uuid.uuid4().hex[:16], 0, first.period
        self._participants: weakref.WeakValueDictionary[str, Participant] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()
        self.missed: dict[str, int] = {}
        #: By participant, until when it is answered for.
        self.aborted: dict[str, float] = {}
        require_atomics(store)
        self.client = StoreClient(store, PROBES)
        self.sweeper, self._has_ended = Sweeper(self.client.store), False
        self.add(first)
        self._answer(self.client.store.add(PROBES, 0))
        _heartbeats.append(self)
        self.client.start(self._beat, lambda: self._period)

    def add(self, participant: Participant) -> bool:
        with self._lock:
            if not self._has_ended:
                participant.name, self._count = f"{self.name}.{self._count}", self._count + 1
                self._participants[participant.name] = participant
                self._period = min(self._period, participant.period)
            return not self._has_ended

    def remove(self, participant: Participant) -> None:
        with self._lock:
            self._participants.pop(participant.name, None)
            self.aborted.pop(participant.name, None)
        self.stop(only_if_unused=True)

    def stop(self, only_if_unused: bool = False) -> None:
        with self._lock:
            if self._has_ended or (only_if_unused and (self._participants or self.aborted)):
                return
            self._has_ended = True
            if self in _heartbeats:
                _heartbeats.remove(self)
        self.client.stop()

    def _beat(self) -> None:
        for name, until in self.aborted.copy().items():
            if until < time.monotonic():
                self.aborted.pop(name, None)
        self.stop(only_if_unused=True)
        if not (self._has_ended or self.client.is_gone()):  # if it is, whoever needs it next will say so
            if (number := int(self.client.store.get(PROBES))) != self._heard:
                self._answer(number)
            self.sweeper.work(self._period / 4)

    def _answer(self, heard: int) -> None:
        with self._lock:
            participants = list(self._participants.values())
        progress = {name: [math.inf] for name in self.aborted.copy()}
        progress |= {participant.name: participant.progress() for participant in participants}
        self.client.store.set(answer_key(self.name), json.dumps([heard, progress, _host(), os.getpid()]))
        self._heard = heard


_heartbeats: list[_Heartbeat] = []
# No destructor may run on a parent's connections.
_inherited: list[_Heartbeat] = []


def is_shared(store: Store) -> bool:
    """Say whether a wait in this store would keep the process from answering a liveness probe."""
    return any(without_prefixes(store) is heartbeat.client.store for heartbeat in list(_heartbeats))


def stop_all() -> None:
    for heartbeat in list(_heartbeats):
        heartbeat.stop()


def _host() -> str:
    """Two processes with the same answer mean the same by a process id."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return uuid.uuid4().hex


def _state(pid: int) -> State | None:
    try:
        os.kill(pid, 0)
        # A process that its parent has not yet waited for still takes signals.
        letter = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except OSError as error:
        return "ended" if isinstance(error, ProcessLookupError) else None
    return "ended" if letter == b"Z" else "stopped" if letter == b"T" else "running"


def _leave_to_parent() -> None:
    while _heartbeats:
        _inherited.append(heartbeat := _heartbeats.pop())
        heartbeat._lock, heartbeat._has_ended = threading.RLock(), True


os.register_at_fork(after_in_child=_leave_to_parent)
