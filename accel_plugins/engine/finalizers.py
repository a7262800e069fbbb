"""Keeps the garbage collector from running the program's finalizers on the engine's threads.

One that waits for a Work would wait for the very thread that it has interrupted. So a collection there holds
the objects that have finalizers, and another thread collects them.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import threading
import weakref

#: The threads that finalizers must not run on have names that start with this.
PREFIX = "accel-plugins "
#: This one runs the program's code anyway.
CALLBACKS = "callbacks"
_MIDDLE = 1
_held: list[object] = []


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
    # Not current_thread(), which would make an object for a thread that Python didn't start.
    thread = threading._active.get(threading.get_ident())  # type: ignore[attr-defined]
    if not (thread and thread.name.startswith(PREFIX)) or thread.name.endswith(CALLBACKS):
        return
    if phase == "start":
        for generation in range(info["generation"] + 1):
            _held.extend(filter(_has_finalizer, gc.get_objects(generation)))
        return
    has_held = bool(_held)
    _held.clear()
    # What was held is a generation older now, where it could stay for long. Collecting the oldest takes so
    # long that it is done only in place of such a collection.
    if has_held and info["generation"] != _MIDDLE:
        with contextlib.suppress(RuntimeError):  # no thread starts once Python exits
            threading.Timer(0.002, gc.collect, [max(info["generation"], _MIDDLE)]).start()


def _has_finalizer(each: object) -> bool:
    return hasattr(type(each), "__del__") or weakref.getweakrefcount(each) > 0
