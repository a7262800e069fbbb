"""Works out which rank wrote each file, and how many ranks the job had."""

from __future__ import annotations

import re
from itertools import pairwise

from accel_plugins.replay.calls import MAX_RANKS, Notes, RankTrace, TraceError, abridged

_NUMBER = re.compile(r"\d{1,18}")
_RANK_IN_NAME = re.compile(r"rank[-_=. ]?(\d{1,6})", re.IGNORECASE)


def in_rank_order(traces: list[RankTrace], notes: Notes) -> list[RankTrace]:
    """Give each trace its rank: from its content if it can be, and otherwise from the files' names."""
    for trace in traces:
        if trace.rank is None:
            trace.rank = _rank_from_calls(trace)
    if unknown := [trace for trace in traces if trace.rank is None]:
        named = _ranks_from_names(traces)
        if named and all(trace.rank in (None, rank) for trace, rank in zip(traces, named, strict=True)):
            for trace, rank in zip(traces, named, strict=True):
                trace.rank = rank
            notes.add("Where a trace doesn't say which rank wrote it, the number in its name is used.")
        else:
            free = sorted(set(range(len(traces))) - {trace.rank for trace in traces})
            for trace, rank in zip(sorted(unknown, key=_numbers_then_name), free, strict=False):
                trace.rank = rank
            notes.add("Where a trace doesn't say which rank wrote it, ranks follow the order of the names.")
    traces = sorted(traces, key=lambda trace: trace.rank or 0)
    for first, second in pairwise(traces):
        if first.rank == second.rank:
            raise TraceError(
                f"{first.file} and {second.file} are both traces of rank {first.rank}. Give one file for "
                "each rank, or a single file to have it mirrored."
            )
    return traces


def world_size(traces: list[RankTrace], requested: int | None, notes: Notes) -> int:
    """Return the job's size, given either one trace or those of all its ranks."""
    stated = {trace.world_size: trace.file for trace in traces if trace.world_size}
    if len(stated) > 1:
        sizes = " and ".join(f"{file} has {size} ranks" for size, file in stated.items())
        raise TraceError(f"the traces are of different jobs: {sizes}.")
    groups = {trace.groups.get(call.group.name or "", call.group) for trace in traces for call in trace.calls}
    seen = [max(group.ranks) + 1 if group.ranks else group.size or 0 for group in groups]
    ranks = {trace.rank or 0 for trace in traces}
    size = next(iter(stated), None) or max(*seen, max(ranks) + 1)
    if not stated and len(traces) == 1 and not any(seen):
        size = max(size, requested or 2)
    if not stated:
        notes.add(f"The traces don't state the job's size. It is taken to be {size}.")
    if max(ranks) >= size:
        raise TraceError(f"{traces[-1].file} seems to be of rank {max(ranks)}, but the job had {size} ranks.")
    if 1 < len(traces) < size:
        missing = [rank for rank in range(size) if rank not in ranks]
        raise TraceError(
            f"the job had {size} ranks, and the traces of ranks {abridged(missing)} are missing. Add them, "
            "or give a single file to have it mirrored."
        )
    return size


def _rank_from_calls(trace: RankTrace) -> int | None:
    in_unlisted_groups = []
    for call in trace.calls:
        if call.group_rank is None:
            continue
        listed = trace.groups.get(call.group.name or "", call.group)
        if (ranks := call.group.ranks or listed.ranks) and call.group_rank < len(ranks):
            return ranks[call.group_rank]
        if call.group.size in (None, trace.world_size) or trace.world_size is None:
            in_unlisted_groups.append(call.group_rank)
    # A rank is never higher in a subgroup than in the world.
    return max((rank for rank in in_unlisted_groups if rank < MAX_RANKS), default=None)


def _ranks_from_names(traces: list[RankTrace]) -> list[int] | None:
    """Find the place in the names that holds a different, small enough number for each file."""
    limit = max(len(traces), *(trace.world_size or 0 for trace in traces))
    labelled = [[int(number) for number in _RANK_IN_NAME.findall(trace.file)[-1:]] for trace in traces]
    numbers = [_numbers_then_name(trace)[0] for trace in traces]
    columns = [*zip(*labelled, strict=False), *zip(*map(reversed, numbers), strict=False)]
    return next((list(each) for each in columns if len(set(each)) == len(traces) and max(each) < limit), None)


def _numbers_then_name(trace: RankTrace) -> tuple[list[int], str]:
    return [int(number) for number in _NUMBER.findall(trace.file)], trace.file
