"""Gives every call a group whose members are known, and checks that the call fits it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from accel_plugins.replay import advice
from accel_plugins.replay.calls import (
    EXCHANGES,
    P2P,
    MissingDetail,
    Notes,
    RankTrace,
    TracedCall,
    TracedGroup,
    TraceError,
    compact,
    require_one_each,
    share,
)

DEFAULT_GROUP = "0"


def resolve(traces: list[RankTrace], world_size: int, notes: Notes) -> None:
    users: dict[str | int | None, dict[int, None]] = defaultdict(dict)
    for trace in traces:
        for call in trace.calls:
            users[call.group.name][trace.rank or 0] = None
    for trace in traces:
        resolver = _Resolver(trace, world_size, users, notes, is_alone=len(traces) == 1)
        for number, call in enumerate(trace.calls, 1):
            try:
                _fit(call, *resolver.find(call.group), trace.rank or 0)
                # A single file is mirrored without its sends, so there the peer doesn't matter.
                if call.op == "send" and call.peer is None and (len(traces) > 1 or world_size == 1):
                    _assume_peer(call, notes)
            except TraceError as error:
                fix = f" {advice.for_detail(trace)}" if isinstance(error, MissingDetail) else ""
                raise TraceError(f"{trace.file}, call {number} ({call.op}): {error}{fix}") from None


class _Resolver:
    """Finds the members of one trace's groups. ``users`` has the ranks that use each group's name."""

    def __init__(
        self,
        trace: RankTrace,
        world_size: int,
        users: dict[str | int | None, dict[int, None]],
        notes: Notes,
        is_alone: bool,
    ) -> None:
        self._is_alone = is_alone
        self._trace, self._world_size, self._users, self._notes = trace, world_size, users, notes
        self._found: dict[TracedGroup, tuple[TracedGroup, Sequence[int]]] = {}
        self._addresses: dict[int, str] = {}

    def find(self, recorded: TracedGroup) -> tuple[TracedGroup, Sequence[int]]:
        """Return the group with its ranks in ascending order, and the order that they had."""
        if recorded not in self._found:
            name, ranks = self._identify(recorded)
            ascending = ranks if isinstance(ranks, range) else compact(sorted(ranks))
            group = TracedGroup(name, len(ranks), ascending)
            if ascending[-1] >= self._world_size or self._trace.rank not in ranks:
                raise TraceError(f"rank {self._trace.rank} of {self._world_size} can't have used {group}.")
            if ascending != ranks:
                self._notes.add("Groups whose ranks were not in ascending order are replayed in that order.")
            self._found[recorded] = group, ranks
        return self._found[recorded]

    def _identify(self, recorded: TracedGroup) -> tuple[str, Sequence[int]]:
        name, size = recorded.name, recorded.size
        everyone = range(self._world_size)
        if recorded.ranks:
            return str(name or (DEFAULT_GROUP if recorded.ranks == everyone else "unnamed")), recorded.ranks
        if name is None:
            return self._guess(size)
        if (listed := self._trace.groups.get(name)) and listed.ranks and size in (None, listed.size):
            return str(listed.name), listed.ranks
        if isinstance(name, int):  # Addresses differ between ranks, but the order of first use doesn't.
            name = self._addresses.setdefault(name, str(len(self._addresses)))
        elif size == len(self._users[name]) < self._world_size:
            self._notes.add("A group whose members aren't listed is taken to be the ranks that use it.")
            return name, compact(list(self._users[name]))
        if size not in (None, self._world_size):
            raise TraceError(f"the trace doesn't say which {size} ranks are in its group {name!r}.")
        if size is None:
            self._notes.add("A group whose members aren't listed is taken to hold every rank.")
        return name, everyone

    def _guess(self, size: int | None) -> tuple[str, Sequence[int]]:
        """Choose a group for a record that names none, by the size that its tensors imply."""
        mine = {
            group.ranks: str(group.name)
            for group in reversed(self._trace.groups.values())
            if group.ranks and self._trace.rank in group.ranks
        }
        if size in (None, self._world_size):
            if len(set(self._trace.groups.values())) != 1:
                self._notes.add(
                    "Calls whose group the trace doesn't name are taken to be on the default group. Did the "
                    f"job use others? {advice.for_groups(self._trace)}"
                )
            return DEFAULT_GROUP, range(self._world_size)
        candidates = [(name, ranks) for ranks, name in mine.items() if len(ranks) == size]
        if not candidates and self._is_alone and size and self._world_size % size == 0:
            self._notes.add("A group of which only the size is known is taken to be of consecutive ranks.")
            first = (self._trace.rank or 0) // size * size
            return f"unnamed of {size}", range(first, first + size)
        if len(candidates) != 1:
            raise TraceError(
                f"the trace doesn't say which group of {size} ranks it ran on. "
                + advice.for_groups(self._trace)
            )
        return candidates[0]


def _fit(call: TracedCall, group: TracedGroup, recorded_order: Sequence[int], rank: int) -> None:
    members = group.members
    if call.group_rank not in (None, recorded_order.index(rank)):
        raise TraceError(f"it has the group rank {call.group_rank}, which rank {rank} hasn't in {group}.")
    if call.peer is not None and call.peer >= len(members):
        raise TraceError(f"its {'peer' if call.op in P2P else 'root'} {call.peer} is outside {group}.")
    call.group, call.group_rank = group, members.index(rank)
    if call.peer is not None:
        call.peer = members.index(recorded_order[call.peer])
    assert call.sizes is not None
    if call.totals_only and call.op in EXCHANGES:
        evenly = [1] * len(members)
        call.sizes, call.received = share(sum(call.sizes), evenly), share(sum(call.received), evenly)
    elif call.totals_only:
        call.sizes = tuple(_split_total((total,), len(members))[0] for total in call.sizes)
    if call.op in EXCHANGES:
        call.sizes = _parts(_split_total(call.sizes, len(members)), recorded_order)
        call.received = _parts(_split_total(call.received, len(members)), recorded_order)
    elif call.op in ("all_gather", "reduce_scatter"):
        call.sizes = _parts(call.sizes, recorded_order)
    tensors = len(call.sizes) if call.is_coalesced else int(call.op != "barrier")
    uneven = call.op in (*EXCHANGES, "all_gather", "reduce_scatter")
    if (call.dtypes is not None and len(call.dtypes) != tensors) or (
        len(call.sizes) != tensors and not uneven
    ):
        raise TraceError("its sizes and its dtypes don't go together.")


def _assume_peer(send: TracedCall, notes: Notes) -> None:
    size = len(send.group.members)
    if size > 2:
        raise MissingDetail("the trace doesn't say where it sent to.")
    send.peer = ((send.group_rank or 0) + 1) % size
    notes.add("A send whose peer the trace doesn't hold is taken to go to the other rank of its group.")


def _split_total(sizes: tuple[int, ...], group_size: int) -> tuple[int, ...]:
    if len(sizes) != 1:
        return sizes
    if sizes[0] % group_size:
        raise TraceError(f"it has no splits, and {sizes[0]} elements don't divide among {group_size} ranks.")
    return (sizes[0] // group_size,)


def _parts(sizes: tuple[int, ...], recorded_order: Sequence[int]) -> tuple[int, ...]:
    """Return one size if all are equal, and otherwise each rank's in ascending order of ranks."""
    if len(sizes) != 1:
        require_one_each(sizes, len(recorded_order))
    if len(set(sizes)) == 1:
        return sizes[:1]
    return tuple(size for _, size in sorted(zip(recorded_order, sizes, strict=True)))
