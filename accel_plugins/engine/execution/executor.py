"""What runs a channel's operations, and makes sure that one thread at a time is inside its Communicator."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from accel_plugins.engine.execution.operation import Operation
from accel_plugins.engine.supervision.health import Health
from accel_plugins.engine.supervision.recorder import Record
from accel_plugins.engine.threads import Worker
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.engine.transport.devices import GroupDevices

#: The most unfinished operations that one executor holds. Each takes about 2 KiB.
MAX_BACKLOG = 250_000
_QUIET_SECONDS = 2.0


class Executor:
    """Holds the operations that have not ended. A subclass says when each runs, and on which thread."""

    #: Operations start at once, and end in any order.
    is_concurrent = False
    #: How long a thread that polls sleeps between two looks.
    nap_seconds = 0.001

    def __init__(self, name: str, declaration: Declaration, health: Health, devices: GroupDevices) -> None:
        self.health, self.declaration, self.devices = health, declaration, devices
        #: The operation that is inside the Communicator, and the thread that it is on.
        self.current: Record | None = None
        self.thread_inside: int | None = None
        #: Oldest first. An operation leaves once it is done.
        self.pending: OrderedDict[Operation, None] = OrderedDict()
        #: Its channel sets this.
        self.quieten: Callable[[], None] = lambda: None
        #: The C++ half of the channel's queue, whose calls came before any that are pending here.
        self.queue: Any = None
        self._turn = threading.RLock()
        self._worker = Worker(name, devices.make_current, health.fail_in_thread)

    def submit(self, operation: Operation, may_start_here: bool) -> None:
        """Have an operation's job run, without waiting for any peer."""
        raise NotImplementedError

    def running(self) -> list[Record]:
        """Return the operations whose time will run out first."""
        raise NotImplementedError

    def backlog(self) -> int:
        return len(self.pending) + (queue.backlog() if (queue := self.queue) else 0)

    def is_blocked(self) -> bool:
        """Say whether a call has not returned. A mere handle doesn't count."""
        return False

    def help(self, operation: Operation) -> None:
        """Called by a thread that is about to wait for an operation, and could do its work meanwhile."""

    def refuse_reentry(self, what: object) -> None:
        """A signal handler can't wait for the call that it has interrupted."""
        if self.thread_inside == threading.get_ident():
            raise RuntimeError(
                f"{self.health.label}: {what} was called from inside {self.current or 'another call'}, as "
                "by a signal handler. Set a flag there, and make the call once the first has returned."
            )

    def wait_until_quiet(self) -> None:
        """After an abort, wait a little for another thread to leave the Communicator."""
        if self.thread_inside not in (None, threading.get_ident()) and self._turn.acquire(
            timeout=_QUIET_SECONDS
        ):
            self._turn.release()
        if queue := self.queue:
            queue.wait_until_quiet(_QUIET_SECONDS)

    def fail_pending(self) -> None:
        if self.backlog():
            self.quieten()
        for operation in list(self.pending):
            operation.finish(self.health.error(operation.records[0]))
            self.pending.pop(operation, None)
        if queue := self.queue:
            queue.fail_pending()

    def stop(self, timeout: float) -> bool:
        """End the worker of a group that has stopped. Return whether no call is still running."""
        self.fail_pending()
        if self.thread_inside == threading.get_ident():
            timeout = 0  # a signal handler is above the call, which can't end before the handler does
        self._worker.stop(timeout)
        if is_free := self._turn.acquire(timeout=timeout):
            self._turn.release()
        return is_free and self.thread_inside is None
