"""Keeps many point-to-point batches going at once, for a Communicator with ``independent_p2p``."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch

from accel_plugins.communicator import Handle
from accel_plugins.engine import streams
from accel_plugins.engine.health import Health
from accel_plugins.engine.link import poll
from accel_plugins.engine.operation import Operation
from accel_plugins.engine.recorder import Record
from accel_plugins.engine.threads import start_daemon

#: How long one thread stays inside a handle before it lets new batches in.
_SLICE_SECONDS = 0.001
#: The worker stays awake for this many slices after the last batch: waking it costs more than a small send.
_LINGER_SLICES = 100


@dataclass(slots=True, eq=False)
class Batch:
    operation: Operation
    start: Callable[[], Handle | None]
    conclude: Callable[[], object]
    handle: Handle | None = None


class Progress:
    """Starts batches in order and polls their handles. A waiting caller does this itself, else a worker."""

    def __init__(self, name: str, device: torch.device, health: Health, interruptible: bool) -> None:
        self._name, self._device, self._health = name, device, health
        self._interruptible = interruptible
        self._turn = threading.Lock()
        self._unstarted: deque[Batch] = deque()
        self._started: list[Batch] = []
        self._helpers: list[Operation] = []
        self._awake = threading.Event()
        self._stopping = False
        self._worker: threading.Thread | None = None
        self._starting = threading.Lock()

    def submit(self, batch: Batch, may_start_here: bool) -> None:
        self._unstarted.append(batch)
        if self._interruptible:
            batch.operation.helper = self._help
            if may_start_here:
                self._advance(batch.operation, 0)
        if not batch.operation.done and not self._awake.is_set():
            with self._starting:
                self._worker = self._worker or start_daemon(self._name, self._work)
            self._awake.set()
        if self._health.failure is not None:
            self.fail_pending()

    def pending(self) -> list[Operation]:
        # A batch joins the second list before it leaves the first, so reading them in this order misses none.
        unstarted = self._unstarted.copy()
        return [batch.operation for batch in (*self._started, *unstarted)]

    def running(self) -> list[Record]:
        return [operation.records[0] for operation in self.pending() if not operation.done]

    def fail_pending(self) -> None:
        for operation in self.pending():
            operation.finish(self._health.error(operation.records[0]))

    def stop(self, timeout: float) -> bool:
        """End the worker. Return whether the Communicator is now free of calls."""
        self._stopping = True
        self._awake.set()
        if self._worker not in (None, threading.current_thread()):
            self._worker.join(timeout)  # type: ignore[union-attr]
        if is_free := self._turn.acquire(timeout=timeout):
            self._turn.release()
        return is_free

    def _help(self, operation: Operation) -> None:
        self._helpers.append(operation)
        try:
            while not operation.done:
                if not self._advance(operation, _SLICE_SECONDS):
                    operation.pause(_SLICE_SECONDS / 5)
        finally:
            self._helpers.remove(operation)

    def _work(self) -> None:
        streams.make_current(self._device)
        idle_slices = 0
        while not self._stopping and self._health.failure is None:
            if self._unstarted or self._started:
                idle_slices = 0
                if not self._helpers and self._advance(None, _SLICE_SECONDS):
                    continue
            elif (idle_slices := idle_slices + 1) > _LINGER_SLICES:
                self._awake.clear()
                if not (self._unstarted or self._started or self._stopping):
                    self._awake.wait()
                self._awake.set()
                continue
            time.sleep(_SLICE_SECONDS)

    def _advance(self, favourite: Operation | None, patience: float) -> bool:
        """Start what is queued and poll what is running. Return False if another thread is doing that."""
        if not self._turn.acquire(blocking=False):
            return False
        ended: list[Batch] = []
        batch = None
        try:
            while self._unstarted and self._health.failure is None:
                self._started.append(batch := self._unstarted[0])
                self._unstarted.popleft()
                batch.handle = batch.start()
            if self._health.failure is None and self._started:
                # Only one handle is waited for, and last, so that none that has ended is kept waiting.
                chosen = next(
                    (each for each in self._started if each.operation is favourite), self._started[0]
                )
                for batch in (*(each for each in self._started if each is not chosen), chosen):
                    timeout = patience if batch is chosen and not ended else 0
                    if batch.handle is None or poll(batch.handle, timeout):
                        batch.conclude()
                        ended.append(batch)
        except BaseException as error:
            if self._health.fail_with(error, batch.operation.records[0] if batch else None) is error:
                raise
        finally:
            if ended and self._health.failure is None:
                self._started = [each for each in self._started if each not in ended]
            self._turn.release()
        if self._health.failure is not None:
            self.fail_pending()
        for batch in ended:
            batch.operation.finish()
        return True
