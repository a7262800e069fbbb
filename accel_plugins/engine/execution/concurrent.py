"""Keeps many batches of messages going at once, for a Communicator with ``independent_p2p``."""

from __future__ import annotations

import itertools
import math
import os
import threading
import time
from collections import OrderedDict, deque

from accel_plugins.engine.execution.executor import Executor
from accel_plugins.engine.execution.operation import Operation
from accel_plugins.engine.supervision.health import Health
from accel_plugins.engine.supervision.recorder import Record
from accel_plugins.engine.threads import first
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.engine.transport.devices import GroupDevices
from accel_plugins.engine.transport.transport import poll

#: How long a thread stays inside one handle before it lets new batches start.
_SLICE_SECONDS = 0.001
#: Between frequent batches the worker naps this many times before it sleeps: waking costs more than a send.
_IDLE_NAPS = 100
#: How many handles that nobody is waiting for are polled in one slice.
_POLLS_PER_SLICE = 16


class ConcurrentExecutor(Executor):
    """Starts batches in order and polls their handles. A waiting caller does this itself, else a worker."""

    is_concurrent = True

    def __init__(self, name: str, declaration: Declaration, health: Health, devices: GroupDevices) -> None:
        super().__init__(name, declaration, health, devices)
        # Where ranks share cores, a thread that wakes for nothing takes one from a rank with work to do.
        ranks_on_host = 1 if declaration.capabilities.multi_host else declaration.size
        ranks_per_core = ranks_on_host / len(os.sched_getaffinity(0))
        self.nap_seconds = _SLICE_SECONDS * (min(2.5 * ranks_per_core, 10) if ranks_per_core > 1 else 1)
        self._is_interruptible = declaration.capabilities.abort
        self._unstarted: deque[Operation] = deque()
        #: In the order in which they are next polled.
        self._started: OrderedDict[Operation, None] = OrderedDict()
        self._awaited: list[Operation] = []
        self._is_worker_awake, self._last_busy = False, -math.inf
        self._newest_timeout = 0.0
        #: Some pending operation may time out before an older one.
        self._may_overtake = False

    def submit(self, operation: Operation, may_start_here: bool) -> None:
        timeout = operation.records[0].timeout
        self._may_overtake = bool(self.pending) and (self._may_overtake or timeout < self._newest_timeout)
        self.pending[operation], self._newest_timeout = None, timeout
        self._unstarted.append(operation)
        if may_start_here and self._is_interruptible:
            self._advance(operation, 0)
        if not (operation.done or self._is_worker_awake):
            self._wake_worker()

    def running(self) -> list[Record]:
        """The oldest times out first, unless the group's timeout has been shortened since."""
        if (oldest := first(self.pending)) is None:
            return []
        return [each.records[0] for each in (list(self.pending) if self._may_overtake else [oldest])]

    def help(self, operation: Operation) -> None:
        if not (self._is_interruptible or self._worker.is_current()):
            return
        try:
            self._awaited.append(operation)
            while not operation.done:
                if not self._advance(operation, self.nap_seconds):
                    operation.pause(_SLICE_SECONDS / 5)
        finally:
            self._awaited.remove(operation)

    def stop(self, timeout: float) -> bool:
        is_free = super().stop(timeout)
        self._unstarted.clear()
        self._started.clear()
        return is_free

    def _wake_worker(self) -> None:
        self._is_worker_awake = True
        self._worker.submit(self._work)

    def _work(self) -> None:
        # Naps are wasted where batches are further apart than they last, as in most of a job's many groups.
        is_frequent = time.monotonic() - self._last_busy < _IDLE_NAPS * self.nap_seconds
        idle_naps, self._last_busy = 0, time.monotonic()
        while self.health.failure is None and idle_naps < (_IDLE_NAPS if is_frequent else 1):
            idle_naps += 1
            if self.pending:
                idle_naps, self._last_busy = 0, time.monotonic()
            if not self.pending or self._awaited or not self._advance(None, _SLICE_SECONDS):
                time.sleep(self.nap_seconds)
        self._is_worker_awake = False
        if self.pending and self.health.failure is None:
            self._wake_worker()

    def _advance(self, awaited: Operation | None, patience: float) -> bool:
        """Start what is queued and poll what is running. Return False if another thread is doing that."""
        if self.thread_inside is not None:
            return False
        with self._turn:
            try:
                self.thread_inside = threading.get_ident()
                while self._unstarted and self.health.failure is None:
                    operation = self._unstarted.popleft()
                    self.current, self._started[operation] = operation.records[0], None
                    operation.handle = operation.start()
                self._poll(self._due(awaited, patience), patience)
            except BaseException as error:
                if self.health.fail_with(error, self.current) is error:
                    raise
            finally:
                self.thread_inside = self.current = None
        if self.health.failure is not None:
            self.fail_pending()
        return True

    def _poll(self, due: list[Operation], patience: float) -> None:
        for operation in due:
            self.current, handle = operation.records[0], operation.handle
            if self.health.failure is not None:
                return
            # Only the last is waited for, and only if none has ended, so that no caller is kept waiting.
            has_ended = handle is None or poll(handle, patience if operation is due[-1] else 0)
            if has_ended and self.health.failure is None:  # an aborted handle may end as if all were well
                del handle, self._started[operation]
                operation.finish()
                self.pending.pop(operation, None)
                patience = 0

    def _due(self, awaited: Operation | None, patience: float) -> list[Operation]:
        """Return the batches to poll now, with this thread's own last. The others take turns."""
        if len(self._started) == 1:
            return [*self._started]
        others = [*itertools.islice(self._started, _POLLS_PER_SLICE)] if patience else []
        for operation in others:
            self._started.move_to_end(operation)
        due = [each for each in dict.fromkeys(others and others + self._awaited) if each is not awaited]
        return [each for each in (*due, awaited) if each is not None and each in self._started]
