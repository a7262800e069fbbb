"""Which algorithm suits a call. ``whole`` is its largest buffer, which holds one share for each rank."""

from __future__ import annotations

import torch

from accel_plugins.engine.planning.algorithms.links import fitting
from accel_plugins.engine.planning.algorithms.movement import longest_to_deal

#: Up to this many bytes, the number of steps costs more than the volume.
SMALL_BYTES = 64 << 10
#: In a group up to this size, a rank can talk to all others in one step.
FEW_RANKS = 8
#: Bruck's all-to-all sends a share several times, which pays up to this size.
_TINY_BYTES = 1 << 10

DESCRIPTIONS = {
    "dissemination": "Each step doubles the number of ranks that are known to be here.",
    "direct": "Each share goes straight to the rank that needs it.",
    "tree": "The data goes along a binomial tree.",
    "bruck": "In Bruck's algorithm, each step reaches a rank twice or half as far away.",
    "doubling": "Ranks swap their totals in pairs, and each step doubles the ranks in a total.",
    "halving": "The data is halved until each rank has one share, and then put together.",
    "ring": "Each rank sends only to the next.",
    "gathered": "All values are gathered, and reduced locally.",
}
#: These send results over some of the ranks.
SEND_PARTIAL_RESULTS = ("tree", "doubling", "halving", "ring")

_SMALL = f"Up to {SMALL_BYTES >> 10} KiB, the number of steps costs more than the volume."
_MEDIUM = "In a group of this size, that takes far fewer messages than one for each peer."
_LARGE = "At this size, each byte should cross the wire as few times as it can."
_FEW = "With so few ranks, no other way saves enough messages."

#: An algorithm's name, and the reason for it.
Choice = tuple[str, str]


def for_movement(op: str, size: int, whole: int, dtype: torch.dtype) -> Choice:
    """:param whole: In elements."""
    nbytes = whole * dtype.itemsize
    logarithmic = "bruck" if op.startswith("all_") else "tree"
    # In smaller groups the logarithmic algorithm saves too few messages to pay for its steps or copies.
    if size < {"broadcast": 3, "all_to_all": 8}.get(op, 4):
        return "tree" if op == "broadcast" else "direct", _FEW
    if nbytes <= SMALL_BYTES:
        return logarithmic, _SMALL
    if size > FEW_RANKS:
        if op == "all_gather" or (op == "all_to_all" and _has_tiny_shares(size, whole, dtype)):
            return "bruck", _MEDIUM
        if op != "all_to_all" and nbytes <= SMALL_BYTES * size:
            return "halving" if op == "broadcast" else "tree", _MEDIUM
    return "direct", _LARGE


def for_reduction(op: str, size: int, whole: int, dtype: torch.dtype, wide: torch.dtype | None) -> Choice:
    """:param wide: The dtype of partial results, if there is one."""
    nbytes = whole * dtype.itemsize
    if size <= FEW_RANKS or wide is None:
        if op == "reduce_scatter" and size <= 3:
            return "direct", _FEW
        if nbytes * size <= SMALL_BYTES:
            return "gathered", _SMALL
        if size > FEW_RANKS and _has_tiny_shares(size, whole, dtype):
            return "bruck", _MEDIUM
        return "direct", _LARGE
    if nbytes <= SMALL_BYTES:
        return {"all_reduce": "doubling", "reduce": "tree", "reduce_scatter": "halving"}[op], _SMALL
    if op == "reduce_scatter":
        # Each further block would cost a copy for each rank, which is little less than a message.
        halves = whole // size <= fitting(wide, size) and (wide is dtype or nbytes <= SMALL_BYTES * size)
    else:
        # Halving sends the fewest bytes too, unless they must be widened or sent up a tree.
        halves = nbytes <= SMALL_BYTES * size or (op == "all_reduce" and wide is dtype)
    return ("halving", _MEDIUM) if halves else ("direct", _LARGE)


def _has_tiny_shares(size: int, whole: int, dtype: torch.dtype) -> bool:
    return whole <= size * min(_TINY_BYTES // dtype.itemsize, longest_to_deal(dtype, size))
