"""Shows operations and waits in ``torch.profiler`` and in Execution Traces, with all that a replay needs."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel_plugins.engine.call import Call, Spec, dtype_name
from accel_plugins.engine.supervision import timeline
from accel_plugins.engine.supervision.completions import Completions
from accel_plugins.engine.supervision.recorder import Record, Recorder
from accel_plugins.support import torch_internals

_PREFIX = "accel_plugins::"
#: What NCCL's backend calls an operation, where that is not its name in ``torch.distributed``.
_NCCL_NAMES = {
    "all_reduce": "allreduce",
    "all_reduce_coalesced": "allreduce_coalesced",
    "all_gather_into_tensor": "_allgather_base",
    "all_gather_into_tensor_coalesced": "allgather_into_tensor_coalesced",
    "all_gather_coalesced": "allgather_coalesced",
    "gather_into_tensor": "gather",
    "reduce_scatter_tensor": "_reduce_scatter_base",
    "all_to_all_single": "all_to_allv",
}
_IN_PLACE = ("all_reduce", "all_reduce_coalesced", "broadcast", "reduce", "send", "recv")

is_active = torch_internals.observer_check()


class Tracer:
    """Gives each of a group's calls a ``record_param_comms``, a record for a replay, and a range in time.

    :param sees_batches: Otherwise torch hands the backend a batch one message at a time.
    :param uses_streams: Its calls end on a stream, which the host must poll to know when.
    """

    #: The compiled path puts its class here. torch crashes on a range of that name that Python has opened.
    ParamComms: Any = None

    def __init__(
        self, recorder: Recorder, completions: Completions, sees_batches: bool, uses_streams: bool
    ) -> None:
        self._recorder, self._completions = recorder, completions
        self._sees_batches, self._uses_streams = sees_batches, uses_streams

    def param_comms(self, call: Call, name: str | None = None) -> Any:
        """Return what writes the ``record_param_comms`` of such calls. Its rank is the root or the peer."""
        recorder, ranks, name = self._recorder, self._ranks, name or _NCCL_NAMES.get(call.name, call.name)
        rank = next(each for each in (call.root, call.peer, recorder.rank) if each is not None)
        start, stride = (ranks["start"], ranks["stride"]) if isinstance(ranks, dict) else (-1, -1)
        group, size = (recorder.name, self._description), len(recorder.global_ranks)
        return self.ParamComms(name, group, rank, start, stride, size, call.is_p2p, call.name in _IN_PLACE)

    def trace(
        self,
        record: Record,
        tensors: tuple[Sequence[Tensor], Sequence[Tensor]],
        is_async: bool,
        batch: int = 0,
        launch: Callable[[], object] = lambda: None,
    ) -> None:
        """Launch a call inside its records. C++ does the same for the calls that it has a program for.

        :param tensors: The outputs and the inputs.
        """

        def run(wants_arguments: bool) -> None:
            launch()
            self.note(record.call.name, record, is_async, batch, wants_arguments)

        # The profiler can't describe a sparse tensor's memory.
        if self.ParamComms and all(each.layout is torch.strided for each in tensors[0]):
            splits = record.call.splits or ((), ())
            self.param_comms(record.call).record(record.seq, *tensors, *splits, is_async, run)
        else:
            run(True)

    def note(self, name: str, record: Record, is_async: bool, batch: int, wants_arguments: bool) -> None:
        """Note a call that has been launched.

        :param batch: The sequence number of the first message in its batch, or 0.
        """
        if torch.autograd._profiler_enabled():
            timeline.keep(self._recorder, record)
            if self._uses_streams:
                self._completions.when_ended([record], lambda: None)
        if not wants_arguments:
            return _mark(name)
        call = record.call
        fields = {
            "ranks": self._ranks,
            "group_rank": self._recorder.rank,
            "world_size": dist.get_world_size() if dist.is_initialized() else None,
            "outputs": _tensors(call.outputs),
            "inputs": _tensors(call.inputs),
            "reduce_op": call.reduction and call.reduction.op,
            "root": call.root,
            "peer": call.peer,
            "tag": call.tag if call.is_p2p else None,
            "splits": call.splits,
            "async": is_async,
            "batch": batch if batch or (call.is_p2p and self._sees_batches) else None,
        }
        return self._write(name, record, {key: value for key, value in fields.items() if value is not None})

    def waited(self, records: Sequence[Record]) -> None:
        """Note that the caller has waited for these operations."""
        for record in records:

            def write(wants_arguments: bool, record: Record = record) -> None:
                self._write("wait", record, {}) if wants_arguments else _mark("wait")

            if self.ParamComms:
                self.param_comms(record.call, "wait").record(record.seq, (), (), (), (), False, write)
            else:
                write(True)

    def _write(self, name: str, record: Record, fields: dict[str, Any]) -> None:
        identity = {"group": self._recorder.name, "sequence": record.seq, "p2p": record.call.is_p2p}
        text = json.dumps({"format": 1, "op": name, **identity, **fields}, separators=(",", ":"))
        handle = torch.autograd._record_function_with_args_enter(_PREFIX + name, text)
        try:
            # The profiler drops a range's strings. It keeps this kind's keywords, if they have no double
            # quotes.
            if torch.autograd._profiler_enabled():
                with torch._C._profiler._RecordFunctionFast(
                    _PREFIX + "record", [], {"call": text.replace('"', "'")}
                ):
                    pass
        finally:
            torch.autograd._record_function_with_args_exit(handle)

    @functools.cached_property
    def _description(self) -> str:
        return torch_internals.group_description(self._recorder.name)

    @functools.cached_property
    def _ranks(self) -> list[int] | dict[str, int]:
        ranks = self._recorder.global_ranks
        stride = ranks[1] - ranks[0] if len(ranks) > 1 else 1
        if stride > 0 and list(ranks) == list(range(ranks[0], ranks[-1] + 1, stride)):
            return {"start": ranks[0], "stride": stride, "size": len(ranks)}
        return list(ranks)


def _mark(name: str) -> None:
    with torch._C._profiler._RecordFunctionFast(_PREFIX + name):
        pass


def _tensors(specs: Sequence[Spec]) -> list[tuple[str, list[int]]]:
    """Give each run of tensors that share a dtype as that dtype and their element counts."""
    runs = itertools.groupby(specs, key=lambda spec: spec.dtype)
    return [(dtype_name(dtype), [spec.numel for spec in run]) for dtype, run in runs]
