"""A process's one connection to a store, and the one thread that waits for it on behalf of all groups."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from torch.distributed import DistStoreError, FileStore, Store, TCPStore

from accel_plugins.engine.stores import own_connection
from accel_plugins.engine.threads import start_daemon

Result = TypeVar("Result")
log = logging.getLogger("accel_plugins")
#: A store that has owed an answer for this long holds up nobody else.
_FROZEN_SECONDS = 1.0


class StoreClient:
    """A store that is frozen holds this thread and no other, however often it is asked.

    :param store: Without any prefix.
    :param key: One that is there for as long as the store is.
    """

    def __init__(self, store: Store, key: str) -> None:
        before = _sockets()
        #: No request to it may wait for a key.
        self.store, self._key = own_connection(store), key
        self._socket = _socket_to(store.port, _sockets() - before) if isinstance(store, TCPStore) else None
        self._requests: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._posted: set[Callable[[], object]] = set()
        self._busy_since: float | None = None
        self._has_ended = self._has_failed = False

    def start(self, beat: Callable[[], object], period: Callable[[], float]) -> None:
        """Serve requests, and call ``beat`` between them, until ``stop``."""
        self._thread = start_daemon("store", lambda: self._serve(beat, period))

    def post(self, request: Callable[[], object]) -> bool:
        """Have a function called soon, unless it is waiting already. Return False if the store is stuck."""
        if self._has_ended or self._is_stuck(_FROZEN_SECONDS):
            return False
        if request not in self._posted:
            self._posted.add(request)
            self._requests.put(request)
        return True

    def ask(self, question: Callable[[], Result], patience: float) -> Result:
        """:raises DistStoreError: If there is no answer in time."""
        if threading.current_thread() is self._thread:
            return question()
        answer: futures.Future[Result] = futures.Future()

        def request() -> None:
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(question())
                except Exception as error:
                    answer.set_exception(DistStoreError(str(error)))

        if self._has_ended or self.is_gone():
            raise DistStoreError("its connection has closed")
        with contextlib.suppress(futures.TimeoutError):
            if not self._is_stuck(patience):
                self._requests.put(request)
                return answer.result(patience)
        answer.cancel()
        raise DistStoreError(f"no answer in {patience:g} s")

    def stop(self) -> None:
        """End the thread, once it has made the requests that are waiting."""
        self._has_ended = True
        self._requests.put(None)
        if self._thread is not threading.current_thread() and not self._is_stuck(_FROZEN_SECONDS):
            self._thread.join(_FROZEN_SECONDS)

    def is_gone(self) -> bool:
        """torch prints a backtrace for a question to a server that has gone, as rank 0's does at exit."""
        if isinstance(store := self.store, FileStore):  # and it would wait for a file that has been removed
            return not (os.path.exists(store.path) and store.check([self._key]))  # type: ignore[attr-defined]
        try:
            return self._socket is not None and not self._socket.recv(
                1, socket.MSG_PEEK | socket.MSG_DONTWAIT
            )
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def _is_stuck(self, seconds: float) -> bool:
        return (since := self._busy_since) is not None and time.monotonic() - since > seconds

    def _serve(self, beat: Callable[[], object], period: Callable[[], float]) -> None:
        next_beat = time.monotonic() + period()
        while True:
            with contextlib.suppress(queue.Empty):
                if (request := self._requests.get(timeout=max(next_beat - time.monotonic(), 0))) is None:
                    break
                self._posted.discard(request)
                self._make(request)
                del request  # it may hold a group
            if time.monotonic() >= next_beat and not self._has_ended:
                self._make(beat)
                next_beat = time.monotonic() + period()
        if self._socket is not None:
            self._socket.close()

    def _make(self, request: Callable[[], object]) -> None:
        try:
            self._busy_since = time.monotonic()
            request()
            self._has_failed = False
        except Exception as error:
            if not self._has_failed:
                log.info("the store could not be reached: %r", error)
            self._has_failed = True
        finally:
            self._busy_since = None


def _sockets() -> set[int]:
    found = set()
    with contextlib.suppress(OSError):
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                    found.add(int(name))
    return found


def _socket_to(port: int, descriptors: set[int]) -> socket.socket | None:
    """Return a copy of the one among these sockets that is connected to ``port``."""
    for descriptor in descriptors if socket.getdefaulttimeout() is None else ():  # or it would stop blocking
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as each:
            if each.getpeername()[1:2] == (port,):
                return each.dup()
    return None
