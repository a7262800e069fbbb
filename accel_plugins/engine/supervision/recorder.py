"""The flight recorder: each group's last operations."""

from __future__ import annotations

import operator
import os
import time
from collections import deque
from collections.abc import Callable, Sequence

from accel_plugins.engine.call import Call


class Record:
    """One operation's history. Times are those of ``time.monotonic``, and 0 until they come.

    :param route: A line on how the operation runs.
    """

    __slots__ = ("call", "created", "finished", "is_awaited", "route", "seq", "started", "timeout")

    def __init__(self, call: Call, route: str, seq: int, timeout: float) -> None:
        self.call = call
        self.route = route
        self.seq = seq
        self.timeout = timeout
        self.created = time.monotonic()
        self.started = self.finished = 0.0
        #: The program has waited for it, or made it as a blocking call. Only kept for one on a stream.
        self.is_awaited = False

    @property
    def is_owed(self) -> bool:
        """The program takes it for made once it is on a stream. A receive may be posted just in case."""
        return self.is_awaited or self.call.name != "recv"

    def __str__(self) -> str:
        return f"{self.call} with sequence number {self.seq}"


class History:
    """Numbers one kind of a group's operations from 1, and keeps the last ones."""

    def __init__(self) -> None:
        length = os.environ.get("TORCH_FR_BUFFER_SIZE", "")
        self.length = int(length) if length.isdecimal() else 2000
        #: Calls on long lists of tensors take the room of several.
        self.most_weight = 64 * self.length
        self._records: deque[Record] = deque()
        self._count = self._weight = 0
        self._add_to_count: Callable[[int], int] | None = None
        self._other_records: Callable[[], list[Record]] = list

    @property
    def count(self) -> int:
        return add(0) if (add := self._add_to_count) else self._count

    def add(self, call: Call, route: str, timeout: float) -> Record:
        self._count = seq = add(1) if (add := self._add_to_count) else self._count + 1
        self._keep(record := Record(call, route, seq, timeout))
        return record

    def recent(self) -> list[Record]:
        records = sorted([*self._records.copy(), *self._other_records()], key=operator.attrgetter("seq"))
        return records[max(len(records) - self.length, 0) :]

    def share(self, add_to_count: Callable[[int], int], records: Callable[[], list[Record]]) -> None:
        """Take numbers from the counter of the compiled path, which keeps its own records."""
        add_to_count(self._count)
        self._add_to_count, self._other_records = add_to_count, records

    def stop_sharing(self) -> None:
        self._count, recent = self.count, self.recent()
        self._add_to_count, self._other_records, self._records, self._weight = None, list, deque(), 0
        for record in recent:
            self._keep(record)

    def _keep(self, record: Record) -> None:
        records = self._records
        records.append(record)
        self._weight += record.call.weight
        while len(records) > (self.length if self._weight <= self.most_weight else 1):
            self._weight -= records.popleft().call.weight


class Recorder:
    """One group's histories, of collectives and of messages."""

    def __init__(self, backend: str, name: str, rank: int, global_ranks: Sequence[int]) -> None:
        self.backend, self.name, self.rank, self.global_ranks = backend, name, rank, global_ranks
        self.collectives, self.messages = History(), History()
