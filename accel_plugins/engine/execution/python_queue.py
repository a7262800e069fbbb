"""The ``WorkQueue`` that needs no compiler."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections import OrderedDict, deque
from typing import Any

from accel_plugins.engine.execution.operation import Operation
from accel_plugins.engine.execution.work_queue import WorkQueue
from accel_plugins.engine.supervision.recorder import Record
from accel_plugins.engine.threads import first, is_programs_thread
from accel_plugins.engine.transport.transport import poll

#: Between frequent batches the worker naps this many times before it sleeps: waking costs more than a send.
_IDLE_NAPS = 100
#: How many handles that nobody is waiting for are polled in one slice.
_POLLS_PER_SLICE = 16


class PythonQueue(WorkQueue):
    """Starts operations in order and polls their handles. A caller does this itself where it may."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.current = self.thread_inside = None
        self._turn = threading.RLock()
        #: Oldest first.
        self._pending: OrderedDict[Operation, None] = OrderedDict()
        self._unstarted: deque[Operation] = deque()
        #: Each with its handle, in the order in which they are next polled.
        self._started: OrderedDict[Operation, Any] = OrderedDict()
        self._awaited: list[Operation] = []
        self._is_worker_awake, self._last_busy, self._newest_timeout = False, -math.inf, 0.0
        #: Some pending operation may time out before an older one.
        self._may_overtake = False

    def help(self, operation: Operation) -> None:
        # On the worker itself it is a finalizer that waits.
        if (self.is_concurrent and self._capabilities.abort) or self._worker.is_current():
            try:
                self._awaited.append(operation)
                while not operation.done:
                    if not self._progress(operation, self._nap_seconds):
                        operation.pause(self._nap_seconds / 5)
            finally:
                self._awaited.remove(operation)

    def backlog(self) -> int:
        return len(self._pending)

    def unfinished(self) -> list[Operation]:
        return list(self._pending)

    def running(self) -> list[Record]:
        if not self.is_concurrent:
            return [record] if (record := self.current) and record.started else []
        pending = list(self._pending) if self._may_overtake else [first(self._pending)]
        return [each.records[0] for each in pending if each]

    def _add(self, operation: Operation, here: bool) -> None:
        if here and not self.is_concurrent:
            with self._turn:
                self._advance(operation, None, 0)
            operation.raise_error()
            return
        timeout = operation.records[0].timeout
        self._may_overtake = bool(self._pending) and (self._may_overtake or timeout < self._newest_timeout)
        self._pending[operation], self._newest_timeout = None, timeout
        self._unstarted.append(operation)
        if here:
            self._progress(operation, 0)
        if not (operation.done or self._is_worker_awake):
            self._wake_worker()

    def _fail_all(self) -> None:
        self._unstarted.clear()
        for operation in list(self._pending):
            self._end(operation, self.health.error(operation.records[0]))

    def _wait_until_quiet(self, timeout: float) -> bool:
        if self.thread_inside is not None and self._turn.acquire(timeout=timeout):
            self._turn.release()
        return self.thread_inside is None

    def _wake_worker(self) -> None:
        self._is_worker_awake = True
        try:
            self._worker.submit(self._work)
        except BaseException:
            self._is_worker_awake = False
            raise

    def _work(self) -> None:
        # Naps are wasted where batches are further apart than they last, as in most of a job's many groups.
        is_frequent = time.monotonic() - self._last_busy < _IDLE_NAPS * self._nap_seconds
        idle_naps, most_naps = 0, self.is_concurrent * (_IDLE_NAPS if is_frequent else 1)
        self._last_busy = time.monotonic()
        while self.health.failure is None and (self._pending or idle_naps < most_naps):
            idle_naps += 1
            if self._pending:
                idle_naps, self._last_busy = 0, time.monotonic()
            if not self._pending or self._awaited or not self._progress(None, self._nap_seconds):
                time.sleep(self._nap_seconds)
        self._is_worker_awake = False
        if self._pending and self.health.failure is None:
            self._wake_worker()

    def _progress(self, awaited: Operation | None, patience: float) -> bool:
        """Start what is queued and poll what is running. Return False if another thread is doing that."""
        if self.is_concurrent and self.thread_inside is not None:
            return False
        with self._turn:
            while self._unstarted and self.health.failure is None:
                self._advance(self._unstarted.popleft(), None, 0)
            for operation in (due := self._due(awaited) if self._started and patience else []):
                if (handle := self._started.get(operation)) is not None:
                    # Only the last is waited for, and only if none has ended, so that no caller is held up.
                    self._advance(operation, handle, patience if operation is due[-1] else 0)
                    patience *= not operation.done
        return self.health.failure is None

    def _advance(self, operation: Operation, handle: Any, patience: float) -> None:
        """Start an operation, or poll its handle."""
        record, error = operation.records[0], None
        try:
            self.thread_inside, self.current = threading.get_ident(), record
            if handle is None and (handle := self.start(operation)) is not None:
                self._started[operation] = handle
            if handle is not None and self.health.failure is None and not poll(handle, patience):
                return
        except BaseException as raised:
            if (error := self._error_for(raised, record)) is raised:  # a Ctrl-C, or a vendor's sys.exit()
                self.quieten()
                self._end(operation, error := self.health.error(record))
                if is_programs_thread():
                    raise
        finally:
            self.thread_inside = self.current = None
        if self.health.failure is not None:  # an aborted Communicator may return as if all were well
            self.quieten()
            error = error or self.health.error(record)
        del handle
        self._end(operation, error)

    def _end(self, operation: Operation, error: BaseException | None) -> None:
        if not self.is_concurrent:  # first, so that a caller that wakes can run its next call itself
            self._pending.pop(operation, None)
        self._started.pop(operation, None)
        operation.finish(error)
        self._pending.pop(operation, None)

    def _due(self, awaited: Operation | None) -> list[Operation]:
        """Return the operations to poll now, with this thread's own last. The others take turns."""
        others = [*itertools.islice(self._started, _POLLS_PER_SLICE)]
        for operation in others if len(self._started) > _POLLS_PER_SLICE else ():
            if (handle := self._started.pop(operation, None)) is not None:
                self._started[operation] = handle
        due = [each for each in dict.fromkeys(others + self._awaited) if each is not awaited]
        return [each for each in (*due, awaited) if each is not None and each in self._started]
