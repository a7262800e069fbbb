"""The threads that look at every group for an expired deadline, a failed transport or a failed peer."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import itertools
import os
import re
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from accel_plugins.engine.supervision import heartbeat
from accel_plugins.engine.supervision.dump import dump
from accel_plugins.engine.supervision.health import Health
from accel_plugins.engine.supervision.recorder import Record
from accel_plugins.engine.threads import start_daemon

_TICK_SECONDS = 0.05
#: A group is looked at at every tick for this long after its last use. Of the others, a few take turns.
_BUSY_SECONDS, _IDLE_PER_TICK = 1.0, 2
_DUMP_SIGNAL = signal.SIGUSR2
_DEADLINES = "deadlines"

Look = Callable[[], None]


class Watch:
    """Watches one group until it is stopped.

    :param running: Returns the operations whose time runs out first. It must run no vendor's code.
    :param checks: Functions that raise if the group has failed, each with the name of its thread. Every
        backend has a thread of its own, so one that blocks hides nothing from another.
    :param ask_peers: As a check, for the store's thread.
    :param asks_store: A peer may fail in a way that only the store tells.
    :param messages: Returns every message that is pending.
    :param activity: Returns a number that changes when the group is used.
    """

    def __init__(
        self,
        health: Health,
        running: Callable[[], list[Record]],
        checks: Sequence[tuple[str, Look]],
        ask_peers: Look | None,
        asks_store: bool,
        messages: Callable[[], list[Record]],
        activity: Callable[[], float],
    ) -> None:
        self._health, self._find_running = health, running
        self._messages, self._next_survey = messages, 0.0
        self._is_investigating = self._was_running = False
        self._next_inquiry = 0.0 if asks_store else float("inf")
        self._activity, self._last_activity, self._busy_until = activity, -1.0, 0.0
        self._ask_peers = ask_peers and self._reporting(ask_peers)
        self.looks = {
            thread: self._reporting(look) for thread, look in (*checks, (_DEADLINES, self._check_deadlines))
        }
        _watchdog.add(self)

    def is_busy(self, now: float) -> bool:
        if (activity := self._activity()) != self._last_activity or self._was_running:
            self._last_activity, self._busy_until = activity, now + _BUSY_SECONDS
        return now < self._busy_until

    def is_held_up(self) -> bool:
        return self._was_running or self._health.has_seen_failure

    def stop(self) -> None:
        _watchdog.remove(self)
        self.looks, self._ask_peers = {}, None

    def _reporting(self, look: Look) -> Look:
        def report() -> None:
            try:
                if self._health.failure is None and not self._is_investigating:
                    look()
            except BaseException as raised:  # by a vendor's check, or by a device whose event was queried
                error = (
                    raised if isinstance(raised, Exception) else RuntimeError(f"a check raised {raised!r}")
                )
                record = next(iter(self._running(or_none=True)), None)
                self._investigate(lambda cause=error: self._health.fail_with(cause, record))  # type: ignore[misc]

        return report

    def _check_deadlines(self) -> None:
        if ask_peers := self._ask_peers:
            self._health.post(ask_peers)
        running, now = self._running(), time.monotonic()
        if not running:
            self._was_running = False
            return
        if late := next((record for record in running if now - record.started > record.timeout), None):
            what = f"timed out after {late.timeout:g} s (raise the timeout if it only needs longer)"
            self._investigate(lambda: self._health.fail(what, late, "TIMEOUT"))
            return
        for record in running:
            self._health.announce_wait(record)
        self._was_running = True
        self._log_stalls(running, now)
        if now > max(self._next_inquiry, running[0].started + 1):
            self._next_inquiry = now + 1
            self._health.post(lambda: self._fail_if_a_peer_has(running[0]))

    def _log_stalls(self, running: list[Record], now: float) -> None:
        self._health.log_stalls([record for record in running if not record.call.is_p2p])
        oldest = [record for record in running if record.call.is_p2p]
        if oldest and now > self._next_survey and self._health.has_stalled(oldest[0]):
            self._next_survey = now + 1  # there may be very many
            self._health.log_stalls([*oldest, *self._messages()])

    def _running(self, or_none: bool = False) -> list[Record]:
        """Return the operations under way, collectives and the oldest first."""
        with contextlib.suppress(*[Exception] if or_none else []):
            return sorted(self._find_running(), key=lambda record: (record.call.is_p2p, record.started))
        return []

    def _fail_if_a_peer_has(self, record: Record) -> None:
        if failure := self._health.peer_failure():
            what = f"was abandoned by {failure}"
            self._investigate(lambda: self._health.fail(what, record, "REMOTE_ERROR"))

    def _investigate(self, fail: Callable[[], object]) -> None:
        """Explaining a failure takes the store's time, which other groups' deadlines must not wait for."""
        start_daemon("failure", fail)
        self._is_investigating = True


class _Watchdog:
    """Has threads by name, each of which serves the watches that have a look for it, while there are any."""

    def __init__(self, owns_signal: bool = False) -> None:
        self.owns_signal = owns_signal
        self.watches: dict[Watch, None] = {}
        self.threads: dict[str, threading.Thread] = {}
        #: What the thread for deadlines last found busy.
        self._busy: list[Watch] = []
        self._watches_of: dict[str, dict[Watch, None]] = {}
        self._lock = threading.RLock()
        self._signals: int | None = None

    def add(self, watch: Watch) -> None:
        with self._lock:
            if self._signals is None:
                self._listen_for_signal()
            self.watches[watch] = None
            for thread in watch.looks:
                self._watches_of.setdefault(thread, {})[watch] = None
                if thread not in self.threads:
                    self.threads[thread] = start_daemon(thread, functools.partial(self._run, thread))

    def remove(self, watch: Watch) -> None:
        with self._lock:
            for watches in (self.watches, *self._watches_of.values()):
                watches.pop(watch, None)
            self._busy = [each for each in self._busy if each is not watch]

    def _run(self, thread: str) -> None:
        while self._look(thread):
            self._pause_or_dump() if thread == _DEADLINES else time.sleep(_TICK_SECONDS)

    def _look(self, thread: str) -> bool:
        with self._lock:
            if not (watches := self._watches_of[thread]):
                self.threads.pop(thread, None)
                return False
            if thread == _DEADLINES:
                now = time.monotonic()
                self._busy = [watch for watch in list(watches) if watch.is_busy(now)]
            due = dict.fromkeys([*self._busy, *(turns := [*itertools.islice(watches, _IDLE_PER_TICK)])])
            for watch in turns:
                watches[watch] = watches.pop(watch, None)
        for look in filter(None, (watch.looks.get(thread) for watch in due)):
            with contextlib.suppress(RuntimeError):  # no thread can start: try again at the next tick
                look()
        return True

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
            print(f"{stack}accel-plugins: recent operations are in {dump()}", file=sys.stderr)


_watchdog = _Watchdog()


def is_held_up() -> bool:
    """Say whether this process is in a call on any group, or has had one fail."""
    return any(watch.is_held_up() for watch in list(_watchdog.watches))


def join_threads(timeout: float) -> None:
    """Wait for the threads to end, as they do once no group is left."""
    heartbeat.stop_all()
    for thread in list(_watchdog.threads.values()):
        thread.join(timeout)


def _is_handled_in_c() -> bool:
    """``signal.getsignal`` knows only of Python's handlers."""
    with contextlib.suppress(OSError):
        if caught := re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text()):
            return bool(int(caught[1], 16) >> (_DUMP_SIGNAL - 1) & 1)
    return False


def _start_afresh_in_child() -> None:
    global _watchdog
    _watchdog = _Watchdog(_watchdog.owns_signal)


os.register_at_fork(after_in_child=_start_afresh_in_child)
