"""Gloo doesn't say which sockets are its own, so they are told by their appearing while it connects."""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import stat
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Owner = TypeVar("Owner")


class Sockets(Generic[Owner]):
    """Makes one of gloo's objects, and keeps its sockets from this process's children.

    A child's copies would keep a dead parent's connections open.
    """

    def __init__(self, make: Callable[[], Owner]) -> None:
        #: Each is a descriptor and its inode.
        self._open: set[tuple[int, int]] = set()
        with _lock:
            before = _unclaimed_sockets()
            _being_made.add(self)
        self.owner = make()
        with _lock:
            found = _unclaimed_sockets() - before
            for each in _being_made:  # some may be theirs
                each._open |= found
            _being_made.remove(self)
            self._open -= before
            for descriptor, _ in found:
                with contextlib.suppress(OSError):
                    os.set_inheritable(descriptor, False)
        _in_use.add(self)

    def count(self) -> int:
        """Return how many are still open. Gloo closes a socket as soon as its other end is closed."""
        self._open = {each for each in self._open if _inode(each[0]) == each[1]}
        return len(self._open)

    def listeners(self) -> list[tuple[int, Any]]:
        """Return the family and the address of each that accepts connections."""
        found: list[tuple[int, Any]] = []
        for descriptor, inode in self._open:
            if _inode(descriptor) == inode:
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as each:
                    if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        found.append((each.family, each.getsockname()))
        return found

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


def _unclaimed_sockets() -> set[tuple[int, int]]:
    """Gloo's are inheritable until they are claimed here. Python's never are, and this test is quick."""
    found = set()
    with contextlib.suppress(FileNotFoundError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            try:
                if os.get_inheritable(descriptor) and (inode := _inode(descriptor)) is not None:
                    found.add((descriptor, inode))
            except OSError:  # it has been closed since
                continue
    return found


def _disown_all() -> None:
    global _lock
    _lock = threading.Lock()
    while _in_use:
        _in_use.pop()._disown()


_lock = threading.Lock()
_being_made: weakref.WeakSet[Sockets[Any]] = weakref.WeakSet()
_in_use: weakref.WeakSet[Sockets[Any]] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
