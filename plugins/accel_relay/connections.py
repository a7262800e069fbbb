"""Gloo's send and receive, made fit to poll and to interrupt."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from accel_plugins import GroupInfo
from accel_relay import stuck_waits
from accel_relay.fates import Fates, PeerLost
from accel_relay.mesh import FOREVER, Mesh
from accel_relay.threads import Threads

_JOIN_SECONDS = 5.0


class Completion:
    """A handle that ends after ``count`` steps, or at the first error."""

    def __init__(self, count: int) -> None:
        self._count, self._steps = count, itertools.count(1)
        # Held until the end. An Event takes ten times as long to make, and a message has several of these.
        self._gate = threading.Lock()
        self._gate.acquire()
        self.has_ended = not count
        self._error: Exception | None = None

    def step(self) -> None:
        if next(self._steps) == self._count:
            self._end()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._end()

    def wait(self, timeout: float) -> bool:
        if timeout and not self.has_ended:
            self._gate.acquire(timeout=timeout)
        if self._error is not None:
            raise self._error
        return self.has_ended

    def _end(self) -> None:
        self.has_ended = True
        with contextlib.suppress(RuntimeError):  # it has ended before
            self._gate.release()


class Posted(NamedTuple):
    """A send or receive that gloo is carrying out. It must be kept, and waited for exactly once."""

    work: Any
    peer: int


class Connections:
    """One gloo group, and the threads that wait in it."""

    def __init__(self, group: GroupInfo) -> None:
        self._mesh = Mesh(group)
        self.fates = Fates(group, self._mesh)
        self._one_thread, self.threads = Threads(limit=1), Threads()
        #: For sends whose receives may be long in coming.
        self.spare_threads = Threads(limit=4)
        #: By thread, what it waits for in gloo.
        self._awaited: dict[int, Posted] = {}
        self._is_cut = False

    def send(self, tensor: torch.Tensor, peer: int, tag: int = 0) -> Posted:
        return self._post(self._mesh.send, tensor, peer, tag)

    def recv(self, tensor: torch.Tensor, peer: int, tag: int = 0) -> Posted:
        return self._post(self._mesh.recv, tensor, peer, tag)

    def wait(self, posted: Posted) -> None:
        try:
            self._awaited[threading.get_ident()] = posted
            has_ended = not self._is_cut and posted.work.wait(FOREVER)
        except RuntimeError as error:
            raise self.fates.error(posted.peer) from error
        finally:
            self._awaited.pop(threading.get_ident(), None)
        if not has_ended:
            raise PeerLost("this rank has closed its connections")

    def outcome(self, posted: Posted, completion: Completion) -> Callable[[], None]:
        """Wait, and return what tells ``completion``."""
        try:
            self.wait(posted)
        except PeerLost as error:
            return functools.partial(completion.fail, error)
        return completion.step

    def follow(
        self, posted: Sequence[Posted], completion: Completion, threads: Threads | None = None
    ) -> None:
        """Step ``completion`` as each of these ends. Gloo can't be polled, so a thread waits for them.

        :param threads: Where to wait, if they must not be held up by those that were followed earlier.
        """
        job = functools.partial(self._wait_for_all, posted, completion)
        if not (threads or self._one_thread).submit(job):
            job()()

    def abort(self) -> None:
        self.fates.fail()
        self._end_waits()

    def close(self) -> None:
        self.fates.leave()
        self._end_waits()
        deadline = time.monotonic() + _JOIN_SECONDS
        for threads in (self.threads, self.spare_threads, self._one_thread):
            threads.stop(deadline)
        del self._mesh, self.fates

    def _end_waits(self) -> None:
        self._is_cut = True
        for posted in self._awaited.copy().values():
            stuck_waits.wake(posted.work)

    def _post(self, method: Callable[..., Any], tensor: torch.Tensor, peer: int, tag: int) -> Posted:
        try:
            return Posted(method(tensor, peer, tag), peer)
        except RuntimeError as error:
            raise self.fates.error(peer) from error

    def _wait_for_all(self, posted: Sequence[Posted], completion: Completion) -> Callable[[], None]:
        for each in posted[:-1]:
            self.outcome(each, completion)()
        return self.outcome(posted[-1], completion)


def as_tensor(packet: bytearray) -> torch.Tensor:
    return torch.frombuffer(packet, dtype=torch.uint8)
