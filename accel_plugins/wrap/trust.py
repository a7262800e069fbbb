"""What a finished backend can be trusted with, given flat and dense tensors."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from accel_plugins.api.capabilities import OPERATIONS, Capabilities, Support
from accel_plugins.support.selection import select

#: For each method of the Communicator, the starts of the ids of the suite's cases that make its call.
_CASES = {
    "transfer": ("send[", "batch_isend_irecv[", "batch_isend_irecv[receives_first-halo-all_pairs-"),
    "broadcast": ("broadcast[",),
    "all_reduce": ("all_reduce[",),
    "reduce": ("reduce[",),
    "all_gather": ("all_gather_into_tensor[",),
    "gather": ("gather[",),
    "scatter": ("scatter[",),
    "reduce_scatter": ("reduce_scatter_tensor[",),
    "all_to_all": ("all_to_all_single[",),
    "all_to_all_v": ("all_to_all_single[equal_splits-uneven-zero_splits-silent_rank-",),
}
#: The words of an id that can be true of such a call. A fault that needs any other, such as `strided`, is not
#: met.
_CIRCUMSTANCE = re.compile(
    r"n[1-9]\d*(x[1-9]\d*)*|root\d+|ranks[\d.]+|offset|async|huge|inexact|unbiased|ties|non_finite|same_bits|wraps"
)


def trusted(described: Capabilities, faults: Sequence[str], device_type: str) -> Capabilities:
    """Return the wrapper's declaration. ``faults`` are the known faults' expressions."""
    # A whole id says as much as its words do, and they can be matched one by one.
    faults = [re.sub(r"(\w+)\[([^\]]*)\]", _as_words, each) for each in faults]
    ops = {
        op: tuple(each for support in described.supports(op) for each in _narrowed(op, support, faults))
        for op in OPERATIONS
    }
    # Its tags can't be served from outside. On the CPU, relay carries those messages at no loss.
    has_tags = device_type == "cpu" and (described.tags or described.any_source)
    if has_tags:
        ops["transfer"] = ()
    is_relayed, is_ordered = not ops["transfer"], described.stream_ordered
    return Capabilities(
        ops=ops,
        supports_splitting=True,
        tags=is_relayed,
        any_source=is_relayed,
        # Only a wait that doesn't block the host leaves a thread that an abort can free.
        abort=described.abort and is_ordered,
        multi_host=described.multi_host,
        blocking_only=not (is_relayed or described.supports_coalescing or described.independent_p2p),
        stream_ordered=is_ordered,
        always_check=not is_ordered,
        device_stores=described.device_stores,
        device_computes=described.device_computes,
        ordered_launches=described.ordered_launches,
        raises_on_stream=described.raises_on_stream,
    )


def _narrowed(op: str, support: Support, faults: Sequence[str]) -> Iterator[Support]:
    dtypes_by_ops = defaultdict(list)
    for dtype in support.dtypes if op in _CASES else ():
        # The engine gives these to it as bytes or as real numbers.
        if dtype == "bool" or "complex" in dtype:
            continue
        candidates = (
            [each for each in support.reduce_ops if _is_exact(dtype, each)] if "reduce" in op else [""]
        )
        sound = tuple(each for each in candidates if not _meets_fault(op, f"{dtype}-{each}", faults))
        dtypes_by_ops[sound].append(dtype)
    for reduce_ops, dtypes in dtypes_by_ops.items():
        if reduce_ops:
            yield replace(support, dtypes=dtypes, reduce_ops=reduce_ops if "reduce" in op else ("sum",))


def _is_exact(dtype: str, reduce_op: str) -> bool:
    """torch promises neither that a NaN wins MIN and MAX, nor how a mean of integers is rounded."""
    return reduce_op not in ("premul_sum", *(("min", "max") if "float" in dtype else ("avg",)))


def _meets_fault(op: str, words: str, faults: Sequence[str]) -> bool:
    for fault in faults:
        circumstances = "-".join(filter(_CIRCUMSTANCE.fullmatch, re.findall(r"[\w.]+", fault)))
        ids = [f"{start}{words}-{others}]" for start in _CASES[op] for others in ("", circumstances)]
        if select(fault, ids, partial_words=False):
            return True
    return False


def _as_words(whole_id: re.Match[str]) -> str:
    return f"({' and '.join(filter(None, [whole_id[1], *whole_id[2].split('-')]))})"
