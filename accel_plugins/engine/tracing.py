"""Shows operations and waits in ``torch.profiler`` and in Execution Traces."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from accel_plugins.engine.call import Spec, dtype_name
from accel_plugins.engine.recorder import Record, Recorder

# Never "record_param_comms": torch crashes on a range of that name that was opened from Python.
_PREFIX = "accel_plugins::"

is_active = torch.autograd._profiler_enabled


@contextlib.contextmanager
def _range(name: str, fields: dict[str, Any]) -> Iterator[None]:
    handle = torch.autograd._record_function_with_args_enter(_PREFIX + name, json.dumps(fields))
    try:
        yield
    finally:
        torch.autograd._record_function_with_args_exit(handle)


def operation(
    recorder: Recorder, record: Record, is_async: bool, batch: int | None = None
) -> contextlib.AbstractContextManager[None]:
    """Cover an operation's call. ``batch`` is the sequence number of the first message in its batch."""
    call = record.call
    fields = {
        **_identity(recorder, record),
        "ranks": list(recorder.global_ranks),
        "outputs": _tensors(call.outputs),
        "inputs": _tensors(call.inputs),
        "op": call.reduction and call.reduction.op,
        "root": call.root,
        "peer": call.peer,
        "tag": call.tag,
        "splits": call.splits,
        "async": is_async,
        "batch": batch,
    }
    return _range(call.name, fields)


def waited(recorder: Recorder, records: Sequence[Record]) -> None:
    """Note that the caller has waited for these operations."""
    for record in records:
        with _range("wait", _identity(recorder, record)):
            pass


def _identity(recorder: Recorder, record: Record) -> dict[str, Any]:
    return {"group": recorder.name, "seq": record.seq, "p2p": record.call.is_p2p}


def _tensors(specs: Sequence[Spec]) -> list[tuple[str, list[int]]]:
    return [(dtype_name(spec.dtype), list(spec.shape)) for spec in specs]
