"""What runs a channel's operations. It lets one thread at a time into the Communicator's Python methods."""

from __future__ import annotations

import abc
import functools
import os
import threading
import time
from collections.abc import Callable

from accel_plugins.api.communicator import Handle
from accel_plugins.engine.execution.launches import launch_order
from accel_plugins.engine.execution.operation import Operation
from accel_plugins.engine.supervision.health import Health, Mismatch
from accel_plugins.engine.supervision.recorder import Record
from accel_plugins.engine.threads import Worker
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.engine.transport.devices import GroupDevices

#: The most unfinished operations that one queue holds. Each takes about 2 KiB.
MAX_BACKLOG = 250_000
_NAP_SECONDS, _QUIET_SECONDS = 0.001, 2.0


class WorkQueue(abc.ABC):
    """Holds the operations that have not ended. A group has the ``PythonQueue`` or the ``CompiledQueue``.

    :param is_concurrent: Operations start in order, at once, and end in any order. Otherwise each runs to its
        end before the next starts.
    """

    #: The operation that is inside the Communicator, and the thread that it is on.
    current: Record | None
    thread_inside: int | None

    def __init__(
        self, name: str, declaration: Declaration, health: Health, devices: GroupDevices, is_concurrent: bool
    ) -> None:
        self.health, self.declaration, self.devices = health, declaration, devices
        self.is_concurrent, self._capabilities = is_concurrent, declaration.capabilities
        #: Returns once an ``abort`` that was called has returned. Its channel sets this.
        self.wait_for_abort: Callable[[], None] = lambda: None
        self._worker = Worker(name, devices.make_current, health.fail_in_thread)
        # Where ranks share cores, a thread that wakes for nothing takes one from a rank with work to do.
        ranks_per_core = (1 if self._capabilities.multi_host else declaration.size) / len(
            os.sched_getaffinity(0)
        )
        is_crowded = is_concurrent and ranks_per_core > 1
        self._nap_seconds = _NAP_SECONDS * (min(2.5 * ranks_per_core, 10) if is_crowded else 1)

    def submit(self, operation: Operation, here: bool) -> None:
        """Have an operation's job run.

        :param here: Start it on this thread, which ``can_run_here`` must have allowed. Unless the queue is
            concurrent it then ends here too, and its error is raised.
        """
        if not here and (launches := launch_order(self.declaration)):
            launches.add(operation)
        self._add(operation, here)

    def can_run_here(self) -> bool:
        """A call that nothing could interrupt must not run on the caller's thread."""
        if self.is_concurrent or not self._capabilities.abort:
            return self._capabilities.abort
        launches = launch_order(self.declaration)
        return not ((launches and launches.queued) or self.backlog())

    def is_blocked(self) -> bool:
        """Say whether a call has not returned. A mere handle doesn't count."""
        return not self.is_concurrent and bool(self.thread_inside or self.backlog())

    def refuse_reentry(self, what: object) -> None:
        """A signal handler can't wait for the call that it has interrupted."""
        if self.thread_inside == threading.get_ident():
            raise RuntimeError(
                f"{self.health.label}: {what} was called from inside {self.current or 'another call'}, as "
                "by a signal handler. Set a flag there, and make the call once the first has returned."
            )

    def withdraw(self, operation: Operation) -> None:
        """Keep an interrupted call from running. Peers expect it, so the group fails in its turn."""
        if not operation.done:
            operation.job = functools.partial(self.health.interrupt, operation.records[0])
            if operation.records[0].started:
                self.health.interrupt(operation.records[0])

    def quieten(self) -> None:
        """Once the group has been stopped, return when its Communicator no longer touches any tensor."""
        self.health.wait_for_stop()
        self.wait_for_abort()
        if self._capabilities.abort:
            self._wait_until_quiet(_QUIET_SECONDS)

    def fail_pending(self) -> None:
        """End every operation of a group that has stopped."""
        if self.backlog():
            self.quieten()
            self._fail_all()

    def close(self, timeout: float) -> bool:
        """End the thread of a group that has stopped. Return whether no call is still running."""
        self.fail_pending()
        if self.thread_inside == threading.get_ident():
            timeout = 0  # a signal handler is above the call, which can't end before the handler does
        is_free = self._wait_until_quiet(timeout)
        self._worker.stop(timeout if is_free else 0)
        self.wait_for_abort = lambda: None
        return is_free

    def start(self, operation: Operation) -> Handle | None:
        """Run an operation's job, on the thread that has the turn."""
        record = operation.records[0]
        if operation.device_work is not None:
            self.devices.make_current()  # its device may be newer than this thread
        if not self.is_concurrent:
            record.started = time.monotonic()
        if self._capabilities.ordered_launches and (launches := launch_order(self.declaration)):
            launches.wait_for_turn(record, operation.owner)
        return operation.start() if self.health.failure is None else None

    def _error_for(self, error: BaseException, record: Record) -> BaseException:
        """Return what the caller sees. All but a mismatch that was found in time fails the group."""
        if isinstance(error, Mismatch):
            return self.health.mismatch_error(record, error)
        return self.health.fail_with(error, record)

    def stop(self) -> None:  # noqa: B027
        """The group has failed or ended, so start no further step."""

    @abc.abstractmethod
    def help(self, operation: Operation) -> None:
        """Called by a thread that is about to wait for an operation, and could do its work meanwhile."""

    @abc.abstractmethod
    def backlog(self) -> int: ...

    @abc.abstractmethod
    def unfinished(self) -> list[Operation]:
        """Return the operations that no caller is running to their end."""

    @abc.abstractmethod
    def running(self) -> list[Record]:
        """Return the operations whose time will run out first."""

    @abc.abstractmethod
    def _add(self, operation: Operation, here: bool) -> None: ...

    @abc.abstractmethod
    def _fail_all(self) -> None: ...

    @abc.abstractmethod
    def _wait_until_quiet(self, timeout: float) -> bool:
        """Return whether no thread is inside the Communicator. This one doesn't wait for itself."""
