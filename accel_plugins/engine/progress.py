"""Keeps many point-to-point batches going at once, for a Communicator with ``independent_p2p``."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections import OrderedDict, deque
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

#: How long the worker stays inside a handle before it lets new batches in. A caller stays for a rest.
_SLICE_SECONDS = 0.001
#: The worker stays awake for this many rests after the last batch: waking it costs more than a small send.
_LINGER_RESTS = 100
#: How many handles that nobody is waiting for are polled in one slice.
_POLLS_PER_SLICE = 16


@dataclass(slots=True, eq=False)
class Batch:
    operation: Operation
    start: Callable[[], Handle | None]
    conclude: Callable[[], object]
    handle: Handle | None = None


class Progress:
    """Starts batches in order and polls their handles. A waiting caller does this itself, else a worker."""

    def __init__(
        self, name: str, device: torch.device, health: Health, interruptible: bool, ranks_on_host: int
    ) -> None:
        self._name, self._device, self._health = name, device, health
        # Where ranks share cores, a thread that wakes for nothing takes one from a rank with work to do.
        ranks_per_core = ranks_on_host / len(os.sched_getaffinity(0))
        self._rest_seconds = _SLICE_SECONDS * (min(2.5 * ranks_per_core, 10) if ranks_per_core > 1 else 1)
        self._interruptible = interruptible
        self._turn = threading.Lock()
        self._unstarted: deque[Batch] = deque()
        self._started: OrderedDict[Operation, Batch] = OrderedDict()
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
        return [*list(self._started), *(batch.operation for batch in unstarted)]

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
                if not self._advance(operation, self._rest_seconds):
                    operation.pause(_SLICE_SECONDS / 5)
        finally:
            self._helpers.remove(operation)

    def _work(self) -> None:
        streams.make_current(self._device)
        idle_rests = 0
        while not self._stopping and self._health.failure is None:
            if self._unstarted or self._started:
                idle_rests = 0
                if not self._helpers and self._advance(None, _SLICE_SECONDS):
                    continue
            elif (idle_rests := idle_rests + 1) > _LINGER_RESTS:
                self._awake.clear()
                if not (self._unstarted or self._started or self._stopping):
                    self._awake.wait()
                self._awake.set()
                continue
            time.sleep(self._rest_seconds)

    def _advance(self, favourite: Operation | None, patience: float) -> bool:
        """Start what is queued and poll what is running. Return False if another thread is doing that."""
        if not self._turn.acquire(blocking=False):
            return False
        ended: list[Batch] = []
        batch = None
        try:
            while self._unstarted and self._health.failure is None:
                batch = self._started[self._unstarted[0].operation] = self._unstarted[0]
                self._unstarted.popleft()
                batch.handle = batch.start()
            due = self._due(favourite, patience) if self._health.failure is None else []
            for batch in due:
                # Only the last is waited for, so that none that has ended is kept waiting.
                if batch.handle is None or poll(
                    batch.handle, patience if batch is due[-1] and not ended else 0
                ):
                    batch.conclude()
                    ended.append(batch)
        except BaseException as error:
            if self._health.fail_with(error, batch.operation.records[0] if batch else None) is error:
                raise
        finally:
            for each in ended if self._health.failure is None else ():
                del self._started[each.operation]
            self._turn.release()
        if self._health.failure is not None:
            self.fail_pending()
        for batch in ended:
            batch.operation.finish()
        return True

    def _due(self, favourite: Operation | None, patience: float) -> list[Batch]:
        """Return the batches to poll now, the favourite last. The others take turns."""
        if len(self._started) == 1:
            return [*self._started.values()]
        others: list[Operation] = []
        if patience:
            others = [*itertools.islice(self._started, _POLLS_PER_SLICE)]
            for operation in others:
                self._started.move_to_end(operation)
            others += self._helpers
        order = [*(each for each in dict.fromkeys(others) if each is not favourite), favourite]
        return [self._started[each] for each in order if each in self._started]  # type: ignore[index]
