"""Tells listeners when operations have truly ended: on a device, when they have left their stream."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence

from accel_plugins.engine.supervision.health import Health
from accel_plugins.engine.supervision.recorder import Record
from accel_plugins.engine.threads import Worker

_POLL_SECONDS = 0.0002
_Entry = tuple[Sequence[Record], Callable[[], object]]


class Completions:
    """One group's. Its thread runs only while somebody is listening.

    :param sweep: Notes which of the group's calls have left their streams, and says whether any has not.
    """

    def __init__(self, health: Health, prepare: Callable[[], None], sweep: Callable[[], bool]) -> None:
        self._health, self._sweep = health, sweep
        self._worker = Worker("completions", prepare, health.fail_in_thread)
        self._added: deque[_Entry] = deque()

    def when_ended(self, records: Sequence[Record], listener: Callable[[], object]) -> None:
        """Have a function called on that thread, once these operations have succeeded or never will."""
        self._added.append((records, listener))
        self._worker.submit(self._poll)

    def stop(self, timeout: float) -> None:
        """Tell the listeners of a group that has stopped, and end the thread."""
        self._worker.stop(timeout)
        self._sweep = bool

    def _poll(self) -> None:
        waiting: list[_Entry] = []
        while self._added or waiting:
            with contextlib.suppress(IndexError):
                while True:
                    waiting.append(self._added.popleft())
            is_over = not self._is_busy()
            entries, waiting = waiting, []
            for records, listener in entries:
                if is_over or all(record.finished for record in records):
                    listener()
                else:
                    waiting.append((records, listener))
            time.sleep(_POLL_SECONDS * bool(waiting))

    def _is_busy(self) -> bool:
        try:
            return self._health.failure is None and self._sweep()
        except RuntimeError as error:  # the device itself has failed
            self._health.fail_with(error, None)
            return False
