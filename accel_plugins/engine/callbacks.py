"""Completes futures away from the threads that move data, since a user's callback may wait for more data."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator

from accel_plugins.engine.threads import start_daemon

#: A callback that takes this long may be waiting for a future that is queued behind it.
_STALL_SECONDS = 0.5


class Callbacks:
    """Runs one group's callbacks in order, so that collectives which they start are in one order too."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._busy_since: float | None = None
        self._is_stopped = False

    def submit(self, callback: Callable[[], None]) -> None:
        with self._lock:
            if not self._is_stopped:
                self._queue.put(callback)
                self._thread = self._thread or start_daemon("callbacks", self._work)
                return
        callback()

    def is_current_thread(self) -> bool:
        return self._thread is not None and self._thread is threading.current_thread()

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        """Cover a wait that doesn't depend on the queue."""
        self._busy_since = None
        try:
            yield
        finally:
            self._busy_since = time.monotonic()

    def overtake_if_stalled(self) -> None:
        with self._lock:
            if (
                self._busy_since
                and time.monotonic() > self._busy_since + _STALL_SECONDS
                and self._queue.qsize()
            ):
                self._busy_since = None
                self._thread = start_daemon("callbacks", self._work)

    def stop(self, timeout: float) -> None:
        """Run what is queued, and end the thread."""
        with self._lock:
            self._is_stopped = True
            self._queue.put(None)
        deadline = time.monotonic() + timeout
        while self._thread and self._thread.is_alive() and not self.is_current_thread():
            self._thread.join(_STALL_SECONDS)
            self.overtake_if_stalled()
            if time.monotonic() > deadline:
                return

    def _work(self) -> None:
        with self._lock:
            pass  # whoever started this thread has now noted it
        while self.is_current_thread() and (callback := self._queue.get()):
            self._busy_since = time.monotonic()
            callback()
            del callback  # it holds the operation's outputs
            if self.is_current_thread():
                self._busy_since = None
