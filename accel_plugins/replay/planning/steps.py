"""Turns one rank's calls and waits into the steps that replay them."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

from accel_plugins.replay.calls import (
    EXCHANGES,
    IN_PLACE,
    ITEM_SIZES,
    P2P,
    UNBATCHED,
    Notes,
    RankTrace,
    TracedCall,
    Wait,
)

#: The most sends and receives that are taken for one batch when the trace doesn't mark its batches.
MAX_GUESSED_BATCH = 64
#: What a tensor costs apart from its elements, roughly.
_TENSOR_OVERHEAD = 1024


@dataclass(eq=False, slots=True)
class Launch:
    """Start one call, or a ``batch`` of sends and receives. Unless it is ``blocking``, a Finish follows."""

    calls: list[TracedCall]
    blocking: bool
    batch: bool

    @property
    def buffer_bytes(self) -> int:
        return sum(_buffer_bytes(call) for call in self.calls)

    def __str__(self) -> str:
        more = f" and {len(self.calls) - 1} more in its batch" if len(self.calls) > 1 else ""
        return f"{self.calls[0]} on {self.calls[0].group}{more}"


@dataclass(slots=True)
class Finish:
    """Wait for an earlier launch."""

    launch: Launch


Step = Launch | Finish


@dataclass
class Program:
    """One rank's steps, in order."""

    steps: list[Step]

    @cached_property
    def counts(self) -> dict[str, int]:
        return dict(
            Counter(call.op for step in self.steps if isinstance(step, Launch) for call in step.calls)
        )

    @cached_property
    def peak_bytes(self) -> int:
        peak = live = 0
        for step in self.steps:
            if isinstance(step, Finish):
                live -= step.launch.buffer_bytes
            else:
                peak = max(peak, live + step.buffer_bytes)
                live += 0 if step.blocking else step.buffer_bytes
        return peak


def to_steps(trace: RankTrace, blocking: bool, notes: Notes) -> list[Step]:
    """Return the steps that the trace holds. A launch that it shows no wait for gets no Finish."""
    calls = trace.calls
    waits_before = _pair_waits(trace.events, notes)
    wait_points = {waited: point for point, indices in waits_before.items() for waited in indices}
    steps: list[Step] = []
    unfinished: dict[int, Launch] = {}
    for index, call in enumerate(calls):
        last = steps[-1] if steps else None
        same_wait = wait_points.get(index) == wait_points.get(index - 1)
        if isinstance(last, Launch) and same_wait and _continues(last, call):
            last.calls.append(call)
        else:
            p2p = call.op in P2P
            launch = Launch(
                [call], not p2p and (blocking or bool(call.blocking)), p2p and call.batch != UNBATCHED
            )
            steps.append(launch)
            if not launch.blocking:
                unfinished[index] = launch
            if p2p and call.batch is None:
                notes.add("Sends and receives that are issued and waited for together are taken for a batch.")
        steps += [
            Finish(unfinished.pop(each)) for each in waits_before.get(index + 1, ()) if each in unfinished
        ]
    return steps


def _continues(launch: Launch, call: TracedCall) -> bool:
    first = launch.calls[0]
    if not launch.batch or call.op not in P2P or (call.group, call.batch) != (first.group, first.batch):
        return False
    return call.batch is not None or len(launch.calls) < MAX_GUESSED_BATCH


def _pair_waits(events: list[TracedCall | Wait], notes: Notes) -> dict[int, list[int]]:
    """Return the indices of the calls that are waited for, by the number of calls before that wait."""
    waits_before: dict[int, list[int]] = defaultdict(list)
    pending = _Pending()
    issued = 0
    for event in events:
        if isinstance(event, TracedCall):
            pending.add(issued, event)
            issued += 1
        else:
            waits_before[issued] += pending.take(event, notes)
    return waits_before


class _Pending:
    """The calls that nothing has waited for yet, under each key by which a wait may name them."""

    def __init__(self) -> None:
        self._unwaited: dict[int, None] = {}
        self._by_result: dict[int, int] = {}
        self._by_sequence: dict[tuple[int, bool], dict[object, list[int]]] = defaultdict(dict)

    def add(self, index: int, call: TracedCall) -> None:
        self._unwaited[index] = None
        if call.result is not None:
            self._by_result[call.result] = index
        if call.sequence is not None:
            self._by_sequence[call.sequence, call.op in P2P].setdefault(call.group.name, []).append(index)

    def take(self, wait: Wait, notes: Notes) -> list[int]:
        if wait.result is not None:
            found = [self._by_result.pop(wait.result)] if wait.result in self._by_result else []
        elif wait.sequence is not None:
            found = self._numbered(wait, wait.sequence, notes)
        else:
            notes.add(
                "A wait without a sequence number is taken to be for the latest call that has had none."
            )
            return [self._unwaited.popitem()[0]] if self._unwaited else []
        found = [index for index in found if index in self._unwaited]
        for index in found:
            del self._unwaited[index]
        return found

    def _numbered(self, wait: Wait, sequence: int, notes: Notes) -> list[int]:
        kinds = (False, True) if wait.p2p is None else (wait.p2p,)
        for by_group in filter(None, (self._by_sequence.get((sequence, p2p)) for p2p in kinds)):
            if wait.group_name is None and len(by_group) > 1:
                notes.add("A wait that names no group is taken to be for the latest call with its number.")
            if wait.group_name is None:
                return by_group.popitem()[1]
            if wait.group_name in by_group:
                return by_group.pop(wait.group_name)
        if not any((sequence, p2p) in self._by_sequence for p2p in kinds):
            notes.add("Waits for calls that were made before the trace began are dropped.")
        return []


def _buffer_bytes(call: TracedCall) -> int:
    assert call.sizes is not None and call.dtypes is not None
    ranks = len(call.group.members)
    overhead = _TENSOR_OVERHEAD * max(len(call.dtypes), 1) * (1 if call.op in IN_PLACE else ranks + 1)
    if call.op in IN_PLACE:
        return overhead + call.message_bytes
    if call.op in EXCHANGES:
        received = sum(call.received) * (ranks if len(call.received) == 1 else 1)
        return overhead + call.message_bytes + received * ITEM_SIZES[call.dtypes[0]]
    if len(call.sizes) > len(call.dtypes):
        return overhead + call.message_bytes + max(call.sizes) * ITEM_SIZES[call.dtypes[0]]
    return overhead + call.message_bytes + call.message_bytes // ranks
