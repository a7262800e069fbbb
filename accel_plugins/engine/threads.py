"""Threads that may never return, and ways to wait that a Ctrl-C can cut short at any moment."""

from __future__ import annotations

import ctypes
import itertools
import queue
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from accel_plugins.engine import finalizers

Result = TypeVar("Result")
#: An idle worker ends only in a process with many threads: Python 3.12 could start no other for ``atexit``.
_IDLE_SECONDS, _MANY_THREADS = 2.0, 16


class Abandoned(Exception):
    """The call did not return in time, and its thread was left behind."""


class EngineThread(threading.Thread):
    """One of the engine's own threads, whose device the engine may set."""

    #: The device that it was last given.
    device: object = None

    def __init__(self, name: str, target: Callable[[], object]) -> None:
        super().__init__(target=target, name=finalizers.PREFIX + name, daemon=True)
        finalizers.install()


class Latch:
    """Opens once. Unlike ``threading.Event`` it is cheap to make, and safe in a signal handler."""

    __slots__ = ("_gate", "done")

    def __init__(self) -> None:
        self.done = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def open(self) -> None:
        self.done = True
        try:  # noqa: SIM105 (suppress would take longer than all the rest)
            self._gate.release()
        except RuntimeError:  # it was open already
            pass

    def pause(self, seconds: float = 1.0) -> None:
        """Sleep until the latch is open, or for this long."""
        if not self.done and self._gate.acquire(timeout=max(seconds, 0)):
            self.open()


class CountedDict(OrderedDict[Any, Any]):
    """Keeps its length in ``size``, which C++ reads without the GIL. Change it only by these methods."""

    def __init__(self) -> None:
        super().__init__()
        self.size, self._lock = ctypes.c_long(), threading.RLock()

    def __setitem__(self, key: Any, value: Any) -> None:
        with self._lock:
            super().__setitem__(key, value)
            self.size.value = len(self)

    def pop(self, key: Any, default: Any = None) -> Any:
        with self._lock:
            value = super().pop(key, default)
            self.size.value = len(self)
            return value

    def forget_parent(self) -> None:
        self.clear()
        self.size.value, self._lock = 0, threading.RLock()


class Worker:
    """Runs jobs one after another, on a thread that starts on need.

    :param prepare: Is called before each job, which runs even if this raises.
    :param fail: Is given whatever either raises.
    """

    def __init__(self, name: str, prepare: Callable[[], None], fail: Callable[[BaseException], None]) -> None:
        self._name, self._prepare, self._fail = name, prepare, fail
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._is_stopped = False

    def submit(self, job: Callable[[], object]) -> None:
        """Queue a job. Once the worker has been stopped, the caller runs it."""
        with self._lock:
            if not self._is_stopped:
                self._jobs.put(job)
                if self._thread is None:  # noted before it starts, so that a signal handler starts no second
                    self._thread = EngineThread(self._name, self._work)
                    try:
                        self._thread.start()
                    except RuntimeError:
                        self._thread = None
                        raise
                return
        job()

    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def stop(self, timeout: float) -> None:
        """Run what is queued, and end the thread."""
        with self._lock:
            self._is_stopped = True
            self._jobs.put(None)
            thread = self._thread
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join(timeout)

    def _work(self) -> None:
        while job := self._next_job():
            self._run(self._prepare)
            self._run(job)
            del job  # it may hold tensors

    def _run(self, function: Callable[[], object]) -> None:
        try:
            function()
        except BaseException as error:
            self._fail(error)

    def _next_job(self) -> Callable[[], object] | None:
        while True:
            try:
                return self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty() and threading.active_count() > _MANY_THREADS:
                        self._thread = None
                        return None


def is_programs_thread() -> bool:
    return not isinstance(threading.current_thread(), EngineThread)


def first(items: Iterable[Result]) -> Result | None:
    """Return the first item of a collection that other threads change. One C call can't be interrupted."""
    return next(itertools.chain(items), None)


def start_daemon(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = EngineThread(name, target)
    thread.start()
    return thread


def call_with_timeout(name: str, function: Callable[[], Result], timeout: float) -> Result:
    """Call ``function`` on a thread of its own, and give up on it after ``timeout`` seconds."""
    results: list[Result] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)

    try:
        thread = start_daemon(name, run)
    except RuntimeError:  # newer Pythons start no thread once the interpreter is exiting
        return function()
    thread.join(min(timeout, threading.TIMEOUT_MAX))
    if errors:
        raise errors.pop()  # left in the list, it would be in a cycle with its frames and all that they hold
    if not results:
        raise Abandoned(name)
    return results[0]
