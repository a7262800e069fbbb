"""How a Work has ended and how long it took, in the terms of torch's completion hooks."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple

from torch._C._distributed_c10d import OpType, WorkResult  # type: ignore[attr-defined]

from accel_plugins.engine.execution.operation import Operation
from accel_plugins.engine.group.group import Group
from accel_plugins.engine.supervision.health import log
from accel_plugins.engine.supervision.recorder import Record

_OP_TYPES = {
    "all_reduce": "ALLREDUCE",
    "all_reduce_coalesced": "ALLREDUCE_COALESCED",
    "all_gather": "ALLGATHER",
    "all_gather_into_tensor": "_ALLGATHER_BASE",
    "all_gather_coalesced": "ALLGATHER_COALESCED",
    "gather_into_tensor": "GATHER",
    "reduce_scatter_tensor": "_REDUCE_SCATTER_BASE",
    "all_to_all": "ALLTOALL",
    "all_to_all_single": "ALLTOALL_BASE",
}


class WorkInfo(NamedTuple):
    """Has the fields of torch's class, which Python can't make. The times are those of ``time.monotonic``."""

    op_type: OpType
    seq: int
    time_started: timedelta
    time_finished: timedelta
    active_duration: timedelta


def op_type(operations: Sequence[Operation]) -> OpType:
    records = _records(operations)
    name = records[0].call.name if len(records) == 1 else ""
    return getattr(OpType, _OP_TYPES.get(name, name.upper()), OpType.COALESCED)


def duration(group: Group, operations: Sequence[Operation]) -> float:
    """Return the milliseconds from their turn to their end."""
    group.is_busy()
    if not (operations and _have_succeeded(operations)):
        raise RuntimeError(
            "only a call that has succeeded has a duration. Wait for get_future_result() first."
        )
    return _info(operations).active_duration.total_seconds() * 1e3


def when_ended(
    group: Group, operations: Sequence[Operation], listener: Callable[[WorkResult], object]
) -> None:
    left = [*operations, None]

    def tell() -> None:
        failure = WorkResult.TIMEOUT if group.health.kind == "TIMEOUT" else WorkResult.COMM_ERROR
        listener(WorkResult.SUCCESS if _have_succeeded(operations) else failure)

    def count_down() -> None:
        if left.pop(0) is None:
            group.completions.when_ended(
                _records([each for each in operations if not each.has_failed()]), tell
            )

    for operation in operations:
        operation.when_done(count_down)
    count_down()


def report(group: Group, operations: Sequence[Operation], hook: Callable[[WorkInfo], object]) -> None:
    """Call a completion hook once a Work's operations have ended."""

    def call(_: WorkResult) -> None:
        try:
            hook(_info(operations))
        except Exception:
            log.exception("a completion hook raised")

    if operations:
        when_ended(group, operations, call)


def _info(operations: Sequence[Operation]) -> WorkInfo:
    """One that has failed ends now."""
    records, now = _records(operations), time.monotonic()
    finished = max(each.finished or now for each in records)
    started = min(each.started or finished for each in records)
    times = (timedelta(seconds=each) for each in (records[0].created, finished, finished - started))
    return WorkInfo(op_type(operations), records[0].seq, *times)


def _have_succeeded(operations: Sequence[Operation]) -> bool:
    return all(each.finished for each in _records(operations))


def _records(operations: Sequence[Operation]) -> list[Record]:
    return [record for operation in operations for record in operation.records]
