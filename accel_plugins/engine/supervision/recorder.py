"""The flight recorder: each group's last operations."""

from __future__ import annotations

import os
import struct
import time
from collections import deque
from collections.abc import Sequence

from accel_plugins.engine.call import Call

LOG_ENTRY = struct.Struct("=16sq")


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
    """Numbers one kind of a group's operations from 1, and keeps the last ones. C++ has one like it.

    :param most_weight: Calls on long lists of tensors take the room of several.
    """

    def __init__(self, length: int, most_weight: int) -> None:
        self.length, self._most_weight = length, most_weight
        self._records: deque[Record] = deque()
        self._log: deque[bytes] = deque()
        self.count = self._weight = 0

    def add(self, call: Call, route: str, timeout: float) -> Record:
        self.count, records = self.count + 1, self._records
        records.append(record := Record(call, route, self.count, timeout))
        self._weight += call.weight
        while len(records) > (self.length if self._weight <= self._most_weight else 1):
            self._weight -= records.popleft().call.weight
        return record

    def recent(self) -> list[Record]:
        return [*self._records.copy()]

    def log(self, header: bytes, number: int) -> None:
        """Keep a call's header, with its sequence number or its tag, for the ranks to compare afterwards."""
        self._log.append(LOG_ENTRY.pack(header, number))

    def take_log(self) -> bytes:
        return b"".join([self._log.popleft() for _ in range(len(self._log))])


class Recorder:
    """One group's histories, of collectives and of messages."""

    def __init__(
        self,
        backend: str,
        name: str,
        rank: int,
        global_ranks: Sequence[int],
        history: type[History] = History,
    ) -> None:
        self.backend, self.name, self.rank, self.global_ranks = backend, name, rank, global_ranks
        text = os.environ.get("TORCH_FR_BUFFER_SIZE", "")
        length = min(int(text), 1 << 32) if text.isdecimal() else 2000
        self.collectives, self.messages = (history(length, 64 * length) for _ in range(2))
