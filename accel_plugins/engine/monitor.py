"""What the watchdog looks for in one group: an expired deadline, a failed transport, a failed peer."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Sequence

from accel_plugins.engine.channel import Channel
from accel_plugins.engine.connect import Connection
from accel_plugins.engine.recorder import Record
from accel_plugins.engine.threads import start_daemon

_log = logging.getLogger("accel_plugins")


class Monitor:
    """:param asks_store: A peer may fail in a way that only the store tells."""

    def __init__(self, connection: Connection, channels: Sequence[Channel], asks_store: bool) -> None:
        self._health, self._callbacks = connection.health, connection.callbacks
        self._links, self._channels = connection.links(), channels
        self._checking = threading.Lock()
        self._is_investigating = False
        self._next_inquiry = 0.0 if asks_store else float("inf")

    def check_deadlines(self) -> None:
        """This runs no vendor code, so nothing can hold it up."""
        self._callbacks.overtake_if_stalled()
        running = self._running()
        now = time.monotonic()
        for record in running:
            if now - record.started > record.timeout:
                what = f"timed out after {record.timeout:g} s (raise the timeout if it only needs longer)"
                self._fail_later(what, record)
                return
            self._health.announce_wait(record)
        if running and now > max(self._next_inquiry, running[0].started + 1):
            self._next_inquiry = now + 1
            start_daemon("inquiry", lambda: self._fail_if_a_peer_has(running[0]))

    def check_transport(self) -> None:
        with self._checking:
            try:
                for link in self._links if self._is_watching() else ():
                    link.communicator.check()
            except Exception as error:
                self._fail_with(error, next(iter(self._running()), None))

    def stop(self, timeout: float) -> bool:
        """Return whether no ``check`` is running. The group has stopped, so no new one will start."""
        if is_free := self._checking.acquire(timeout=timeout):
            self._checking.release()
        return is_free

    def _is_watching(self) -> bool:
        return self._health.failure is None and not self._is_investigating

    def _running(self) -> list[Record]:
        """Return the operations under way, collectives and the oldest first."""
        try:
            records = [record for each in self._channels if self._is_watching() for record in each.running()]
        except Exception as error:  # a device reports its errors when an event is queried
            self._fail_with(error, None)
            return []
        return sorted(records, key=lambda record: (record.call.is_p2p, record.started))

    def _fail_with(self, error: Exception, record: Record | None) -> None:
        what = f"failed with {type(error).__name__}: {str(error).rstrip('.')}"
        self._fail_later(what if record else f"the transport {what}", record, error)

    def _fail_later(self, what: str, record: Record | None, cause: Exception | None = None) -> None:
        start_daemon("failure", lambda: self._fail(what, record, cause))
        self._is_investigating = True

    def _fail(self, what: str, record: Record | None, cause: Exception | None = None) -> None:
        self._health.fail(what, record, cause)
        # A call that was only queued has returned already, and no later one may come to raise this.
        if any(link.capabilities.stream_ordered for link in self._links):
            _log.error("%s The results of unfinished operations are undefined.", self._health.error())

    def _fail_if_a_peer_has(self, record: Record) -> None:
        if failure := self._health.peer_failure():
            self._fail(f"was abandoned by {failure}", record)
