"""The calls between torch's ``start_coalescing`` and ``end_coalescing``."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from accel_plugins.bridge.work import EngineWork
from accel_plugins.engine.group import Group
from accel_plugins.engine.operation import Operation
from accel_plugins.engine.p2p import Request


class Batch:
    """Collects messages, to start them together, and holds back any error until the end.

    If a call raised inside a batch, torch would go on coalescing, and silently skip the next ``all_reduce``.
    """

    def __init__(self, abandon: Callable[[], object]) -> None:
        self.requests: dict[Group, list[Request]] = {}
        self.operations: list[Operation] = []
        self.error: Exception | None = None
        self._abandon: Callable[[], object] | None = abandon

    def member(self) -> EngineWork:
        """Return the Work of one call in the batch, which stands for all of them."""
        return _MemberWork(self)

    def end(self) -> Sequence[Operation]:
        self._abandon = None
        requests, self.requests = self.requests, {}
        if self.error is None:
            for group, messages in requests.items():
                self.operations += group.messages.start(messages, is_batch=True)
        return self.started()

    def started(self) -> Sequence[Operation]:
        if self._abandon is not None:
            self._abandon()
            self._abandon = None
            self.error = RuntimeError(
                "this call was made inside a batch that has not ended, so it was never started. Wait only "
                "after the batch. If an exception cut an earlier batch short, make a new group."
            )
        if self.error is not None:
            raise self.error
        return self.operations


class FoundBatch(Batch):
    """The calls of a ``batch_isend_irecv`` that torch hands over one at a time."""

    def __init__(self, calls: Sequence[object]) -> None:
        super().__init__(abandon=lambda: None)
        self.calls = calls

    def is_whole(self) -> bool:
        return sum(map(len, self.requests.values())) == len(self.calls)


class _MemberWork(EngineWork):
    def __init__(self, batch: Batch) -> None:
        super().__init__(())
        self._batch = batch

    def operations(self) -> Sequence[Operation]:
        return self._batch.started()
