"""Checks that the ranks' traces tell of the same job, and links the calls that belong together."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from itertools import zip_longest

from accel_plugins.replay.calls import (
    EXCHANGES,
    P2P,
    Notes,
    RankTrace,
    TracedCall,
    TracedGroup,
    TraceError,
    part,
    share,
)

_MOST_SHOWN = 5


def match(traces: list[RankTrace], notes: Notes) -> list[int]:
    """Set each call's ``match``, and return how many calls share each value of it."""
    collectives: dict[TracedGroup, dict[int, list[TracedCall]]] = defaultdict(lambda: defaultdict(list))
    mailboxes: dict[tuple[TracedGroup, int | None, int | None], _Mailbox] = defaultdict(_Mailbox)
    for rank, trace in enumerate(traces):
        for call in trace.calls:
            if call.op not in P2P:
                collectives[call.group][rank].append(call)
            elif call.op == "send":
                mailboxes[call.group, call.peer, call.tag].sends[call.group_rank].append(call)
            else:
                mailboxes[call.group, call.group_rank, call.tag].receives.append(call)
    matches: list[tuple[TracedCall, ...]] = []
    problems = []
    sources = [_collectives(group, calls) for group, calls in collectives.items()]
    for source in (*sources, *(mailbox.messages(notes) for mailbox in mailboxes.values())):
        try:
            matches += source
        except TraceError as problem:
            problems.append(f"  {problem}")
    if problems:
        more = [f"  and {len(problems) - _MOST_SHOWN} more"] * (len(problems) > _MOST_SHOWN)
        raise TraceError("\n".join(["the ranks' traces don't agree:", *problems[:_MOST_SHOWN], *more]))
    for number, calls in enumerate(matches):
        for call in calls:
            call.match = number
    return [len(calls) for calls in matches]


def _collectives(
    group: TracedGroup, calls_by_rank: dict[int, list[TracedCall]]
) -> Iterator[tuple[TracedCall, ...]]:
    members = group.members
    for number, calls in enumerate(zip_longest(*(calls_by_rank[rank] for rank in members)), 1):
        signatures = [_signature(call) for call in calls]
        if len(tally := Counter(signatures)) > 1:
            usual = signatures.index(tally.most_common(1)[0][0])
            odd = next(index for index, each in enumerate(signatures) if each != signatures[usual])
            sides = (f"rank {members[index]} {_describe(calls[index])}" for index in (usual, odd))
            raise TraceError(f"collective {number} on {group}: {', but '.join(sides)}.")
        if calls[0].op in EXCHANGES and _are_even(calls):
            for call in calls:
                call.even_everywhere = True
        elif calls[0].op in EXCHANGES and (problem := _choose_splits(calls) or _split_mismatch(calls)):
            raise TraceError(f"collective {number} on {group}, {calls[0].op}: {problem}.")
        yield calls


def _signature(call: TracedCall | None) -> object:
    return call and (call.op, call.op in EXCHANGES or call.sizes, call.dtypes, call.reduce_op, call.peer)


def _describe(call: TracedCall | None) -> str:
    return f"calls {call}" if call else "has no more calls"


def _are_even(calls: tuple[TracedCall, ...]) -> bool:
    share = calls[0].received[:1]
    return all(call.sizes == call.received == share for call in calls)


def _choose_splits(calls: tuple[TracedCall, ...]) -> str | None:
    """Where only totals were traced, give the calls splits that add up to them, or say why none can."""
    if not all(call.totals_only for call in calls):
        return None
    ranks = range(len(calls))
    sent = [sum(part(call.sizes or (), rank) for rank in ranks) for call in calls]
    awaited = [sum(part(call.received, rank) for rank in ranks) for call in calls]
    if sum(sent) != sum(awaited):
        return f"the ranks send {sum(sent)} elements in all, but expect {sum(awaited)}"
    rows = []
    for total in sent:
        rows.append(share(total, awaited))
        awaited = [count - given for count, given in zip(awaited, rows[-1], strict=True)]
    for call, row, column in zip(calls, rows, zip(*rows, strict=True), strict=True):
        call.sizes, call.received = row, column
    return None


def _split_mismatch(calls: tuple[TracedCall, ...]) -> str | None:
    members = calls[0].group.members
    for source, sender in enumerate(calls):
        for destination, receiver in enumerate(calls):
            sent, expected = part(sender.sizes or (), destination), part(receiver.received, source)
            if sent != expected:
                return (
                    f"rank {members[source]} sends {sent} elements to rank {members[destination]}, "
                    f"which expects {expected}"
                )
    return None


class _Mailbox:
    """The messages to one rank with one tag."""

    def __init__(self) -> None:
        self.sends: dict[int | None, deque[TracedCall]] = defaultdict(deque)
        self.receives: list[TracedCall] = []

    def messages(self, notes: Notes) -> Iterator[tuple[TracedCall, ...]]:
        unclaimed = Counter({source: len(sends) for source, sends in self.sends.items()})
        unclaimed.subtract(receive.peer for receive in self.receives)
        for number, receive in enumerate(self.receives, 1):
            if receive.peer is None:
                receive.peer = self._likely_source(receive, unclaimed)
                unclaimed[receive.peer] -= 1
                notes.add(
                    "A receive from any source is replayed as one from a rank that sent such a message."
                )
            members = receive.group.members
            place = f"receive {number} of rank {members[receive.group_rank or 0]} on {receive.group}"
            if not self.sends[receive.peer]:
                raise TraceError(f"{place}: {receive} has no matching send.")
            send = self.sends[receive.peer].popleft()
            if _contents(send) != _contents(receive):
                raise TraceError(f"{place}: {receive} meets {send} of rank {members[receive.peer or 0]}.")
            yield send, receive
        for send in (sends[0] for sends in self.sends.values() if sends):
            sender = send.group.members[send.group_rank or 0]
            raise TraceError(f"rank {sender} on {send.group}: {send} has no matching receive.")

    def _likely_source(self, receive: TracedCall, unclaimed: Counter[int | None]) -> int | None:
        for source, count in unclaimed.most_common():
            if count > 0 and _contents(self.sends[source][0]) == _contents(receive):
                return source
        return None


def _contents(call: TracedCall) -> object:
    return call.sizes, call.dtypes
