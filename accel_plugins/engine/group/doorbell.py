"""Lets a rank ask other processes, through the store, for something that their programs haven't called for.

A process has one doorbell for each store, however many groups it has, so idle groups cost nothing.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from torch.distributed import FileStore, HashStore, PrefixStore, Store, TCPStore

from accel_plugins.engine.stores import without_prefixes
from accel_plugins.engine.supervision.pulse import Seat
from accel_plugins.engine.threads import Latch, start_daemon

#: All of a large job's processes together look at their doorbells about this often.
_LOOKS_PER_SECOND = 2000
_EVERYTHING = "*"
_LISTENING_SOCKET = "0A"
#: How long the store's host waits for the others to leave too, and then to do what needs the store.
_LEAVING_SECONDS, _ACTING_SECONDS = 1.0, 4.0

_lock = threading.RLock()
_doorbells: dict[object, Doorbell] = {}


class Doorbell:
    """This process's doorbell in one store. Get it from ``acquire``, and ``release`` it."""

    def __init__(self, address: object, store: Store, connection: Store, world_size: int) -> None:
        self.name, self.users = uuid.uuid4().hex[:12], 0
        #: The other doorbells that this process has met.
        self.known: set[str] = set()
        self._address, self._root = address, store
        #: For calls that never block.
        self.store = PrefixStore("accel_plugins", connection)
        self._has_failed = False
        #: The store outlives the job, or its likely host has a doorbell and will ring before it leaves.
        self.is_warned = (
            not isinstance(store, TCPStore) or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        )
        #: A peer may ring about a group that this process has not finished making.
        self._heard: deque[str] = deque(maxlen=256)
        self._longest_pause = max(0.05, world_size / _LOOKS_PER_SECOND)
        self._listeners: dict[tuple[str, int], Callable[[], None]] = {}
        self._changing, self._looking, self._rings = threading.RLock(), threading.Lock(), 0
        self._thread: threading.Thread | None = None
        self._stopped = Latch()

    def listen(self, subject: str, rank: int, listener: Callable[[], None]) -> None:
        """Have a function called when somebody rings about a subject. It must not block."""
        with self._changing:
            if not self._listeners:
                self.store.set(f"{self.name}/listening", "1")
                self._stopped = stopped = Latch()
                self._thread = start_daemon("doorbell", lambda: self._look_until(stopped))
            self._listeners[subject, rank] = listener
        if subject in list(self._heard):
            listener()

    def stop_listening(self, subject: str, rank: int) -> None:
        with self._changing:
            if self._listeners.pop((subject, rank), None) and not self._listeners and self._thread:
                self._stopped.open()
                self._thread.join(1)
                if not self.is_broken():
                    self.store.set(f"{self.name}/listening", "0")

    def is_broken(self) -> bool:
        """A file store would wait for a file that has been removed."""
        return self._has_failed or (isinstance(self._address, str) and not os.path.exists(self._address))

    def ring(self, names: Iterable[str], subject: str) -> None:
        for name in set(names):
            self.store.set(f"{name}/{self.store.add(name, 1)}", subject)

    def release(self, in_good_order: bool) -> None:
        with _lock:
            self.users -= 1
            if self.users:
                return
            if _doorbells.get(self._address) is self:
                del _doorbells[self._address]
        with contextlib.suppress(RuntimeError, OSError):
            if in_good_order and isinstance(self._root, TCPStore) and _is_served_here(self._root.port):
                self._say_farewell()

    def _say_farewell(self) -> None:
        """The store may end with this process's last group, so the ranks that stay must act now."""
        keys = [f"{name}/listening" for name in self.known]
        if keys and not self._are_all_gone(keys, _LEAVING_SECONDS):
            self.ring(self.known, _EVERYTHING)
            self._are_all_gone(keys, _ACTING_SECONDS)

    def _are_all_gone(self, keys: list[str], patience: float) -> bool:
        deadline = time.monotonic() + patience
        while not (are_gone := self.store.check(keys) and b"1" not in self.store.multi_get(keys)):
            if time.monotonic() > deadline:
                break
            time.sleep(self._longest_pause / 20)
        return are_gone

    def _next_ring(self) -> str | None:
        with self._looking:  # a thread that was told to stop may still be at it
            if not self.store.check([key := f"{self.name}/{self._rings + 1}"]):
                return None
            subject = self.store.get(key).decode()
            self.store.delete_key(key)
            self._rings += 1
            return subject

    def _look_until(self, stopped: Latch) -> None:
        pause = self._longest_pause / 20
        try:
            while not (stopped.done or self.is_broken()):
                if (subject := self._next_ring()) is None:
                    stopped.pause(pause)
                    pause = min(pause * 1.2, self._longest_pause)
                    continue
                pause = self._longest_pause / 20
                self._heard.append(subject)
                for (wanted, _), listener in list(self._listeners.items()):
                    if subject in (wanted, _EVERYTHING):
                        listener()
        except RuntimeError:  # the store's host has died
            self._has_failed = True


def acquire(store: Store, seat: Seat, world_size: int) -> Doorbell | None:
    """Return the doorbell in this store, or ``None`` if it is not known to be safe on another thread."""
    store = without_prefixes(store)
    if type(store) not in (TCPStore, FileStore, HashStore):
        return None
    address = (store.host, store.port) if isinstance(store, TCPStore) else getattr(store, "path", id(store))
    with _lock:
        if address not in _doorbells or _doorbells[address].is_broken():
            connection = seat.store if isinstance(store, TCPStore) else store  # a wait holds a TCPStore's
            _doorbells[address] = Doorbell(address, store, connection, world_size)
        _doorbells[address].users += 1
        return _doorbells[address]


def _is_served_here(port: int) -> bool:
    """A ``TCPStore`` doesn't say whether it is the server."""
    listeners, ours = set(), set()
    for table in Path("/proc/self/net").glob("tcp*"):
        for _, address, _, state, *rest in map(str.split, table.read_text().splitlines()[1:]):
            if state == _LISTENING_SOCKET and int(address.rpartition(":")[2], 16) == port:
                listeners.add(f"socket:[{rest[5]}]")
    for descriptor in Path("/proc/self/fd").iterdir() if listeners else ():
        with contextlib.suppress(OSError):
            ours.add(os.readlink(descriptor))
    return bool(listeners & ours)


def _forget_the_parents() -> None:
    global _lock
    _lock = threading.RLock()
    _doorbells.clear()


os.register_at_fork(after_in_child=_forget_the_parents)
