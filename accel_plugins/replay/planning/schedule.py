"""Simulates the ranks' steps, to find a deadlock, and safe places for the waits that a trace lacks."""

from __future__ import annotations

from collections import deque

from accel_plugins.replay.calls import Notes, TraceError
from accel_plugins.replay.planning.steps import Finish, Launch, Program, Step

#: How many launches without a traced wait a rank leaves running, unless that would deadlock.
MAX_UNWAITED = 8


class Deadlock(TraceError):
    """The ranks' waits form a circle."""


def complete(steps_by_rank: list[list[Step]], participants: list[int], notes: Notes) -> list[Program]:
    """Give every launch a Finish. One is only added where all ranks can have made the call."""
    absent = list(participants)
    ranks = [_Rank(steps, absent) for steps in steps_by_rank]
    running = ranks
    while running := [rank for rank in running if rank.upcoming]:
        moved = [rank.advance() for rank in running]
        if not any(moved) and not any(rank.advance(crowd=True) for rank in running):
            stuck = [f"  rank {n} waits for {rank.awaited}" for n, rank in enumerate(ranks) if rank.upcoming]
            raise Deadlock("\n".join(["the ranks would wait for each other for ever:", *stuck[:8]]))
    for rank in ranks:
        if rank.unwaited:
            notes.add(
                f"A call that the trace shows no wait for runs until {MAX_UNWAITED} more such calls have "
                "started, or to the end."
            )
        rank.done += map(Finish, rank.unwaited)
    return [Program(rank.done) for rank in ranks]


class _Rank:
    """One rank's progress. ``absent`` counts, for each match, the ranks that have not yet made the call."""

    def __init__(self, steps: list[Step], absent: list[int]) -> None:
        self.upcoming = deque(steps)
        self.done: list[Step] = []
        self.unwaited: deque[Launch] = deque()
        self.awaited: Launch | None = None
        self._absent = absent
        self._waited = {step.launch for step in steps if isinstance(step, Finish)}

    def advance(self, crowd: bool = False) -> bool:
        """Move on a little if that is possible, and say so. ``crowd`` lifts the limit on unwaited calls."""
        step = self.upcoming[0]
        if self.awaited is not None:
            if not self._can_end(self.awaited):
                return False
            self.awaited = None
        elif isinstance(step, Finish):
            self.awaited = step.launch
            return True
        elif len(self.unwaited) > MAX_UNWAITED and not crowd:
            if can_end := self._can_end(self.unwaited[0]):
                self.done.append(Finish(self.unwaited.popleft()))
            return can_end
        else:
            for call in step.calls:
                self._absent[call.match] -= 1
            if step.blocking:
                self.awaited = step
                return True
            if step not in self._waited:
                self.unwaited.append(step)
        self.done.append(self.upcoming.popleft())
        return True

    def _can_end(self, launch: Launch) -> bool:
        return not any(self._absent[call.match] for call in launch.calls)
