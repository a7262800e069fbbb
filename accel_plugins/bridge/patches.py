"""Repairs to ``ProcessGroup`` for the Python bridge. Groups of other backends are not affected."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.distributed import GatherOptions, ProcessGroup

from accel_plugins.bridge.backend import engine_backend, unwrap
from accel_plugins.bridge.callers import hide_from_dynamo
from accel_plugins.bridge.work import Newest

_RETURN_WORK = (
    "_allgather_base",
    "_end_coalescing",
    "_reduce_scatter_base",
    "all_gather_single",
    "all_gather_single_coalesced",
    "all_to_all_single",
    "allgather",
    "allgather_coalesced",
    "allgather_into_tensor_coalesced",
    "allreduce",
    "allreduce_coalesced",
    "alltoall",
    "alltoall_base",
    "barrier",
    "broadcast",
    "gather",
    "recv",
    "recv_anysource",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_single_coalesced",
    "reduce_scatter_tensor_coalesced",
    "scatter",
    "send",
)
Method = Callable[..., Any]


@functools.cache
def install() -> None:
    repairs = dict.fromkeys(_RETURN_WORK, _returning_our_work)
    repairs |= {"gather_single": _reaching_us, "gather_into_tensor": _reaching_us, "split_group": _sparing_us}
    for name, repair in repairs.items():
        if original := vars(ProcessGroup).get(name):
            setattr(ProcessGroup, name, _Repaired(original, repair(getattr(ProcessGroup, name))))


class _Repaired:
    """Subclasses keep torch's own method: pybind11 would take ours for an override, and never return."""

    def __init__(self, original: Any, repaired: Method) -> None:
        self._original, self._repaired = original, functools.wraps(original)(repaired)
        hide_from_dynamo(repaired)

    def __get__(self, group: ProcessGroup | None, owner: type) -> Any:
        return (self._repaired if owner is ProcessGroup else self._original).__get__(group, owner)


def _returning_our_work(original: Method) -> Method:
    """torch hides a Python Work in a holder that never completes, and has no result and no source rank."""

    def method(*args: Any, **kwargs: Any) -> Any:
        stamp = Newest.stamp
        holder = original(*args, **kwargs)
        return holder if Newest.stamp == stamp else Newest.since(stamp) or holder

    return method


def _reaching_us(original: Method) -> Method:
    """torch doesn't forward this operation to a Python backend."""

    def gather_single(self: ProcessGroup, output: Any, input: Any, opts: Any = None) -> Any:
        opts = opts or GatherOptions()
        if (backend := unwrap(self, input.device)) is None or output.is_conj() or output.is_neg():
            return original(self, output, input, opts)
        # The engine relies on torch's dispatcher to resolve these.
        return backend.gather_single(output, input.resolve_conj().resolve_neg(), opts)

    return gather_single


def _sparing_us(original: Method) -> Method:
    """torch crashes when a Python backend's ``split`` returns None, so a rank outside must not reach it."""

    def split_group(self: ProcessGroup, ranks: list[int], *args: Any, **kwargs: Any) -> Any:
        if self.rank() in ranks or engine_backend(self) is None:
            return original(self, ranks, *args, **kwargs)
        others = [
            device for device in kwargs.get("device_types") or self._device_types if not unwrap(self, device)
        ]
        if others and self.name() != "custom":  # NCCL needs every rank to take part
            original(self, ranks, *args, **{**kwargs, "device_types": others})
        return None

    return split_group
