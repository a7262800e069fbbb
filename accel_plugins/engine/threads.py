"""Runs code that may never return."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

Result = TypeVar("Result")


class Abandoned(Exception):
    """The call did not return in time, and its thread was left behind."""


def start_daemon(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"accel-plugins {name}", daemon=True)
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
