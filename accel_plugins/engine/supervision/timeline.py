"""Adds each call to a profile as a range from its start to its end, on rows beside the program's threads.

The ranges are added as the profiler stops. One that a worker ended later would write to freed memory.
"""

from __future__ import annotations

import ctypes
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

import torch

from accel_plugins.engine.supervision.recorder import Record, Recorder
from accel_plugins.engine.threads import start_daemon
from accel_plugins.support import torch_internals

#: A group's messages may overlap, and get up to so many rows.
_MOST_ROWS = 8
#: Bounded, since a profiler that C++ stops never takes them.
_kept: deque[tuple[Recorder, Record]] = deque(maxlen=1 << 20)


class _Range(NamedTuple):
    """Its times are those of ``time.monotonic``."""

    start: float
    end: float
    name: str


class _String(ctypes.Structure):
    """A ``std::string`` that is only read."""

    _fields_ = [("data", ctypes.c_char_p), ("length", ctypes.c_size_t), ("unused", ctypes.c_size_t * 2)]


class _SharedPointer(ctypes.Structure):
    """Longer than a ``std::shared_ptr``, so that C returns it through memory as C++ does that."""

    _fields_ = [("words", ctypes.c_void_p * 3)]


def keep(recorder: Recorder, record: Record) -> None:
    _kept.append((recorder, record))


def add_to_profile() -> None:
    """Give the calls that were kept to this thread's profiler, which is about to stop."""
    by_group: dict[Recorder, list[Record]] = defaultdict(list)
    while _kept:
        recorder, record = _kept.popleft()
        by_group[recorder].append(record)
    is_kineto = torch._C._autograd._profiler_type() == torch._C._profiler.ActiveProfilerType.KINETO
    if (
        is_kineto
        and torch.autograd._profiler_enabled()
        and all(map(torch_internals.find, torch_internals.RANGES))
    ):
        now = time.monotonic()
        for recorder, records in by_group.items():
            for row in _rows(recorder, records, now):
                _add_row(row, f"{recorder.backend} group {recorder.name}")


def _rows(recorder: Recorder, records: list[Record], now: float) -> Iterator[list[_Range]]:
    """Yield the collectives, which run in turn, and then the messages. A call that hasn't ended ends now."""
    collectives: list[_Range] = []
    messages: list[list[_Range]] = [[] for _ in range(_MOST_ROWS)]
    for record in sorted((each for each in records if each.started), key=lambda each: each.started):
        start, call = record.started, record.call
        rows = messages if call.is_p2p else [collectives]
        row = min(rows, key=lambda row: max(row[-1].end, start) if row else start)
        start = max(start, row[-1].end) if row else start
        row.append(_Range(start, max(start, record.finished or now), f"{recorder.backend}:{call.name}"))
    return filter(None, (collectives, *messages))


def _add_row(row: list[_Range], group: str) -> None:
    """A row belongs to a thread, so a new one takes over this one's profiler to add it."""
    report, current, take_over = map(torch_internals.find, torch_internals.RANGES)
    current.restype = _SharedPointer
    profiler, epoch = current(), time.time() - time.monotonic()
    scope = ctypes.c_uint8(torch._C._profiler.RecordScope.USER_SCOPE.value)

    row.reverse()

    def add() -> None:
        take_over(ctypes.byref(profiler))
        while row:
            start, end, name = row.pop()
            times = (ctypes.c_int64(round((epoch + each) * 1e6)) for each in (start, end))
            texts = [_String(text, len(text)) for text in (name.encode(), group.encode())]
            report(*times, ctypes.c_int64(-1), scope, *map(ctypes.byref, texts))

    thread = start_daemon("profile", add)
    try:
        thread.join()
    finally:
        del row[:]  # after a Ctrl-C too, it must have ended before the profiler does
        thread.join()
