"""Checks and translates the values that all kinds of record have in common."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from accel_plugins.api.capabilities import REDUCE_OPS
from accel_plugins.replay.calls import (
    EXCHANGES,
    GATHERS,
    ITEM_SIZES,
    MAX_RANKS,
    OPERATIONS,
    REDUCE_SCATTERS,
    MissingDetail,
    RankTrace,
    TracedCall,
    TracedGroup,
    TraceError,
    compact,
)

# Backends and releases differ in where they put underscores, so names are looked up without any.
_OPERATIONS = {name.replace("_", ""): name for name in OPERATIONS} | {
    "allgatherbase": "all_gather_into_tensor",
    "allgathersingle": "all_gather_into_tensor",
    "allgathersinglecoalesced": "all_gather_into_tensor_coalesced",
    "reducescatterbase": "reduce_scatter_tensor",
    "reducescattersingle": "reduce_scatter_tensor",
    "reducescattersinglecoalesced": "reduce_scatter_tensor_coalesced",
    "alltoallbase": "all_to_all_single",
    "alltoallv": "all_to_all_single",
    "gathersingle": "gather",
    "gatherintotensor": "gather",
    "recvanysource": "recv",
    "monitoredbarrier": "barrier",
}
# The names of at::ScalarType, and of the C++ types behind them as GCC and Clang spell them.
_DTYPE_SPELLINGS = {
    "uint8": ("byte", "unsigned char"),
    "int8": ("char", "signed char"),
    "int16": ("short", "short int"),
    "int32": ("int",),
    "int64": ("long", "long int", "long long", "__int64"),
    "uint16": ("unsigned short", "short unsigned int"),
    "uint32": ("unsigned int",),
    "uint64": ("unsigned long", "long unsigned int"),
    "float16": ("half",),
    "float32": ("float",),
    "float64": ("double",),
    "complex32": ("complexhalf", "complex<half>"),
    "complex64": ("complexfloat", "complex<float>"),
    "complex128": ("complexdouble", "complex<double>"),
}
_DTYPES = {name: name for name in ITEM_SIZES} | {
    spelling: name for name, spellings in _DTYPE_SPELLINGS.items() for spelling in spellings
}


class Tensor(NamedTuple):
    """What a trace keeps of a tensor. ``storage`` is a number that tells one storage from another."""

    numel: int
    dtype: str | None = None
    storage: int | None = None


def whole(value: Any, limit: int = 1 << 63) -> int:
    if type(value) is not int or not 0 <= value < limit:
        raise ValueError(f"{value!r} is not a whole number below {limit}")
    return value


def optional_whole(value: Any) -> int | None:
    """Read a number for which torch writes -1, or nothing, when it has none."""
    return None if value in (None, -1) else whole(value)


def operation(name: str) -> str | None:
    """Return the name in ``torch.distributed`` of a recorded operation."""
    return _OPERATIONS.get(name.replace("_", "").lower())


def dtype(name: str) -> str:
    known = _DTYPES.get(name.lower().replace("c10::", "").replace("torch.", ""))
    if known is None:
        raise TraceError(f"the dtype {name[:60]!r} can't be replayed.")
    return known


def reduce_op(name: str) -> str:
    if name.lower() not in REDUCE_OPS:
        raise TraceError(f"the reduce op {name[:60]!r} can't be replayed.")
    return name.lower()


def splits(values: Sequence[Any]) -> tuple[int, ...]:
    if "..." in values:
        raise MissingDetail("its split list was shortened with '...' when it was recorded.")
    return tuple(whole(value) for value in values)


def group_size(value: Any) -> int:
    if not 0 < whole(value) <= MAX_RANKS:
        raise TraceError(f"a group of {value} ranks is outside the limits of 1 to {MAX_RANKS}.")
    return value


def group(name: Any, size: int | None, ranks: Sequence[int] | None) -> TracedGroup:
    if not (name is None or type(name) in (str, int)):
        raise ValueError(f"{name!r} is not the name of a group")
    if size is not None:
        group_size(size)
    if not ranks:
        return _shared_group(name, size, None)
    for rank in (ranks[0], ranks[-1]) if isinstance(ranks, range) else ranks:
        whole(rank, MAX_RANKS)
    if size not in (None, len(ranks)) or not (isinstance(ranks, range) or len(set(ranks)) == len(ranks)):
        raise ValueError(f"the ranks of group {name!r} repeat, or don't add up to its size")
    return _shared_group(name, len(ranks), compact(ranks))


_shared_group = functools.lru_cache(maxsize=1024)(TracedGroup)


def spaced_ranks(start: Any, stride: Any, size: Any) -> range | None:
    """Return the ranks that a start and a stride stand for. A backend that doesn't know them writes -1."""
    if None in (start, stride, size) or start < 0 or (stride <= 0 and size != 1):
        return None
    stride = max(stride, 1)
    return range(start, start + stride * size, stride)


