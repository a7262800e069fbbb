"""The flight recorder: each group's last operations."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Sequence

from accel_plugins.engine.call import Call


class Record:
    """One operation's history. Times are those of ``time.monotonic``, and 0 until they come.

    :param route: A line on how the operation runs.
    """

    __slots__ = ("call", "created", "finished", "route", "seq", "started", "timeout")

    def __init__(self, call: Call, route: str, seq: int, timeout: float) -> None:
        self.call = call
        self.route = route
        self.seq = seq
        self.timeout = timeout
        self.created = time.monotonic()
        self.started = self.finished = 0.0

    def __str__(self) -> str:
        return f"{self.call} with sequence number {self.seq}"


class Recorder:
    """Numbers one group's operations from 1, collectives and messages apart, and keeps the last ones."""

    def __init__(self, backend: str, name: str, rank: int, global_ranks: Sequence[int]) -> None:
        self.backend, self.name, self.rank, self.global_ranks = backend, name, rank, global_ranks
        self.collectives = self.messages = 0
        length = os.environ.get("TORCH_FR_BUFFER_SIZE", "")
        self.recent_collectives: deque[Record] = deque(maxlen=int(length) if length.isdecimal() else 2000)
        self.recent_messages = self.recent_collectives.copy()

    def add_collective(self, call: Call, route: str, timeout: float) -> Record:
        self.collectives += 1
        self.recent_collectives.append(record := Record(call, route, self.collectives, timeout))
        return record

    def add_message(self, call: Call, route: str, timeout: float) -> Record:
        self.messages += 1
        self.recent_messages.append(record := Record(call, route, self.messages, timeout))
        return record
