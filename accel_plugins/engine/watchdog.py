"""The one thread that watches every group, and what happens to groups on a signal, a fork and exit."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing.util
import os
import select
import signal
import sys
import threading
from typing import Protocol

from accel_plugins.engine import recorder
from accel_plugins.engine.threads import start_daemon

_TICK_SECONDS = 0.05
#: At exit, work that nobody waited for gets this long.
_EXIT_SECONDS = 2.0
_DUMP_SIGNAL = signal.SIGUSR2


class Watched(Protocol):
    def inspect(self) -> None: ...
    def shutdown(self, patience: float) -> None: ...
    def disown(self) -> None: ...


class _Watchdog:
    def __init__(self) -> None:
        self.groups: list[Watched] = []
        self.lock = threading.Lock()
        self.thread: threading.Thread | None = None
        self.signals: int | None = None

    def prepare_process(self) -> None:
        self.signals, write_end = os.pipe()
        os.set_blocking(write_end, False)
        # A Python handler would wait for the main thread, which may be stuck in C. This one doesn't.
        if signal.getsignal(_DUMP_SIGNAL) is signal.SIG_DFL:
            faulthandler.unregister(_DUMP_SIGNAL)
            faulthandler.register(_DUMP_SIGNAL, file=write_end, all_threads=False)
        if multiprocessing.parent_process() is not None:  # such a process may skip atexit
            multiprocessing.util.Finalize(None, shut_down_all, exitpriority=0)

    def run(self) -> None:
        assert self.signals is not None
        poller = select.poll()
        poller.register(self.signals, select.POLLIN)
        while True:
            if poller.poll(_TICK_SECONDS * 1000):
                stack = os.read(self.signals, 1 << 16).decode(errors="replace")
                print(f"{stack}accel-plugins: recent operations are in {recorder.dump()}", file=sys.stderr)
            if not self.inspect_all():
                return

    def inspect_all(self) -> bool:
        with self.lock:
            if not (groups := list(self.groups)):
                self.thread = None
        for group in groups:
            with contextlib.suppress(RuntimeError):  # no thread can start: try again at the next tick
                group.inspect()
        return bool(groups)


_watchdog = _Watchdog()
_inherited: list[_Watchdog] = []


def watch(group: Watched) -> None:
    with _watchdog.lock:
        if _watchdog.signals is None:
            _watchdog.prepare_process()
        _watchdog.groups.append(group)
        _watchdog.thread = _watchdog.thread or start_daemon("watchdog", _watchdog.run)


def forget(group: Watched) -> None:
    with _watchdog.lock:
        _watchdog.groups.remove(group)


def shut_down_all() -> None:
    """A thread that is still inside torch when the interpreter ends would abort the process."""
    for group in reversed(list(_watchdog.groups)):
        group.shutdown(_EXIT_SECONDS)
    if (thread := _watchdog.thread) is not None:
        thread.join(_EXIT_SECONDS)


def _start_afresh_in_child() -> None:
    global _watchdog
    for group in _watchdog.groups:
        group.disown()
    _inherited.append(_watchdog)  # no destructor may run on the parent's connections
    _watchdog = _Watchdog()
    recorder.live.clear()


os.register_at_fork(after_in_child=_start_afresh_in_child)
