"""Gloo's send and receive, made fit to poll, to interrupt and to fork."""

from __future__ import annotations

import contextlib
import ctypes
import os
import queue
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroupGloo

from accel_plugins import GroupInfo

# When a wait expires gloo closes its connections, so real waits never expire.
_FOREVER = timedelta(days=3650)
_UNUSED_TAG = 2**31 - 1
_JOIN_SECONDS = 5


class PeerLost(ConnectionError):
    """A peer's connection has closed."""

    def __init__(self, group: GroupInfo, peer: int, how: str = "died, failed or destroyed the group") -> None:
        super().__init__(f"rank {group.global_ranks[peer]} has {how}")


class Completion:
    """A handle that ends after ``count`` steps, or at the first error."""

    def __init__(self, count: int) -> None:
        self._remaining = threading.Semaphore(count - 1)
        self._ended = threading.Event()
        self._error: Exception | None = None

    def step(self) -> None:
        if not self._remaining.acquire(blocking=False):
            self._ended.set()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._ended.set()

    def wait(self, timeout: float) -> bool:
        ended = self._ended.wait(timeout)
        if self._error is not None:
            raise self._error
        return ended


class Posted(NamedTuple):
    """A send or receive that gloo is carrying out. It must be kept, and waited for exactly once."""

    work: Any
    peer: int


class Connections:
    """One gloo group, and the threads that wait in it."""

    def __init__(self, group: GroupInfo) -> None:
        self._group = group
        before = _open_sockets()
        self._gloo: Any = ProcessGroupGloo(group.store, group.rank, group.size, group.timeout)
        self._sockets = _open_sockets().items() - before.items()
        # gloo lets them pass to a program that this one starts, which would keep them open after its death.
        for descriptor, _ in self._sockets:
            with contextlib.suppress(OSError):
                os.set_inheritable(descriptor, False)
        self._followed: queue.SimpleQueue[tuple[Sequence[Posted], Completion] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self.start_thread(self._wait_in_order)
        _open.append(self)

    def send(self, tensor: torch.Tensor, peer: int, tag: int = 0) -> Posted:
        return self._post(self._gloo.send, tensor, peer, tag)

    def recv(self, tensor: torch.Tensor, peer: int, tag: int = 0) -> Posted:
        return self._post(self._gloo.recv, tensor, peer, tag)

    def wait(self, posted: Posted) -> None:
        try:
            posted.work.wait(_FOREVER)
        except RuntimeError as error:
            raise PeerLost(self._group, posted.peer) from error

    def follow(self, posted: Sequence[Posted], completion: Completion) -> None:
        """Step ``completion`` as each of these ends. Gloo can't be polled, so a thread waits for them."""
        self._followed.put((posted, completion))

    def start_thread(self, target: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=target, name="relay", daemon=True))
        self._threads[-1].start()

    def cut(self) -> None:
        """Close every connection, which frees all waits here and at the peers. Gloo's abort frees none."""
        for peer in range(self._group.size):
            if peer != self._group.rank:
                with contextlib.suppress(RuntimeError):
                    buffer = torch.empty(1, device="cpu")
                    self._gloo.recv([buffer], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        self.cut()
        self._followed.put(None)
        for thread in self._threads:
            thread.join(_JOIN_SECONDS)
        _open.remove(self)
        self._gloo = None

    def disown(self) -> None:
        """In a forked child. Its copies of the sockets would keep a dead parent's connections open."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._gloo))  # the destructor would join absent threads
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor, _ in self._sockets & _open_sockets().items():
            os.dup2(null, descriptor, inheritable=False)
        os.close(null)

    def _post(self, method: Callable[..., Any], tensor: torch.Tensor, peer: int, tag: int) -> Posted:
        try:
            return Posted(method([tensor], peer, tag), peer)
        except RuntimeError as error:
            raise PeerLost(self._group, peer) from error

    def _wait_in_order(self) -> None:
        while self._wait_for_next():
            pass

    def _wait_for_next(self) -> bool:
        if (followed := self._followed.get()) is None:
            return False
        posted, completion = followed
        for each in posted:
            try:
                self.wait(each)
                completion.step()
            except PeerLost as error:
                completion.fail(error)
        return True


def _open_sockets() -> dict[int, str]:
    """Map each socket's descriptor to its identity."""
    sockets = {}
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if (target := os.readlink(f"/proc/self/fd/{name}")).startswith("socket:"):
                    sockets[int(name)] = target
    return sockets


def _disown_all() -> None:
    while _open:
        _open.pop().disown()


_open: list[Connections] = []
os.register_at_fork(after_in_child=_disown_all)
