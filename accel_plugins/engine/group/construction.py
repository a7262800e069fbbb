"""Lets a process make one edge's Communicator at a time. A library such as oneCCL hangs on two at once."""

from __future__ import annotations

import contextlib
import os
import threading
import uuid
from collections.abc import Callable, Iterator

from accel_plugins.engine.stores import poll


class ConstructionLock:
    """A holder whose group has failed loses it, since its constructor may never return."""

    def __init__(self) -> None:
        #: An edge takes the locks of its two processes in the order of these, so that none waits in a circle.
        self.name = uuid.uuid4().hex
        self._mutex = threading.Lock()
        self._holder: Callable[[], bool] | None = None

    @contextlib.contextmanager
    def held(self, has_stopped: Callable[[], bool]) -> Iterator[None]:
        """Enter with the lock, or without it once the caller's own group has stopped."""

        def holder() -> bool:  # a group's edges share `has_stopped`, and each needs an identity
            return has_stopped()

        def take() -> bool:
            with self._mutex:
                if self._holder is None or self._holder():
                    self._holder = holder
                return self._holder is holder

        try:
            poll(take, 1, has_stopped)
            yield
        finally:
            with self._mutex:
                if self._holder is holder:
                    self._holder = None


lock = ConstructionLock()
os.register_at_fork(after_in_child=lock.__init__)  # type: ignore[misc]
