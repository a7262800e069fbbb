"""Lets one rank's trace stand in for all the ranks of its job."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from accel_plugins.replay.calls import P2P, Notes, RankTrace, TracedCall, TracedGroup, TraceError, Wait


def keep_symmetric(trace: RankTrace, traced_size: int, world_size: int, notes: Notes) -> Counter[str]:
    """Drop the calls that other ranks can't have made just so, and return their counts."""
    kept: list[TracedCall | Wait] = []
    left_out: Counter[str] = Counter()
    for event in trace.events:
        if isinstance(event, TracedCall) and event.group.size == traced_size != world_size:
            event.group = TracedGroup(event.group.name, world_size, range(world_size))
            event.peer = event.peer and event.peer % world_size
        if isinstance(event, Wait) or (_is_symmetric(event) and _tiles(event.group, world_size)):
            kept.append(event)
        else:
            left_out[event.op] += 1
    trace.events = kept
    counts = ", ".join(f"{count} {op}" for op, count in left_out.items())
    if not trace.calls:
        raise TraceError(
            f"{trace.file} is one of {traced_size} ranks' traces, and none of its calls ({counts}) can be "
            f"mirrored on {world_size}. Give the traces of all ranks."
        )
    notes.add(
        f"Only 1 of the job's {traced_size} ranks was given. Its symmetric collectives are mirrored on "
        f"{world_size} rank(s)."
    )
    if left_out:
        notes.add(f"Left out, as they can't be mirrored: {counts}. Give all ranks' traces to replay them.")
    return left_out


def match(trace: RankTrace) -> list[int]:
    """Like ``agreement.match``. Every rank is at the same call, so each needs only itself."""
    calls = trace.calls
    for number, call in enumerate(calls):
        call.match, call.even_everywhere = number, True
    return [1] * len(calls)


def images(group: TracedGroup, world_size: int) -> list[Sequence[int]]:
    """Return the groups of this one's shape that cover the world, as along one dimension of a mesh."""
    stride, span = _shape(group)
    blocks = range(0, world_size, span)
    return [range(block + offset, block + span, stride) for block in blocks for offset in range(stride)]


def _is_symmetric(call: TracedCall) -> bool:
    even = call.is_coalesced or len(call.sizes or ()) <= 1
    return call.op not in P2P and even and call.received in ((), call.sizes)


def _tiles(group: TracedGroup, world_size: int) -> bool:
    return isinstance(group.ranks, range) and world_size % _shape(group)[1] == 0


def _shape(group: TracedGroup) -> tuple[int, int]:
    ranks = group.members
    stride = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    return stride, stride * len(ranks)
