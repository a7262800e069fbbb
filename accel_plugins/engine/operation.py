"""An operation that was started and that its caller may wait for later."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.distributed import DistBackendError

from accel_plugins.engine import tracing
from accel_plugins.engine.callbacks import Callbacks
from accel_plugins.engine.health import Health
from accel_plugins.engine.recorder import Record, Recorder
from accel_plugins.engine.streams import Flight
from accel_plugins.engine.threads import Abandoned, call_with_timeout

_finishing = threading.Lock()


class Operation:
    """It is ``done`` when the host's part is over. On a device with streams it may then still be running."""

    __slots__ = (
        "_callbacks",
        "_gate",
        "_runner",
        "done",
        "error",
        "flight",
        "health",
        "helper",
        "outputs",
        "recorder",
        "records",
        "source",
    )

    def __init__(
        self,
        health: Health,
        recorder: Recorder,
        runner: Callbacks,
        records: Sequence[Record],
        outputs: Sequence[Tensor],
    ) -> None:
        self.health, self.recorder, self.records, self.outputs = health, recorder, records, outputs
        self._runner = runner
        self.done = False
        self.error: BaseException | None = None
        self.flight: Flight | None = None
        #: For a receive, the rank that it came from.
        self.source: int | None = None
        #: If set, a thread that waits calls this to do the operation's work itself.
        self.helper: Callable[[Operation], None] | None = None
        self._callbacks: list[Callable[[], None]] = []
        self._gate = threading.Lock()
        self._gate.acquire()

    def finish(self, error: BaseException | None = None) -> None:
        """Wake the waiters and hand over the callbacks. Only the first call counts."""
        with _finishing:
            if self.done:
                return
            self.error, self.done, self.helper = error, True, None
        if error is None and (self.flight is None or self.flight.end is None):
            now = time.monotonic()
            for record in self.records:
                record.finished = now
            self.flight = None
        self._gate.release()
        while self._callbacks:
            self._runner.submit(self._callbacks.pop(0))

    def when_done(self, callback: Callable[[], None]) -> None:
        with _finishing:
            if not self.done:
                self._callbacks.append(callback)
                return
        callback()

    def end_here_if_in_callback(self) -> None:
        """A callback may wait for this operation's future, which its own thread would have to complete."""
        if self._runner.is_current_thread():
            with self._runner.excused():
                while not self.done:
                    self.pause(1.0)

    def is_completed(self) -> bool:
        return self.done and (self.error is not None or self.flight is None or self.flight.has_ended())

    def pause(self, seconds: float) -> None:
        """Sleep until the operation is done, or for this long."""
        if not self.done and self._gate.acquire(timeout=max(seconds, 0)):
            self._gate.release()

    def wait(self, timeout: float | None = None) -> None:
        """Return when the result can be used on the current stream, or raise the operation's error.

        Running out of ``timeout`` raises too, but leaves the operation running and the group usable.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        if deadline is None and (helper := self.helper) is not None:
            helper(self)
        while not self.done:
            remaining = 1.0 if deadline is None else deadline - time.monotonic()
            if remaining <= 0:
                raise self._expired(timeout)
            self.pause(min(remaining, 1.0))
        if self.error is not None:
            raise self.error
        if (flight := self.flight) is not None and flight.end is not None:
            if deadline is not None and not flight.has_ended():
                with contextlib.suppress(Abandoned):
                    call_with_timeout("wait", flight.end.synchronize, max(deadline - time.monotonic(), 0))
                if not flight.has_ended():
                    raise self._expired(timeout)
            if self.health.failure is not None and not self.records[0].finished:
                raise self.health.error(self.records[0])
            flight.order_caller()

    def note_wait(self) -> None:
        if tracing.is_active():
            tracing.waited(self.recorder, self.records)

    def _expired(self, timeout: float | None) -> DistBackendError:
        record = self.records[0]
        return DistBackendError(
            f"{self.health.label}: wait() timed out after {timeout:g} s on {record}."
            f"{self.health.absentees(record)} It is still running, and may be waited for again."
        )
