"""Keeps the garbage collector from running the program's finalizers on the engine's threads.

One that waits for a Work would wait for the very thread that it has interrupted. So a collection there holds
the objects that have finalizers, and another thread collects them.
"""

from __future__ import annotations

import functools
import gc
import operator
import threading
import time
import weakref

#: The threads that finalizers must not run on have names that start with this.
PREFIX = "accel-plugins "
#: This one runs the program's code anyway.
CALLBACKS = "callbacks"
_MIDDLE, _TRIES = 1, 2000
_held: list[object] = []
#: The generations that another thread is about to collect.
_due: set[int] = set()


class _Hook(threading.local):
    """Runs no Python on the main thread, where a signal handler's exception would be lost in it."""

    __call__ = property(operator.attrgetter("handler"))

    def __init__(self) -> None:
        is_main = threading.get_ident() == threading.main_thread().ident
        self.handler = operator.is_ if is_main else _hold_finalizers


@functools.cache
def install() -> None:
    gc.callbacks.append(_Hook())


def _hold_finalizers(phase: str, info: dict[str, int]) -> None:
    if phase == "start":
        for generation in range(info["generation"] + 1) if _may_be_needed() else ():
            _held.extend(filter(_has_finalizer, gc.get_objects(generation)))
    elif _held:
        _held.clear()
        # What was held is a generation older now, where it could stay for long. Collecting the oldest takes
        # so long that it is done only in place of such a collection.
        generation = max(info["generation"], _MIDDLE)
        if info["generation"] != _MIDDLE and generation not in _due:
            _due.add(generation)
            try:
                threading.Thread(target=_collect, args=[generation], daemon=True).start()
            except RuntimeError:  # no thread can start now, so a later collection must ask again
                _due.discard(generation)


def _may_be_needed() -> bool:
    """Say whether a Work could be waiting for this thread. One that is starting is not listed yet."""
    # Not current_thread(), which would make an object for a thread that Python didn't start.
    if thread := threading._active.get(threading.get_ident()):  # type: ignore[attr-defined]
        return thread.name.startswith(PREFIX) and not thread.name.endswith(CALLBACKS)
    return any(each.name.startswith(PREFIX) for each in list(threading._limbo))  # type: ignore[attr-defined]


def _collect(generation: int) -> None:
    # `collect` does nothing while another collection runs, such as the one that has asked for this.
    for _ in range(_TRIES):
        time.sleep(0.002)
        _due.discard(generation)
        before = gc.get_stats()[generation]["collections"]
        gc.collect(generation)
        if gc.get_stats()[generation]["collections"] > before:
            return


def _has_finalizer(each: object) -> bool:
    return hasattr(type(each), "__del__") or weakref.getweakrefcount(each) > 0
