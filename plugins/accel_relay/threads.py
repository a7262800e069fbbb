"""Threads that start on need and end when idle, so that resting groups need none."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable

#: An idle thread ends only in a process with many: Python 3.12 could start no other for ``atexit``.
_IDLE_SECONDS, _MANY_THREADS = 2.0, 16

#: It may return a last, short step. Its thread counts as free by then, so whoever that wakes starts no other.
Job = Callable[[], Callable[[], None] | None]


class Threads:
    """Runs up to ``limit`` jobs at once, and starts them in order."""

    def __init__(self, limit: float = math.inf) -> None:
        self._limit = limit
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._unfinished = 0
        self._threads: set[threading.Thread] = set()
        self._lock = threading.RLock()

    def has_free_thread(self) -> bool:
        """Say whether a job would start at once. This starts a thread if it takes one."""
        with self._lock:
            if len(self._threads) < min(self._unfinished + 1, self._limit):
                thread = threading.Thread(target=self._work, name="accel-plugins relay", daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # Python 3.12 starts none once the interpreter is exiting
                    return False
                self._threads.add(thread)
            return self._unfinished < len(self._threads)

    def submit(self, job: Job) -> bool:
        """Return False if the job needs a thread that can't start."""
        with self._lock:
            if not self.has_free_thread() and len(self._threads) < self._limit:
                return False
            self._unfinished += 1
            self._jobs.put(job)
        return True

    def stop(self, deadline: float) -> None:
        with self._lock:
            threads = list(self._threads)
        for _ in threads:
            self._jobs.put(None)
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _work(self) -> None:
        while job := self._next_job():
            last_step = job()
            del job  # it may hold tensors
            with self._lock:
                self._unfinished -= 1
            if last_step is not None:
                last_step()
            del last_step

    def _next_job(self) -> Job | None:
        while True:
            try:
                return self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty() and threading.active_count() > _MANY_THREADS:
                        self._threads.discard(threading.current_thread())
                        return None
