"""Runs one channel's operations in order: on the caller's thread when it can, else on a worker."""

from __future__ import annotations

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from accel_plugins.engine import recorder, streams
from accel_plugins.engine.agreement import Mismatch
from accel_plugins.engine.collectives import Steps
from accel_plugins.engine.health import Health
from accel_plugins.engine.operation import Operation
from accel_plugins.engine.recorder import Record
from accel_plugins.engine.threads import start_daemon

Action = Callable[[], None]


class Lane:
    def __init__(self, name: str, device: torch.device, health: Health, interruptible: bool) -> None:
        self._name, self._device, self._health = name, device, health
        self._interruptible = interruptible
        #: Held by whichever thread is inside the Communicator. A signal handler may re-enter it.
        self._turn = threading.RLock()
        self._running: Record | None = None
        self._backlog: deque[tuple[Operation, Action]] = deque()
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None
        self._starting = threading.Lock()

    def can_run_here(self) -> bool:
        """A call that nothing could interrupt must not run on the caller's thread."""
        return self._interruptible and not self._backlog

    def run(self, record: Record, action: Action) -> None:
        """Run an operation on this thread."""
        self.run_steps(record, lambda outputs, inputs: action(), (), ())

    def run_steps(
        self, record: Record, steps: Steps, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> None:
        """Like ``run``, with no closure to make."""
        health = self._health
        with self._turn:
            if self._running is not None:
                raise RuntimeError(
                    f"{health.label}: {record.call} was called from inside {self._running.call}, "
                    "as by a signal handler. Set a flag there, and make the call once the first has returned."
                )
            record.started = time.monotonic()
            self._running = record
            try:
                if health.failure is None:
                    steps(outputs, inputs)
            except Mismatch as mismatch:
                raise self._mismatch_error(record, mismatch) from None
            except BaseException as error:
                raise health.fail_with(error, record)  # noqa: B904 (the cause is the group's first)
            finally:
                self._running = None
        # An aborted Communicator may return as if all were well.
        if health.failure is not None:
            raise health.error(record)

    def submit(self, operation: Operation, action: Action) -> None:
        """Queue an operation for the worker."""
        self._backlog.append((operation, action))
        with self._starting:
            self._worker = self._worker or start_daemon(self._name, self._work)
        self._wakeups.put(True)
        if self._health.failure is not None:
            self.fail_pending()

    def pending(self) -> list[Operation]:
        return [operation for operation, _ in self._backlog.copy()]

    def running(self) -> list[Record]:
        record = self._running
        return [] if record is None else [record]

    def fail_pending(self) -> None:
        for operation in self.pending():
            operation.finish(self._health.error(operation.records[0]))

    def stop(self, timeout: float) -> bool:
        """End the worker. Return whether the Communicator is now free of calls."""
        self._wakeups.put(False)
        if self._worker not in (None, threading.current_thread()):
            self._worker.join(timeout)  # type: ignore[union-attr]
        if is_free := self._turn.acquire(timeout=timeout):
            self._turn.release()
        return is_free and self._running is None

    def _work(self) -> None:
        streams.make_current(self._device)
        while self._wakeups.get():
            while self._backlog:
                self._run_next()

    def _run_next(self) -> None:
        operation, action = self._backlog[0]
        error = None
        try:
            self.run(operation.records[0], action)
        except BaseException as raised:
            error = raised
        self._backlog.popleft()
        del action  # it holds the inputs, which the caller may free as soon as it wakes
        operation.finish(error)

    def _mismatch_error(self, record: Record, mismatch: Mismatch) -> DistBackendError:
        path = recorder.dump()
        return DistBackendError(
            f"{self._health.label}: mismatch in the collective with sequence number {record.seq}. "
            f"Nothing was sent. Make these calls agree:{mismatch}"
            + (f"\nRecent operations are in {path}." if path else "")
        )
