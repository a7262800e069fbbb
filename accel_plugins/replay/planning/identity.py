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
            trace.rank = _rank_from_listed_groups(trace)
    _use_unlisted_groups(traces)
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
                f"{first.file} and {second.file} are both traces of rank {first.rank}. Move one of them "
                "away, or name just one to have it mirrored."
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
            f"the job had {size} ranks, and the {traces[0].kind}s of ranks {abridged(missing)} are missing. "
            "Add them, or give a single file to have it mirrored."
        )
    return size


def _rank_from_listed_groups(trace: RankTrace) -> int | None:
    for call in trace.calls:
        listed = trace.groups.get(call.group.name or "", call.group)
        ranks = call.group.ranks or listed.ranks or ()
        if call.group_rank is not None and call.group_rank < len(ranks):
            return ranks[call.group_rank]
    return None


def _use_unlisted_groups(traces: list[RankTrace]) -> None:
    """Take each unknown rank to be the trace's highest group rank, as it is if the default group was used."""
    unknown = [trace for trace in traces if trace.rank is None]
    for trace in unknown:
        calls = (
            call
            for call in trace.calls
            if trace.world_size is None or call.group.size in (None, trace.world_size)
        )
        group_ranks = (call.group_rank for call in calls if call.group_rank is not None)
        trace.rank = max((rank for rank in group_ranks if rank < MAX_RANKS), default=None)
    # In a job that used only subgroups those repeat. If the names tell the ranks apart, they decide.
    labels = {rank for trace in traces for rank in _labelled_rank(trace)}
    if len({trace.rank for trace in traces}) < len(labels) == len(traces):
        for trace in unknown:
            trace.rank = None


def _ranks_from_names(traces: list[RankTrace]) -> list[int] | None:
    """Find the place in the names that holds a different, small enough number for each file."""
    limit = max(len(traces), *(trace.world_size or 0 for trace in traces))
    labelled = [_labelled_rank(trace) for trace in traces]
    numbers = [_numbers_then_name(trace)[0] for trace in traces]
    columns = [*zip(*labelled, strict=False), *zip(*map(reversed, numbers), strict=False)]
    return next((list(each) for each in columns if len(set(each)) == len(traces) and max(each) < limit), None)


def _labelled_rank(trace: RankTrace) -> list[int]:
    """Return the number after the last "rank" in the file's name, if there is one."""
    return [int(number) for number in _RANK_IN_NAME.findall(trace.file)[-1:]]


def _numbers_then_name(trace: RankTrace) -> tuple[list[int], str]:
    return [int(number) for number in _NUMBER.findall(trace.file)], trace.file
