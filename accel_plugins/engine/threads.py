"""Threads that may never return, and ways to wait that a Ctrl-C can cut short at any moment."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import TypeVar

Result = TypeVar("Result")


class Abandoned(Exception):
    """The call did not return in time, and its thread was left behind."""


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


class Worker:
    """Runs jobs one after another, on a thread that starts with the first and calls ``prepare``."""

    def __init__(self, name: str, prepare: Callable[[], None]) -> None:
        self._name, self._prepare = name, prepare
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
                    self._thread = _daemon(self._name, self._work)
                    self._thread.start()
                return
        job()

    def stop(self, timeout: float) -> None:
        """Run what is queued, and end the thread."""
        with self._lock:
            self._is_stopped = True
            self._jobs.put(None)
        if self._thread and self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _work(self) -> None:
        self._prepare()
        while job := self._jobs.get():
            job()
            del job  # it may hold tensors


def first(items: Iterable[Result]) -> Result | None:
    """Return the first item of a collection that other threads change. One C call can't be interrupted."""
    return next(itertools.chain(items), None)


def start_daemon(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = _daemon(name, target)
    thread.start()
    return thread


def call_with_timeout(name: str, function: Callable[[], Result], timeout: float) -> Result:
    """Call ``function`` on a thread of its own, and give up on it after ``timeout`` seconds."""
    outcome: futures.Future[Result] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        thread = start_daemon(name, run)
    except RuntimeError:  # newer Pythons start no thread once the interpreter is exiting
        return function()
    thread.join(min(timeout, threading.TIMEOUT_MAX))
    if not outcome.done():
        raise Abandoned(name)
    return outcome.result()


def _daemon(name: str, target: Callable[[], object]) -> threading.Thread:
    return threading.Thread(target=target, name=f"accel-plugins {name}", daemon=True)
