"""Gloo's send and receive, made fit to poll and to interrupt."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from accel_plugins import GroupInfo
from accel_relay.fates import Fates, PeerLost
from accel_relay.mesh import FOREVER, Mesh
from accel_relay.threads import Threads


class Completion:
    """A handle that ends after ``count`` steps, or at the first error."""

    def __init__(self, count: int) -> None:
        self._count, self._steps = count, itertools.count(1)
        # Held until the end. An Event takes ten times as long to make, and a message has several of these.
        self._gate = threading.Lock()
        self._gate.acquire()
        self._has_ended = not count
        self._error: Exception | None = None

    def step(self) -> None:
        if next(self._steps) == self._count:
            self._end()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._end()

    def wait(self, timeout: float) -> bool:
        if timeout and not self._has_ended:
            self._gate.acquire(timeout=timeout)
        if self._error is not None:
            raise self._error
        return self._has_ended

    def _end(self) -> None:
        self._has_ended = True
        with contextlib.suppress(RuntimeError):  # it has ended before
            self._gate.release()


class Posted(NamedTuple):
    """A send or receive that gloo is carrying out. It must be kept, and waited for exactly once."""

    work: Any
    peer: int


class Connections:
    """One gloo group, and the threads that wait in it."""

    def __init__(self, group: GroupInfo) -> None:
        mesh = Mesh(group)
        self._gloo, self.fates = mesh.owner, Fates(group, mesh)
        self._one_thread, self.threads = Threads(limit=1), Threads()

    def send(self, tensor: torch.Tensor, peer: int, tag: int = 0) -> Posted:
        return self._post(self._gloo.send, tensor, peer, tag)

    def recv(self, tensor: torch.Tensor, peer: int, tag: int = 0) -> Posted:
        return self._post(self._gloo.recv, tensor, peer, tag)

    def wait(self, posted: Posted) -> None:
        try:
            posted.work.wait(FOREVER)
        except RuntimeError as error:
            raise self.fates.error(posted.peer) from error

    def follow(self, posted: Sequence[Posted], completion: Completion, in_turn: bool = True) -> None:
        """Step ``completion`` as each of these ends. Gloo can't be polled, so a thread waits for them.

        :param in_turn: They may be held up by those that were followed earlier, and so share their thread.
        """
        job = functools.partial(self._wait_for_all, posted, completion)
        if not (self._one_thread if in_turn else self.threads).submit(job):
            job()()

    def close(self) -> None:
        self.fates.leave()
        self.threads.stop()
        self._one_thread.stop()
        del self._gloo, self.fates

    def _post(self, method: Callable[..., Any], tensor: torch.Tensor, peer: int, tag: int) -> Posted:
        try:
            return Posted(method([tensor], peer, tag), peer)
        except RuntimeError as error:
            raise self.fates.error(peer) from error

    def _wait_for_all(self, posted: Sequence[Posted], completion: Completion) -> Callable[[], None]:
        for each in posted[:-1]:
            self._outcome(each, completion)()
        return self._outcome(posted[-1], completion)

    def _outcome(self, posted: Posted, completion: Completion) -> Callable[[], None]:
        """Wait, and return what tells ``completion``."""
        try:
            self.wait(posted)
        except PeerLost as error:
            return functools.partial(completion.fail, error)
        return completion.step
