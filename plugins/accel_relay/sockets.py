"""Gloo doesn't say which sockets are its own, so they are told by their appearing while it connects."""

from __future__ import annotations

import contextlib
import ctypes
import os
import stat
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Owner = TypeVar("Owner")


class Sockets(Generic[Owner]):
    """Makes one of gloo's objects, and keeps its sockets from this process's children.

    A child's copies would keep a dead parent's connections open.
    """

    def __init__(self, make: Callable[[], Owner]) -> None:
        before = _open_sockets()
        self.owner = make()
        #: Each is a descriptor and its inode.
        self._open = _open_sockets() - before
        for descriptor, _ in self._open:
            with contextlib.suppress(OSError):
                os.set_inheritable(descriptor, False)
        _in_use.add(self)

    def count(self) -> int:
        """Return how many are still open. Gloo closes a socket as soon as its other end is closed."""
        self._open = {each for each in self._open if _inode(each[0]) == each[1]}
        return len(self._open)

    def _disown(self) -> None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.owner))  # the destructor would join absent threads
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor, inode in self._open:
            if _inode(descriptor) == inode:
                os.dup2(null, descriptor, inheritable=False)
        os.close(null)


def _inode(descriptor: int) -> int | None:
    """Return ``None`` unless it is an open socket."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_ino if stat.S_ISSOCK(status.st_mode) else None


def _open_sockets() -> set[tuple[int, int]]:
    try:
        descriptors = map(int, os.listdir("/proc/self/fd"))
    except FileNotFoundError:
        return set()
    return {(each, inode) for each in descriptors if (inode := _inode(each)) is not None}


def _disown_all() -> None:
    while _in_use:
        _in_use.pop()._disown()


_in_use: weakref.WeakSet[Sockets[Any]] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
