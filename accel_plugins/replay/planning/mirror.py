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
    if traced_size == 1:
        given, fix = "The job had one rank", "Replay it on one rank"
    else:
        given = f"Only 1 of the job's {traced_size} ranks has its {trace.kind} here"
        fix = f"Replay the {trace.kind}s of all {traced_size} ranks"
    if not trace.calls:
        raise TraceError(
            f"{trace.file}: none of its calls ({counts}) can be mirrored on {world_size} rank(s). "
            f"{given}. {fix}."
        )
    notes.add(f"{given}. Its symmetric collectives are mirrored on {world_size} rank(s).")
    if left_out:
        notes.add(f"Left out, as they can't be mirrored: {counts}. {fix} to keep them.")
    return left_out


def match(trace: RankTrace) -> list[int]:
    """Like ``agreement.match``. All ranks run the one program, so no call has to wait for another's."""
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
