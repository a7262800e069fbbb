"""The ``Work`` objects that the bridge gives to torch."""

from __future__ import annotations

import itertools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch.distributed import Work
from torch.futures import Future

from accel_plugins.bridge import timings
from accel_plugins.bridge.callers import is_in_ddp_hook
from accel_plugins.bridge.futures import OrderedFuture, wait_at_end_of_backward
from accel_plugins.engine.execution.callbacks import note_wait
from accel_plugins.engine.execution.operation import Operation
from accel_plugins.engine.group.group import Group
from accel_plugins.engine.supervision import tracing
from accel_plugins.support import torch_internals

#: Says whether torch is putting every Work in its registry, from which ``wait`` must take it.
is_registering = (
    torch_internals.find("_C._distributed_c10d._allow_inflight_collective_as_graph_input") or bool
)


class LastWork:
    """Lets a patch find the Work that a call has just made, at almost no cost to calls that make none."""

    #: Changes whenever any thread makes a Work.
    stamp = 0
    _stamps = itertools.count(1)
    _this_thread = threading.local()

    @classmethod
    def note(cls, work: EngineWork) -> None:
        cls.stamp = stamp = next(cls._stamps)
        cls._this_thread.made = stamp, weakref.ref(work)

    @classmethod
    def take(cls, since: int) -> weakref.ref[EngineWork] | None:
        stamp, work = cls._this_thread.__dict__.pop("made", (0, None))
        return work if stamp > since else None


class EngineWork(Work):
    """Stands for one operation of a group, or for all those of a batch.

    :param operations: A function, for a call in a batch that has yet to end.
    """

    _future: OrderedFuture | None = None

    def __init__(
        self, group: Group, operations: Sequence[Operation] | Callable[[], Sequence[Operation]]
    ) -> None:
        Work.__init__(self)
        self.group, self._operations = group, operations
        #: For the patch that sees through torch's holders.
        self.links: list[object] = []
        LastWork.note(self)

    def operations(self) -> Sequence[Operation]:
        return self._operations() if callable(self._operations) else self._operations

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        # torch passes "no timeout" as zero.
        seconds = (timeout.total_seconds() if isinstance(timeout, timedelta) else timeout) or None
        deadline = seconds and time.monotonic() + seconds
        for operation in self.operations():
            try:
                operation.wait(seconds)
            except BaseException:
                operation.owner.health.note_report()
                raise
            note_wait(operation)
            if tracing.is_active():
                self.group.tracer.waited(operation.records)
            seconds = deadline and max(deadline - time.monotonic(), 1e-3)
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return all(operation.is_completed() for operation in self.operations())

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        for operation in self.operations():
            if error := operation.error():
                operation.owner.health.note_report()
                return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return [tensor for operation in self.operations() for tensor in operation.outputs]

    def _source_rank(self) -> int:
        for operation in self.operations():
            if operation.source is not None:
                return operation.source
        raise RuntimeError("only a receive that has finished has a source rank. Call wait() first.")

    source_rank = _source_rank

    def _get_sequence_number(self) -> int:
        return next((operation.records[0].seq for operation in self.operations()), 0)

    def _get_op_type(self) -> Any:
        return timings.op_type(self.operations())

    def _get_duration(self) -> float:
        return timings.duration(self.group, self.operations())

    def get_future_result(self) -> Future:
        """Its value is a ``WorkResult``'s number. Unlike ``get_future``'s, it waits for the call's stream."""
        future: Future = Future()
        timings.when_ended(self.group, self.operations(), lambda result: future.set_result(int(result)))
        return future

    def get_future(self) -> Future:
        """C++ callers get this, such as DDP's reducer."""
        self._hold_up_backward()
        return self._ordered().for_cpp()

    def get_ordered_future(self) -> Future:
        """Python callers get this as ``get_future``."""
        if not all(each.done for each in self.operations()) and is_in_ddp_hook():
            self._hold_up_backward()
        return self._ordered()

    def _ordered(self) -> OrderedFuture:
        if self._future is None:
            self._future = OrderedFuture.of(self.operations(), self.group.callbacks)
        return self._future

    def _hold_up_backward(self) -> None:
        for operation in self.operations():
            if not operation.done:
                wait_at_end_of_backward(operation.wait)


def finished_work() -> Work | None:
    """Return a Work for blocking calls to share. It is torch's own, so waiting for it runs no Python."""
    future: Future = Future()
    future.set_result([])
    create = torch_internals.find("_C._distributed_c10d._create_work_from_future")
    return create and create(future)


torch_internals.hide_from_dynamo(*vars(EngineWork).values())
