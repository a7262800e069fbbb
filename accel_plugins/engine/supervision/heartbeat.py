"""Answers liveness probes for this process, so that a rank that is busy or has aborted isn't taken for dead.

One thread for each store reads one key a few times a second, however many groups there are. It writes only
when somebody has called the roll, or a group has been destroyed.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import socket
import threading
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from torch.distributed import FileStore, PrefixStore, Store, TCPStore

from accel_plugins.engine.stores import own_connection, without_prefixes
from accel_plugins.engine.supervision.health import log
from accel_plugins.engine.supervision.sweeper import Sweeper
from accel_plugins.engine.threads import Latch, start_daemon

#: Counts the liveness probes. Whoever adds to it gets an answer from every process.
PROBES = "accel_plugins/probes"
#: The processes of a large job read that key about this often, all together.
_READS_PER_SECOND = 2000
_JOIN_SECONDS = 1.0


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
        #: Without any prefix, and on a connection that nothing may block.
        self.store: Store = self._heartbeat.store
        #: By answer key, a probe that the process has let pass. It is shared by the store's participants.
        self.missed: dict[str, int] = self._heartbeat.missed

    def part_of_store(self, token: str) -> Store:
        return PrefixStore(f"accel_plugins/{token}", self.store)

    def publish(self, key: str) -> None:
        """Have a key set soon, without waiting for the store."""
        self._heartbeat.unpublished.append(key)

    def is_store_gone(self) -> bool:
        return self._heartbeat.is_store_gone()

    def keep_after_abort(self, seconds: float) -> None:
        """Answer for this long even if the participant is collected, since the rank is alive."""
        self._heartbeat.aborted[self.name] = time.monotonic() + seconds

    def leave(self) -> None:
        while self.groups:
            self._heartbeat.sweeper.note_left(*self.groups.popitem())
        self._heartbeat.remove(self)
        self.progress = list  # it held the groups, which hold this participant


class _Heartbeat:
    """The thread that answers for this process's participants in one store."""

    def __init__(self, store: Store, first: Participant) -> None:
        self.name, self._seated = uuid.uuid4().hex[:16], 0
        self._participants: dict[str, weakref.ref[Participant]] = {}
        self._lock, self._ended = threading.RLock(), Latch()
        self.missed: dict[str, int] = {}
        self.unpublished: deque[str] = deque()
        #: By participant, until when it is answered for.
        self.aborted: dict[str, float] = {}
        self._period = first.period
        before = _sockets()
        self.store = own_connection(store)
        self._socket = _socket_to(store.port, _sockets() - before) if isinstance(store, TCPStore) else None
        self.sweeper = Sweeper(self.store)
        self.add(first)
        self._answer(self.store.add(PROBES, 0))
        _heartbeats.append(self)
        self._thread = start_daemon("heartbeat", self._run)

    def add(self, participant: Participant) -> bool:
        with self._lock:
            if self._ended.done:
                return False
            participant.name, self._seated = f"{self.name}.{self._seated}", self._seated + 1
            self._participants[participant.name], self._period = (
                weakref.ref(participant),
                min(self._period, participant.period),
            )
            return True

    def remove(self, participant: Participant) -> None:
        with self._lock:
            self._participants.pop(participant.name, None)
            self.aborted.pop(participant.name, None)
            self._living()
        if self._ended.done:
            self.stop()

    def stop(self) -> None:
        self._ended.open()
        if self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)

    def _living(self) -> list[Participant]:
        """Return the participants, and end once there is none."""
        with self._lock:
            participants = [
                participant
                for each in self._participants.copy().values()
                if (participant := each()) is not None
            ]
            if len(participants) < len(self._participants):
                self._participants = {
                    participant.name: weakref.ref(participant) for participant in participants
                }
            for name, until in self.aborted.copy().items():
                if until < time.monotonic():
                    self.aborted.pop(name, None)
            if not (participants or self.aborted):
                self._ended.open()
            return participants

    def _run(self) -> None:
        has_failed = False
        while self._pause():
            try:
                if not self.is_store_gone():  # if it is, whoever needs it next will say so
                    if (called := int(self.store.get(PROBES))) != self._heard:
                        self._answer(called)
                    self._publish()
                    self.sweeper.work(self._period / 2)
                elif self._socket is not None:  # a connection that has closed stays so
                    self._ended.open()
                has_failed = False
            except Exception as error:
                if not has_failed:
                    log.info("the heartbeat could not reach the store, and will try again: %r", error)
                has_failed = True
        with contextlib.suppress(Exception):
            if self.unpublished and not self.is_store_gone():
                self._publish()
        _heartbeats.remove(self)
        if self._socket is not None:
            self._socket.close()

    def _publish(self) -> None:
        while self.unpublished:
            self.store.set(self.unpublished[0], "")
            self.unpublished.popleft()

    def _pause(self) -> bool:
        self._living()
        self._ended.pause(self._period)
        return not self._ended.done

    def _answer(self, heard: int) -> None:
        progress = {name: [math.inf] for name in self.aborted.copy()}
        progress |= {participant.name: participant.progress() for participant in self._living()}
        self.store.set(answer_key(self.name), json.dumps([heard, progress, _host(), os.getpid()]))
        self._heard = heard

    def is_store_gone(self) -> bool:
        """torch prints a backtrace for a question to a server that has gone, as rank 0's does at exit."""
        if isinstance(store := self.store, FileStore):  # and it would wait for a file that has been removed
            return not (os.path.exists(store.path) and store.check([PROBES]))  # type: ignore[attr-defined]
        try:
            return self._socket is not None and not self._socket.recv(
                1, socket.MSG_PEEK | socket.MSG_DONTWAIT
            )
        except OSError as error:
            return not isinstance(error, BlockingIOError)


_heartbeats: list[_Heartbeat] = []
# No destructor may run on a parent's connections.
_inherited: list[_Heartbeat] = []


def is_shared(store: Store) -> bool:
    """Say whether a wait in this store would keep the process from answering a liveness probe."""
    return any(without_prefixes(store) is heartbeat.store for heartbeat in list(_heartbeats))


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


def _sockets() -> set[int]:
    found = set()
    with contextlib.suppress(OSError):
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                    found.add(int(name))
    return found


def _socket_to(port: int, descriptors: set[int]) -> socket.socket | None:
    """Return a copy of the one among these sockets that is connected to ``port``."""
    for descriptor in descriptors if socket.getdefaulttimeout() is None else ():  # or it would stop blocking
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as each:
            if each.getpeername()[1:2] == (port,):
                return each.dup()
    return None


def _leave_to_parent() -> None:
    while _heartbeats:
        _inherited.append(heartbeat := _heartbeats.pop())
        heartbeat._lock = threading.RLock()


os.register_at_fork(after_in_child=_leave_to_parent)
