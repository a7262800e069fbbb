"""Runs operations one after another: on the caller's thread when it can, else on a worker."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from accel_plugins.engine.execution.executor import Executor
from accel_plugins.engine.execution.launches import LaunchOrder, launch_order
from accel_plugins.engine.execution.operation import Operation
from accel_plugins.engine.supervision.health import Mismatch, unraised
from accel_plugins.engine.supervision.recorder import Record
from accel_plugins.engine.threads import first


class SequentialExecutor(Executor):
    """For collectives, and for messages of a Communicator that lacks ``independent_p2p``."""

    @property
    def _launches(self) -> LaunchOrder | None:
        """It depends on the device, which the first call may decide."""
        return launch_order(self.declaration)

    def can_run_here(self) -> bool:
        """A call that nothing could interrupt must not run on the caller's thread."""
        return self.declaration.capabilities.abort and not (
            self._launches.queued if self._launches else self.backlog()
        )

    def run(self, record: Record, job: Callable[..., object], *arguments: Any) -> None:
        """Run an operation to its end on this thread."""
        try:
            with self._turn:
                if (queue := self.queue) is None:
                    self.run_in_turn(record, job, *arguments)
                    return
                try:
                    queue.hold()
                    self.run_in_turn(record, job, *arguments)
                finally:
                    queue.let_go()
        except BaseException:
            if self.health.failure is not None:
                self.quieten()
            raise

    def run_in_turn(self, record: Record, job: Callable[..., object], *arguments: Any) -> None:
        """As ``run``, on a thread that has the Communicator to itself."""
        health = self.health
        try:
            record.started = time.monotonic()
            self.thread_inside, self.current = threading.get_ident(), record
            if self.declaration.capabilities.ordered_launches and (launches := self._launches):
                launches.wait_for_turn(record, self)
            if health.failure is None:
                job(*arguments)
        except Mismatch as mismatch:
            raise health.mismatch_error(record, mismatch) from None
        except BaseException as error:
            raise health.fail_with(error, record)  # noqa: B904 (the cause is the group's first)
        finally:
            self.thread_inside = self.current = None
        # An aborted Communicator may return as if all were well.
        if health.failure is not None:
            raise health.error(record)

    def submit(self, operation: Operation, may_start_here: bool) -> None:
        if may_start_here and self.can_run_here():
            try:
                self.run(operation.records[0], operation.job)  # type: ignore[arg-type]
            except Exception as error:
                operation.finish(error)
                raise
            operation.finish()
            return
        self.pending[operation] = None
        if self._launches is not None:
            self._launches.add(operation)
        self._worker.submit(self._run_next)

    def help(self, operation: Operation) -> None:
        """A finalizer that runs on the worker, between two operations, waits for one of its own."""
        while self._worker.is_current() and operation in self.pending:
            self._run_next()

    def withdraw(self, operation: Operation) -> None:
        """Keep an interrupted call from running. Peers expect it, so the group fails in its turn."""
        if not operation.done:
            operation.job = functools.partial(self.health.interrupt, operation.records[0])
            if operation.records[0].started:
                self.health.interrupt(operation.records[0])

    def running(self) -> list[Record]:
        return [record] if (record := self.current) else []

    def is_blocked(self) -> bool:
        return bool(self.current or self.backlog())

    def _run_next(self) -> None:
        if (operation := first(self.pending)) is None:
            return
        outcome = None
        try:
            self.run(operation.records[0], operation.start)
        except Exception as error:
            outcome = unraised(error)
        except BaseException:  # such as a vendor's sys.exit()
            outcome = self.health.error(operation.records[0])
        # First, so that a caller that wakes finds nothing queued, and can run its next call itself.
        self.pending.pop(operation, None)
        operation.finish(outcome)
