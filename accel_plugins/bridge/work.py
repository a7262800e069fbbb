"""The ``Work`` objects that torch hands to callers."""

from __future__ import annotations

import itertools
import threading
import time
import weakref
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor
from torch.distributed import Work
from torch.futures import Future

from accel_plugins.bridge.callers import hidden_from_dynamo, is_ddp_in_backward
from accel_plugins.engine import streams
from accel_plugins.engine.operation import Operation


class Newest:
    """Lets ``patches`` find the Work that a call has just made, at almost no cost to calls that make none."""

    #: Changes whenever any thread makes a Work.
    stamp = 0
    stamps = itertools.count(1)
    on_this_thread = threading.local()

    @classmethod
    def note(cls, work: EngineWork) -> None:
        cls.stamp = stamp = next(cls.stamps)
        cls.on_this_thread.made = stamp, weakref.ref(work)

    @classmethod
    def since(cls, stamp: int) -> EngineWork | None:
        made_at, work = getattr(cls.on_this_thread, "made", (0, None))
        return work() if work and made_at > stamp else None


@hidden_from_dynamo
class EngineWork(Work):
    """Stands for one operation, or for all those of a batch."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        super().__init__()
        self._operations = operations
        self._future: Future | None = None
        Newest.note(self)

    def operations(self) -> Sequence[Operation]:
        return self._operations

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        # torch passes "no timeout" as zero.
        seconds = (timeout.total_seconds() if isinstance(timeout, timedelta) else timeout) or None
        deadline = seconds and time.monotonic() + seconds
        for operation in self.operations():
            operation.wait(seconds)
            operation.note_wait()
            seconds = deadline and max(deadline - time.monotonic(), 1e-3)
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return all(operation.is_completed() for operation in self.operations())

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return next((operation.error for operation in self.operations() if operation.error), None)

    def result(self) -> list[Tensor]:
        for operation in self.operations():
            operation.wait()
        return self._outputs()

    def _source_rank(self) -> int:
        for operation in self.operations():
            if operation.source is not None:
                return operation.source
        raise RuntimeError("only a receive that has finished has a source rank. Call wait() first.")

    source_rank = _source_rank

    def _get_sequence_number(self) -> int:
        return next((operation.records[0].seq for operation in self.operations()), 0)

    def get_future(self) -> Future:
        if self._future is None:
            self._future = _future_of(self.operations(), self._outputs())
            self._let_backward_see_errors()
        return self._future

    def _outputs(self) -> list[Tensor]:
        return [tensor for operation in self.operations() for tensor in operation.outputs]

    def _let_backward_see_errors(self) -> None:
        """DDP waits for futures in C++, deaf to Ctrl-C. Have backward wait in Python first."""
        for operation in self.operations():
            if not operation.done and is_ddp_in_backward():
                torch.autograd.Variable._execution_engine.queue_callback(operation.wait)


def finished_work() -> Work:
    """Return a Work for blocking calls to share. It is torch's own, so waiting for it runs no Python."""
    future: Future = Future()
    future.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def _future_of(operations: Sequence[Operation], outputs: list[Tensor]) -> Future:
    flights = [flight for operation in operations if (flight := operation.flight)]
    future = streams.future_for(outputs, flights)
    # DDP crashes on a future that was given an exception, but not on one whose callback raised.
    safe_future = future.then(lambda completed: completed.value())
    remaining = threading.Semaphore(len(operations))

    def count_down() -> None:
        if remaining.acquire(blocking=False):
            return
        if error := next((operation.error for operation in operations if operation.error), None):
            future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))
        else:
            streams.complete(future, outputs, flights)

    for operation in operations:
        operation.when_done(count_down)
    count_down()
    return safe_future
