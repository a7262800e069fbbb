"""Writes every group's records to one file, in the format that ``torchfrtrace`` reads."""

from __future__ import annotations

import contextlib
import operator
import os
import pickle
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from accel_plugins.api.errors import SetupError
from accel_plugins.engine.call import Call, Spec
from accel_plugins.engine.supervision.recorder import Record, Recorder
from accel_plugins.engine.threads import Latch, start_daemon
from accel_plugins.loading.compiler import cache_folder

#: An error waits this long for its dump, which is enough for about this many records.
_PATIENCE_SECONDS, _PROMPT_RECORDS = 0.25, 40_000
#: Making a file takes as long as writing this many records.
_FILE_RECORDS = 1000
#: Writing more would take the GIL from the errors that are still to come. So it starts once none has come for
#: the first of these times, and at the latest after the second.
_QUIET_SECONDS, _LATEST_SECONDS = 0.5, 3.0
_CLOCK_OFFSET = time.time() - time.monotonic()
# torchfrtrace knows operations and libraries only by the names that torch's own backends give them.
_LIBRARY = "nccl"
_OPERATIONS = {
    "all_gather_into_tensor": "_all_gather_base",
    "all_gather_coalesced": "coalesced",
    "all_reduce_coalesced": "allreduce_coalesced",
    "all_to_all_single": "all_to_all",
    "barrier": "all_reduce_barrier",
    "gather_into_tensor": "gather",
    "reduce_scatter_tensor": "_reduce_scatter_base",
}

#: The recorders of the groups that have not been destroyed.
live: list[Recorder] = []


class _Dump(Latch):
    """Serves all who ask before it starts, since one death makes every group ask at once."""

    __slots__ = ("asked", "due", "load", "path", "previous", "recorders", "started")

    def __init__(self, previous: _Dump | None) -> None:
        super().__init__()
        self.previous, self.recorders, self.started = previous, list(live), False
        self.asked, self.due = time.monotonic(), Latch()
        #: The records of this dump, and of those that came just before it.
        self.load: int = _FILE_RECORDS + sum(
            min(history.count, history.length)
            for each in self.recorders
            for history in (each.collectives, each.messages)
        )
        if previous and self.asked < previous.asked + _QUIET_SECONDS:
            self.load += previous.load
        if self.load <= _PROMPT_RECORDS:
            self.due.open()
        rank = self.recorders[0].global_ranks[self.recorders[0].rank]
        self.path: Path | None = Path(os.devnull, "nowhere")
        with contextlib.suppress(SetupError):  # there is no home folder
            prefix = os.environ.get("TORCH_FR_DUMP_TEMP_FILE") or cache_folder() / "flight" / "rank_"
            self.path = Path(f"{prefix}{rank}")

    def write(self) -> None:
        latest = time.monotonic() + _LATEST_SECONDS
        while not self.due.done and (left := min(self.asked + _QUIET_SECONDS, latest) - time.monotonic()) > 0:
            self.due.pause(left)
        while self.previous and not self.previous.done:
            self.previous.pause()
        self.previous, self.started = None, True
        try:
            assert self.path is not None
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.path.parent, delete=False) as file:
                pickle.dump(_contents(self.recorders), file)
            os.replace(file.name, self.path)
        except OSError:  # the failure that led here matters more
            self.path = None
        finally:
            self.recorders = []
            self.open()


_lock = threading.RLock()
_newest: _Dump | None = None


def dump() -> Path | None:
    """Have every live group's records written to this rank's file. Return its path, unless that failed."""
    global _newest
    # No group may be left, no home folder, or no thread to start.
    with contextlib.suppress(IndexError, RuntimeError):
        with _lock:
            if (mine := _newest) is None or mine.started:
                mine = _Dump(_newest)
                start_daemon("dump", mine.write)
                _newest = mine
            mine.asked = time.monotonic()
        if mine.due.done:
            mine.pause(_PATIENCE_SECONDS)
        return mine.path
    return None


def finish(timeout: float) -> None:
    """Wait for a dump that is still being written."""
    if _newest is not None:
        _newest.due.open()
        _newest.pause(timeout)


