"""The calls between torch's ``start_coalescing`` and ``end_coalescing``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from accel_plugins.engine.call import Call
from accel_plugins.engine.execution.operation import Operation
from accel_plugins.engine.group.group import Group


class Batch:
    """Collects messages, to start them together, and holds back any exception until the end.

    If a call raised inside a batch, torch would go on coalescing, and silently skip the next ``all_reduce``.

    :param abandon: Is called if somebody waits before the end.
    :param listed: The ``P2POp`` objects of a batch whose start and end torch doesn't announce.
    """

    def __init__(self, abandon: Callable[[], object], listed: Sequence[object] | None = None) -> None:
        self.messages: dict[Group, list[tuple[Call, Tensor]]] = {}
        self.operations: list[Operation] = []
        self.error: BaseException | None = None
        self.listed = listed
        #: The one Work that stands for each of its calls, until the batch ends.
        self.work: Any = None
        self._abandon: Callable[[], object] | None = abandon

    def end(self) -> Sequence[Operation]:
        self._abandon = self.work = None
        messages, self.messages = self.messages, {}
        try:
            if self.error is not None:
                raise self.error
            for group, calls in messages.items():
                self.operations += group.messages.start(calls, is_batch=True)
        except BaseException as error:
            self.error = RuntimeError(f"this call's batch was never started: {error!r}")
            raise
        return self.operations

    def started(self) -> Sequence[Operation]:
        """Return the operations of the whole batch, for which the Work of each of its calls stands."""
        if self._abandon is not None:
            self._abandon()
            self._abandon, self.work, self.messages = None, None, {}
            self.error = RuntimeError(
                "this call was made inside a batch that has not ended, so it was never started. Wait only "
                "after the batch. If an exception cut an earlier batch short, make a new group."
            )
        if self.error is not None:
            raise RuntimeError(*self.error.args)
        return self.operations
