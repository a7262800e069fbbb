"""Connects a group's ranks through gloo. A device has a thread that never rests, so groups share one."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import ProcessGroupGloo, Store

from accel_plugins import GroupInfo
from accel_relay.sockets import Sockets

#: When a wait expires gloo closes its connections, so real waits never expire.
FOREVER = timedelta(days=3650)
_TICKET, _RANK_IS_TICKET = struct.Struct("n"), "GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER"

_Gloo: Any = ProcessGroupGloo
#: By network interface. A device ends with its last group.
_devices: weakref.WeakValueDictionary[str, Sockets[Any]] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_devices.clear)


class Mesh(Sockets[Any]):
    """Its ``owner`` is a gloo group, which can only send and receive."""

    def __init__(self, group: GroupInfo) -> None:
        self._device = _device()
        super().__init__(lambda: self._connect(group))

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Any:
        return _unprofiled(self.owner.send, tensor, peer, tag)

    def recv(self, tensor: torch.Tensor, peer: int, tag: int) -> Any:
        return _unprofiled(self.owner.recv, tensor, peer, tag)

    def _connect(self, group: GroupInfo) -> Any:
        options, store, ended = _Gloo._Options(), _TimedStore(group), threading.Event()
        # If gloo gave up on a peer that then connects after all, the device would call a freed object.
        options._devices, options._threads, options._timeout = [self._device.owner], 0, FOREVER
        problems: list[Exception] = []

        def watch() -> None:
            try:
                while not ended.wait(max(0.1, group.size / 1000)):
                    store.raise_if_hopeless()
            except Exception as problem:
                problems.append(problem.with_traceback(None))
                self._wake(store.tickets(), ended)

        with contextlib.suppress(RuntimeError):  # newer Pythons start no thread while they exit
            threading.Thread(target=watch, name="relay connect", daemon=True).start()
        try:
            gloo = _Gloo(store, group.rank, group.size, options)
        finally:
            ended.set()
        if problems:
            raise problems.pop()
        return gloo

    def _wake(self, tickets: list[bytes], ended: threading.Event) -> None:
        """Gloo waits for ever for a peer that dies before it has connected. So connect in its place."""
        for ticket in tickets:
            for family, address in self._device.listeners():
                with contextlib.suppress(OSError), socket.socket(family) as connection:
                    connection.connect(address)
                    connection.sendall(ticket)
            if ended.wait(0.02):
                return


class _TimedStore(Store):
    """Holds gloo's waits to the group's timeout, and lets other threads use the store meanwhile."""

    def __init__(self, group: GroupInfo) -> None:
        super().__init__()
        self._store, self._deadline = group.store, time.monotonic() + group.timeout.total_seconds()
        self._rank, self._size, self._own_address = group.rank, group.size, b""

    def tickets(self) -> list[bytes]:
        """Return what each peer says first when it connects. Gloo lists them after this rank's address."""
        listed = self._own_address[-_TICKET.size * self._size :]
        if _RANK_IS_TICKET in os.environ:
            listed = b"".join(map(_TICKET.pack, range(self._size)))
        tickets = [listed[start : start + _TICKET.size] for start in range(0, len(listed), _TICKET.size)]
        return tickets[: self._rank] + tickets[self._rank + 1 :]

    def raise_if_hopeless(self) -> None:
        self._store.check(["no such key"])  # the engine's store raises once the group has stopped
        if time.monotonic() > self._deadline:
            raise TimeoutError("a rank has not connected within the group's timeout")

    def set(self, key: str, value: Any) -> None:
        self._own_address = bytes(value)
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        return self._store.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        pause = 0.0002
        while not self._store.check(keys):
            if time.monotonic() > self._deadline:
                raise TimeoutError("a rank has not given its address within the group's timeout")
            time.sleep(pause)
            pause = min(pause * 1.3, 0.05)


def _unprofiled(post: Callable[..., Any], tensor: torch.Tensor, peer: int, tag: int) -> Any:
    """A Work that is made under the profiler writes to its events when it ends, though they may be freed."""
    try:
        torch.autograd._enable_record_function(False)
        return post([tensor], peer, tag)
    finally:
        torch.autograd._enable_record_function(True)


def _device() -> Sockets[Any]:
    # With several devices gloo would choose one by the tag, and a cut would close only that one's sockets.
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]

    def make() -> Any:
        with _new_threads_wait_their_turn():
            if interface:
                return _Gloo.create_device(interface=interface, lazy_init=False)
            return _Gloo.create_default_device(lazy_init=False)

    if _RANK_IS_TICKET in os.environ:  # a device then can't tell its groups apart
        return Sockets(make)
    return _devices.get(interface) or _devices.setdefault(interface, Sockets(make))


@contextlib.contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """Let a device's thread inherit a policy under which it takes no core from a running thread.

    It spins while a connection is locked. On the core of the lock's holder it would spin for milliseconds.
    """
    with contextlib.ExitStack() as restore:
        with contextlib.suppress(AttributeError, OSError):  # not every system has that policy
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