def read_group_table(entries: list[dict[str, Any]], trace: RankTrace) -> None:
    for entry in entries:
        name, ranks = str(entry["pg_name"]), entry.get("ranks")
        size = entry.get("group_size", entry.get("pg_size"))
        if ranks == [] and size:  # Everyone.
            trace.world_size = group_size(size)
            ranks = range(size)
        if isinstance(ranks, dict):  # The oldest form maps global ranks to group ranks.
            ranks = [int(rank) for rank in sorted(ranks, key=ranks.__getitem__)]
        trace.groups[name] = group(name, size, ranks)
        if "backend_id" in entry:
            trace.groups[whole(entry["backend_id"], 1 << 64)] = trace.groups[name]


def sized_call(
    op: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    input_splits: Sequence[int] = (),
    output_splits: Sequence[int] = (),
) -> TracedCall:
    """Describe a call by its tensors. Its ``sizes`` stay ``None`` if the ones that matter are missing."""
    call = TracedCall(op=op)
    if op == "barrier":
        call.sizes = call.dtypes = ()
        return call
    parts, wholes = (outputs, inputs) if op in (*REDUCE_SCATTERS, "scatter") else (inputs, outputs)
    if not parts or (op in EXCHANGES and not outputs):
        return call
    typed = parts if call.is_coalesced else parts[:1]
    if all(tensor.dtype for tensor in typed):
        call.dtypes = tuple(str(tensor.dtype) for tensor in typed)
    if op in EXCHANGES:
        call.sizes, call.received = _shares(inputs, input_splits), _shares(outputs, output_splits)
    elif op in ("all_gather", "reduce_scatter") and len({tensor.numel for tensor in wholes}) > 1:
        call.sizes = tuple(tensor.numel for tensor in wholes)
    else:
        call.sizes = tuple(tensor.numel for tensor in typed)
    if implied := _implied_group_size(call, parts, wholes, input_splits or output_splits):
        call.group = group(None, implied, None)
    return call


def _shares(tensors: Sequence[Tensor], row_splits: Sequence[int]) -> tuple[int, ...]:
    """Return the elements for each peer of one side of an all-to-all."""
    if not row_splits:
        return tuple(tensor.numel for tensor in tensors)
    total, rows = sum(tensor.numel for tensor in tensors), sum(row_splits)
    row_size = total // rows if rows else 0
    if row_size * rows != total:
        raise MissingDetail(
            f"its splits add up to {rows} rows, which doesn't divide its {total} elements, so the list seems "
            "to be shortened."
        )
    return tuple(split * row_size for split in row_splits)


def _implied_group_size(
    call: TracedCall, parts: Sequence[Tensor], wholes: Sequence[Tensor], row_splits: Sequence[int]
) -> int | None:
    if call.op in EXCHANGES:
        return len(row_splits) or (len(parts) if call.op == "all_to_all" else None)
    if call.op not in (*GATHERS, *REDUCE_SCATTERS, "scatter"):
        return None
    if len(wholes) > 1 and not call.is_coalesced:
        return len(wholes)
    part = sum(tensor.numel for tensor in parts)
    return sum(tensor.numel for tensor in wholes) // part if part else None
