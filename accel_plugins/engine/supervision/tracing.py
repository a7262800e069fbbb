"""Shows operations and waits in ``torch.profiler`` and in Execution Traces, with all that a replay needs."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from accel_plugins.engine.call import Spec, dtype_name
from accel_plugins.engine.supervision.recorder import Record, Recorder
from accel_plugins.support import torch_internals

# Never "record_param_comms": torch crashes on a range of that name that was opened from Python.
_PREFIX = "accel_plugins::"
#: The ``batch`` of a message that was issued on its own.
UNBATCHED = 0

is_active = torch_internals.observer_check()


def operation(
    recorder: Recorder, record: Record, is_async: bool, batch: int | None = None
) -> contextlib.AbstractContextManager[None]:
    """Cover an operation's call.

    :param batch: The sequence number of the first message in its batch, or ``UNBATCHED``. It is ``None`` on a
        backend without coalescing, to which torch hands a batch one message at a time.
    """
    call = record.call
    fields = {
        **_identity(recorder, record),
        "ranks": _ranks(recorder.global_ranks),
        "group_rank": recorder.rank,
        "world_size": dist.get_world_size() if dist.is_initialized() else None,
        "outputs": _tensors(call.outputs),
        "inputs": _tensors(call.inputs),
        "reduce_op": call.reduction and call.reduction.op,
        "root": call.root,
        "peer": call.peer,
        "tag": call.tag if call.is_p2p else None,
        "splits": call.splits,
        "async": is_async,
        "batch": batch,
    }
    return _range(call.name, {name: value for name, value in fields.items() if value is not None})


def note(recorder: Recorder, record: Record, batch: int | None) -> None:
    """Note a send or a receive, whose call takes no time."""
    with operation(recorder, record, True, batch):
        pass


def waited(recorder: Recorder, records: Sequence[Record]) -> None:
    """Note that the caller has waited for these operations."""
    for record in records:
        with _range("wait", _identity(recorder, record)):
            pass


@contextlib.contextmanager
def _range(name: str, fields: dict[str, Any]) -> Iterator[None]:
    text = json.dumps({"format": 1, "op": name, **fields}, separators=(",", ":"))
    handle = torch.autograd._record_function_with_args_enter(_PREFIX + name, text)
    try:
        # The profiler drops a range's strings. It keeps this kind's keywords, if they have no double quotes.
        if torch.autograd._profiler_enabled():
            with torch._C._profiler._RecordFunctionFast(
                _PREFIX + "record", [], {"call": text.replace('"', "'")}
            ):
                pass
        yield
    finally:
        torch.autograd._record_function_with_args_exit(handle)


def _identity(recorder: Recorder, record: Record) -> dict[str, Any]:
    return {"group": recorder.name, "sequence": record.seq, "p2p": record.call.is_p2p}


def _ranks(ranks: Sequence[int]) -> list[int] | dict[str, int]:
    stride = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    if stride > 0 and list(ranks) == list(range(ranks[0], ranks[-1] + 1, stride)):
        return {"start": ranks[0], "stride": stride, "size": len(ranks)}
    return list(ranks)


def _tensors(specs: Sequence[Spec]) -> list[tuple[str, list[int]]]:
    """Give each run of tensors that share a dtype as that dtype and their element counts."""
    runs = itertools.groupby(specs, key=lambda spec: spec.dtype)
    return [(dtype_name(dtype), [spec.numel for spec in run]) for dtype, run in runs]