def added_to(
    trace: dict[str, Any], with_entries: bool, only_active: bool, backend: str | None
) -> dict[str, Any]:
    """Return a dump of torch's own recorder, with the live groups of one backend, or of all, in it too."""
    if not (recorders := [each for each in list(live) if backend in (None, each.backend)]):
        return trace
    ours = _contents(recorders)
    merged = trace | {"pg_config": trace.get("pg_config", {}) | ours["pg_config"]}
    for kind in ("entries", "messages") if with_entries else ():
        wanted = [entry for entry in ours[kind] if not (only_active and entry["retired"])]
        merged[kind] = sorted([*trace.get(kind, ()), *wanted], key=operator.itemgetter("time_created_ns"))
    return merged


def _contents(recorders: list[Recorder]) -> dict[str, Any]:
    return {
        "format": 1,
        "version": "2.9",
        "pg_config": {
            recorder.name: {"name": recorder.name, "desc": "", "ranks": str(list(recorder.global_ranks))}
            for recorder in recorders
        },
        "entries": _entries((each, each.collectives.recent()) for each in recorders),
        # Apart, because torchfrtrace would expect every rank of the group to take part in each.
        "messages": _entries((each, each.messages.recent()) for each in recorders),
    }


def _entries(histories: Iterable[tuple[Recorder, Iterable[Record]]]) -> list[dict[str, Any]]:
    entries = []
    for recorder, records in histories:
        described: dict[int, dict[str, Any]] = {}
        for record in records:
            if id(record.call) not in described:
                described[id(record.call)] = _describe_call(recorder, record.call)
            entries.append(described[id(record.call)] | _describe_run(record))
    return sorted(entries, key=operator.itemgetter("time_created_ns"))


def _describe_call(recorder: Recorder, call: Call) -> dict[str, Any]:
    name = _OPERATIONS.get(call.name, call.name)
    inputs, outputs = call.inputs or call.outputs, call.outputs or call.inputs
    if call.is_p2p:
        name += f" {recorder.rank}{'->' if call.inputs else '<-'}{call.peer}"
    if name in ("all_gather", "reduce_scatter") and len({spec.numel for spec in inputs + outputs}) > 1:
        name = "coalesced"  # the one name under which the tool lets the ranks' sizes differ
    if name in ("all_gather", "all_to_all"):
        outputs = _joined(outputs)
    if name in ("reduce_scatter", "all_to_all"):
        inputs = _joined(inputs)
    return {
        "process_group": (recorder.name, ""),
        "collective_seq_id": 0,
        "p2p_seq_id": 0,
        "is_p2p": call.is_p2p,
        "profiling_name": f"{_LIBRARY}:{name}",
        "backend": recorder.backend,
        "call": str(call),
        "input_sizes": [list(spec.shape) for spec in inputs],
        "input_dtypes": [str(spec.dtype) for spec in inputs],
        "output_sizes": [list(spec.shape) for spec in outputs],
        "output_dtypes": [str(spec.dtype) for spec in outputs],
        "frames": [],
    }


def _describe_run(record: Record) -> dict[str, Any]:
    started, finished = record.started, record.finished
    return {
        "record_id": record.seq,  # the tool aligns the ranks' files on this
        "p2p_seq_id" if record.call.is_p2p else "collective_seq_id": record.seq,
        "route": record.route,
        "state": "completed" if finished else "started" if started else "scheduled",
        "retired": bool(finished),
        "timeout_ms": int(record.timeout * 1000),
        "time_created_ns": int((record.created + _CLOCK_OFFSET) * 1e9),
        "time_discovered_started_ns": int((started + _CLOCK_OFFSET) * 1e9) if started else None,
        "time_discovered_completed_ns": int((finished + _CLOCK_OFFSET) * 1e9) if finished else None,
    }


def _joined(specs: tuple[Spec, ...]) -> tuple[Spec, ...]:
    return (specs[0]._replace(shape=torch.Size([sum(spec.numel for spec in specs)])),)


def _forget_the_parents() -> None:
    global _lock, _newest
    _lock, _newest = threading.RLock(), None
    live.clear()


os.register_at_fork(after_in_child=_forget_the_parents)
