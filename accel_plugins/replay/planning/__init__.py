"""Turns the ranks' traces into programs that are known to agree, to end, and to fit in memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from accel_plugins.replay.calls import (
    EXCHANGES,
    P2P,
    REDUCTIONS,
    ROOTED,
    Notes,
    RankTrace,
    TracedCall,
    TracedGroup,
    TraceError,
)
from accel_plugins.replay.planning import agreement, groups, identity, mirror, schedule
from accel_plugins.replay.planning.steps import Program, to_steps
from accel_plugins.support.units import format_size


@dataclass(kw_only=True)
class ReplayPlan:
    """What each rank is to do.

    :param programs: One for each rank; or just one, if it is ``mirrored`` on all.
    :param groups: The process groups to make for each group of the trace: itself, or its mirror images.
    :param left_out: The calls that couldn't be mirrored, by operation.
    """

    world_size: int
    traces: list[str]
    programs: list[Program]
    groups: dict[TracedGroup, list[Sequence[int]]]
    mirrored: bool
    left_out: dict[str, int]
    assumptions: list[str]

    def program(self, rank: int) -> Program:
        return self.programs[0 if self.mirrored else rank]

    @property
    def memory(self) -> int:
        """The bytes of buffers that all ranks together need at least."""
        return sum(self.program(rank).peak_bytes for rank in range(self.world_size))

    def require_memory_within(self, limit: int) -> None:
        if self.memory > limit:
            raise TraceError(
                f"the replay needs {format_size(self.memory)} of memory over its {self.world_size} rank(s), "
                f"past the limit of {format_size(limit)}. If the machine has room, pass --max-memory "
                f"{-(-self.memory >> 20)}M."
            )


@dataclass(kw_only=True)
class Job:
    """The traces in rank order, with every group known and every gap filled."""

    traces: list[RankTrace]
    world_size: int
    mirrored: bool
    left_out: Counter[str]
    notes: Notes

    def calls(self) -> Iterator[TracedCall]:
        return (call for trace in self.traces for call in trace.calls)

    def drop_tags(self) -> None:
        for call in self.calls():
            call.tag = call.tag and 0
        self.notes.add(
            "The backend has no tags, so messages are matched in the order in which they were sent."
        )


def assemble(traces: list[RankTrace], world_size: int | None = None) -> Job:
    """Make one job of the traces, in place.

    :param world_size: The ranks to run on. Only a mirrored trace can run on another number than its own.
    """
    notes = Notes()
    for trace in traces:
        for remark in trace.notes.remarks():
            notes.add(remark)
    traces = identity.in_rank_order(traces, notes)
    traced_size = identity.world_size(traces, world_size, notes)
    world_size = world_size or traced_size
    mirrored = len(traces) == 1 and max(traced_size, world_size) > 1
    if not mirrored and world_size != traced_size:
        raise TraceError(
            f"the traces are of {traced_size} rank(s), but {world_size} were asked for. Start {traced_size}, "
            "or give one rank's file to have it mirrored."
        )
    groups.resolve(traces, traced_size, notes)
    left_out: Counter[str] = Counter()
    if mirrored:
        left_out = mirror.keep_symmetric(traces[0], traced_size, world_size, notes)
    job = Job(traces=traces, world_size=world_size, mirrored=mirrored, left_out=left_out, notes=notes)
    for call in job.calls():
        _assume_the_rest(call, notes)
    return job


def make_plan(job: Job, blocking: bool = False) -> ReplayPlan:
    """Plan a replay, in which each collective is waited for at once if ``blocking``, or else as traced."""
    notes = job.notes
    try:
        participants = mirror.match(job.traces[0]) if job.mirrored else agreement.match(job.traces, notes)
        steps = [to_steps(trace, blocking, notes) for trace in job.traces]
        programs = schedule.complete(steps, participants, notes)
    except TraceError as error:
        fix = ["Try without --blocking."] * (blocking and isinstance(error, schedule.Deadlock))
        assumed = [f"Assumed: {remark}" for remark in notes.remarks()]
        raise TraceError("\n".join([str(error), *fix, *assumed])) from None
    return ReplayPlan(
        world_size=job.world_size,
        traces=[trace.file for trace in job.traces],
        programs=programs,
        groups={
            group: mirror.images(group, job.world_size) if job.mirrored else [group.members]
            for group in dict.fromkeys(call.group for call in job.calls())
        },
        mirrored=job.mirrored,
        left_out=dict(job.left_out),
        assumptions=notes.remarks(),
    )


def _assume_the_rest(call: TracedCall, notes: Notes) -> None:
    assert call.sizes is not None
    if call.dtypes is None:
        call.dtypes = ("float32",) * (len(call.sizes) if call.is_coalesced else 1)
        notes.add("Where the trace holds no dtype, float32 is assumed.")
    if call.totals_only and call.op in EXCHANGES:
        notes.add("Where the trace holds no splits, an all-to-all is split as evenly as its buffers allow.")
    if call.op in REDUCTIONS and call.reduce_op is None:
        call.reduce_op = "sum"
        notes.add("Where the trace holds no reduce op, SUM is assumed.")
    if call.reduce_op == "premul_sum":
        call.reduce_op = "sum"
        notes.add("PREMUL_SUM is replayed as SUM: the trace doesn't hold its factor.")
    if call.op in ROOTED and call.peer is None:
        call.peer = 0
        notes.add("Where the trace holds no root, the group's first rank is assumed.")
    if call.op in P2P and call.tag is None:
        call.tag = 0
        notes.add("Where the trace holds no tag, 0 is assumed.")
