"""The flight recorder: each group's last operations, dumped in the format that ``torchfrtrace`` reads."""

from __future__ import annotations

import os
import pickle
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from accel_plugins.compiler import cache_folder
from accel_plugins.engine.call import Call, Spec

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


class Record:
    """One operation's history. Times are those of ``time.monotonic``, and 0 until they come."""

    __slots__ = ("call", "created", "finished", "seq", "started", "timeout")

    def __init__(self, call: Call, seq: int, timeout: float) -> None:
        self.call = call
        self.seq = seq
        self.timeout = timeout
        self.created = time.monotonic()
        self.started = self.finished = 0.0

    def __str__(self) -> str:
        return f"{self.call} with sequence number {self.seq}"


class Recorder:
    """Numbers one group's operations from 1, collectives and messages apart, and keeps the last ones."""

    def __init__(self, backend: str, name: str, rank: int, global_ranks: Sequence[int]) -> None:
        self.backend = backend
        self.name = name
        self.rank = rank
        self.global_ranks = global_ranks
        self.collectives = 0
        self.messages = 0
        length = os.environ.get("TORCH_FR_BUFFER_SIZE", "")
        self.recent_collectives: deque[Record] = deque(maxlen=int(length) if length.isdecimal() else 2000)
        self.recent_messages = self.recent_collectives.copy()

    def add_collective(self, call: Call, timeout: float) -> Record:
        self.collectives += 1
        self.recent_collectives.append(record := Record(call, self.collectives, timeout))
        return record

    def add_message(self, call: Call, timeout: float) -> Record:
        self.messages += 1
        self.recent_messages.append(record := Record(call, self.messages, timeout))
        return record


#: The recorders of the groups that have not been destroyed.
live: list[Recorder] = []


def dump() -> Path | None:
    """Write every live group's records to this rank's file, and return its path if that worked."""
    recorders = list(live)
    if not recorders:
        return None
    contents = {
        "format": 1,
        "version": "2.9",
        "pg_config": {
            recorder.name: {"name": recorder.name, "desc": "", "ranks": str(list(recorder.global_ranks))}
            for recorder in recorders
        },
        "entries": _entries((each, each.recent_collectives) for each in recorders),
        # Apart, because torchfrtrace would expect every rank of the group to take part in each.
        "messages": _entries((each, each.recent_messages) for each in recorders),
    }
    try:
        path = Path(f"{_dump_prefix()}{recorders[0].global_ranks[recorders[0].rank]}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            pickle.dump(contents, file)
        os.replace(file.name, path)
    except (OSError, RuntimeError):  # the failure that led here matters more
        return None
    return path


def _dump_prefix() -> str:
    return os.environ.get("TORCH_FR_DUMP_TEMP_FILE") or str(cache_folder() / "flight" / "rank_")


def _entries(histories: Iterable[tuple[Recorder, deque[Record]]]) -> list[dict[str, Any]]:
    entries = [_entry(recorder, record) for recorder, records in histories for record in records.copy()]
    return sorted(entries, key=lambda entry: entry["time_created_ns"])


def _entry(recorder: Recorder, record: Record) -> dict[str, Any]:
    call = record.call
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
    created, started, finished = (
        int((moment + _CLOCK_OFFSET) * 1e9) if moment else None
        for moment in (record.created, record.started, record.finished)
    )
    return {
        "record_id": record.seq,  # the tool aligns the ranks' files on this
        "process_group": (recorder.name, ""),
        "collective_seq_id": 0 if call.is_p2p else record.seq,
        "p2p_seq_id": record.seq if call.is_p2p else 0,
        "is_p2p": call.is_p2p,
        "profiling_name": f"{_LIBRARY}:{name}",
        "backend": recorder.backend,
        "call": str(call),
        "input_sizes": [list(spec.shape) for spec in inputs],
        "input_dtypes": [str(spec.dtype) for spec in inputs],
        "output_sizes": [list(spec.shape) for spec in outputs],
        "output_dtypes": [str(spec.dtype) for spec in outputs],
        "state": "completed" if finished else "started" if started else "scheduled",
        "retired": bool(finished),
        "timeout_ms": int(record.timeout * 1000),
        "time_created_ns": created,
        "time_discovered_started_ns": started,
        "time_discovered_completed_ns": finished,
        "frames": [],
    }


def _joined(specs: tuple[Spec, ...]) -> tuple[Spec, ...]:
    return (specs[0]._replace(shape=torch.Size([sum(spec.numel for spec in specs)])),)
