"""The threads that watch every group, and what happens to groups on a signal, a fork and exit."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing.util
import os
import re
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from accel_plugins.engine import recorder
from accel_plugins.engine.monitor import Monitor
from accel_plugins.engine.threads import start_daemon

_TICK_SECONDS = 0.05
#: At exit, work that nobody waited for gets this long.
_EXIT_SECONDS = 2.0
_DUMP_SIGNAL = signal.SIGUSR2


class Watched(Protocol):
    def shutdown(self, patience: float) -> None: ...
    def disown(self) -> None: ...


class _Watchdog:
    """Has one thread for deadlines and one for vendors' ``check``, for as long as there is a group."""

    def __init__(self, owns_signal: bool = False) -> None:
        self.groups: dict[Watched, Monitor] = {}
        self.lock = threading.Lock()
        self.threads: dict[str, threading.Thread] = {}
        self.owns_signal = owns_signal
        self._signals: int | None = None

    def start(self) -> None:
        if self._signals is None:
            self._listen_for_signal()
            if multiprocessing.parent_process() is not None:  # such a process may skip atexit
                multiprocessing.util.Finalize(None, _shut_down_after_other_threads, exitpriority=0)
        self._start_thread("deadlines", self._pause_or_dump, Monitor.check_deadlines)
        self._start_thread("checks", lambda: time.sleep(_TICK_SECONDS), Monitor.check_transport)

    def _start_thread(self, name: str, pause: Callable[[], None], look: Callable[[Monitor], None]) -> None:
        def look_at_all() -> bool:
            with self.lock:
                if not (monitors := list(self.groups.values())):
                    del self.threads[name]
            for monitor in monitors:
                with contextlib.suppress(RuntimeError):  # no thread can start: try again at the next tick
                    look(monitor)
            return bool(monitors)

        def run() -> None:
            while look_at_all():
                pause()

        if name not in self.threads:
            self.threads[name] = start_daemon(name, run)

    def _listen_for_signal(self) -> None:
        self._signals, write_end = os.pipe()
        os.set_blocking(write_end, False)
        # A Python handler would wait for the main thread, which may be stuck in C. This one doesn't.
        if signal.getsignal(_DUMP_SIGNAL) is signal.SIG_DFL and (self.owns_signal or not _is_handled_in_c()):
            faulthandler.register(_DUMP_SIGNAL, file=write_end, all_threads=False)
            self.owns_signal = True

    def _pause_or_dump(self) -> None:
        assert self._signals is not None
        poller = select.poll()
        poller.register(self._signals, select.POLLIN)
        if poller.poll(_TICK_SECONDS * 1000):
            stack = os.read(self._signals, 1 << 16).decode(errors="replace")
            print(f"{stack}accel-plugins: recent operations are in {recorder.dump()}", file=sys.stderr)


_watchdog = _Watchdog()
_inherited: list[_Watchdog] = []


def watch(group: Watched, monitor: Monitor) -> None:
    with _watchdog.lock:
        _watchdog.groups[group] = monitor
        _watchdog.start()


def forget(group: Watched) -> None:
    with _watchdog.lock:
        del _watchdog.groups[group]


def shut_down_all() -> None:
    """A thread that is still inside torch when the interpreter ends would abort the process."""
    for group in reversed(list(_watchdog.groups)):
        group.shutdown(_EXIT_SECONDS)
    for thread in list(_watchdog.threads.values()):
        thread.join(_EXIT_SECONDS)


def _shut_down_after_other_threads() -> None:
    """multiprocessing runs its finalizers before it waits for threads, which may still use a group."""

    def others() -> list[threading.Thread]:
        return [
            each
            for each in threading.enumerate()
            if not each.daemon and each is not threading.current_thread()
        ]

    def wait_and_shut_down() -> None:
        for thread in others():
            thread.join()
        shut_down_all()

    if others():
        threading.Thread(target=wait_and_shut_down, name="accel-plugins exit").start()
    else:
        shut_down_all()


def _is_handled_in_c() -> bool:
    """``signal.getsignal`` knows only of Python's handlers."""
    with contextlib.suppress(OSError):
        if caught := re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text()):
            return bool(int(caught[1], 16) >> (_DUMP_SIGNAL - 1) & 1)
    return False


def _start_afresh_in_child() -> None:
    global _watchdog
    for group in _watchdog.groups:
        group.disown()
    _inherited.append(_watchdog)  # no destructor may run on the parent's connections
    _watchdog = _Watchdog(_watchdog.owns_signal)
    recorder.live.clear()


os.register_at_fork(after_in_child=_start_afresh_in_child)
