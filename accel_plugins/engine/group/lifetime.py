"""What happens to the process's groups when it exits or forks."""

from __future__ import annotations

import functools
import multiprocessing.util
import os
import threading
from typing import Protocol

from accel_plugins.engine.group import ending
from accel_plugins.engine.supervision import dump, watchdog
from accel_plugins.engine.supervision.health import Health

#: At exit, work that nobody waited for gets this long, and a recorder's dump the second.
_EXIT_SECONDS, _DUMP_SECONDS = 2.0, 10.0


class Member(Protocol):
    """What this module needs of a group."""

    health: Health

    def shutdown(self, patience: float) -> BaseException | None: ...
    def disown(self) -> None: ...


_groups: list[Member] = []
# No destructor may run on a parent's connections.
_inherited: list[Member] = []


def add(group: Member) -> None:
    _groups.append(group)
    _prepare_for_exit(os.getpid())


def remove(group: Member) -> None:
    _groups.remove(group)


def shut_down_all() -> None:
    """A thread that is still inside torch when the interpreter ends would abort the process."""
    unseen = None
    for group in reversed(list(_groups)):
        group.health.is_reported |= ending.is_crashing()  # so nothing is worth waiting for
        unseen = group.shutdown(_EXIT_SECONDS) or unseen
    dump.finish(_DUMP_SECONDS)
    watchdog.join_threads(_EXIT_SECONDS)
    if unseen is not None:
        ending.fail_exit(unseen)


@functools.cache
def _prepare_for_exit(pid: int) -> None:
    if multiprocessing.parent_process() is not None:  # such a process may skip atexit
        multiprocessing.util.Finalize(None, _shut_down_after_other_threads, exitpriority=0)


def _shut_down_after_other_threads() -> None:
    """multiprocessing runs its finalizers before it waits for threads, which may still use a group."""

    def others() -> list[threading.Thread]:
        return [
            each for each in threading.enumerate() if not (each.daemon or each is threading.current_thread())
        ]

    def wait_and_shut_down() -> None:
        for thread in others():
            thread.join()
        shut_down_all()

    if others():
        threading.Thread(target=wait_and_shut_down, name="accel-plugins exit").start()
    else:
        shut_down_all()


def _disown_in_child() -> None:
    while _groups:
        _inherited.append(_groups.pop())
        _inherited[-1].disown()


os.register_at_fork(after_in_child=_disown_in_child)
