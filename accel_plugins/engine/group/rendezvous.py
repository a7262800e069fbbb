"""Gathers a new group's ranks, and gives them a part of the store that nobody has used.

torch reuses a group's name after ``destroy_process_group``, and a restarted job may find the keys of the
last attempt. So each rank draws a numbered ticket, and trusts only an invitation that rank 0 wrote after
that. Once all are here, rank 0 deletes both keys. No rank's number of store operations grows with the group.
"""

from __future__ import annotations

import contextlib
import json
import time
import uuid
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch.distributed import DistBackendError, PrefixStore, Store

from accel_plugins.engine.stores import AllGather, missing_keys, poll

#: A guest that has waited this long says so, for the error of a rank that times out.
_QUIET_SECONDS = 1.0


class Meeting(NamedTuple):
    """A fresh store, a token that no other group has, and each group rank's note."""

    store: Store
    token: str
    notes: list[str]


class RanksAbsent(DistBackendError):
    """A group's start timed out. ``ranks`` holds the group ranks that never arrived."""

    def __init__(self, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class _Invitation(NamedTuple):
    """Rank 0's answer to every ticket up to ``last_ticket``."""

    last_ticket: int = 0
    size: int = 0
    token: str = ""


def meet(
    store: Store,
    rank: int,
    global_ranks: Sequence[int],
    timeout: float,
    label: str,
    note: str = "",
    is_called_off: Callable[[], bool] = lambda: False,
) -> Meeting:
    """Return once all ranks are here, each with a short ``note`` for the others.

    :raises RanksAbsent: After ``timeout`` seconds, or once ``is_called_off`` says so.
    """
    end, size = time.monotonic() + timeout, len(global_ranks)
    quiet_until = time.monotonic() + min(_QUIET_SECONDS, timeout / 4)

    def gives_up() -> bool:
        return is_called_off() or time.monotonic() > end

    outcome = (
        _host(store, size, note, gives_up)
        if rank == 0
        else _attend(store, rank, size, note, gives_up, quiet_until)
    )
    if isinstance(outcome, Meeting):
        return outcome
    absent = [global_ranks[rank] for rank in outcome]
    message = f"{label}: init timed out after {timeout:g} s. Ranks that never arrived: {absent}."
    raise RanksAbsent(message, outcome)


def _host(store: Store, size: int, note: str, gives_up: Callable[[], bool]) -> Meeting | list[int]:
    """Return the meeting, or else the absent ranks."""
    token, answered = uuid.uuid4().hex, 0
    everyone = AllGather(fresh := PrefixStore(token, store), range(size))

    def invite() -> bool:
        nonlocal answered
        if (drawn := store.add("tickets", 0)) != answered:
            store.set("invitation", json.dumps(_Invitation(answered := drawn, size, token)))
        return everyone.count() >= size - 1 and everyone.absent() == [0]

    if size > 1 and not poll(invite, 1, gives_up) and (absent := everyone.absent()[1:]):
        return absent
    with contextlib.suppress(RuntimeError):  # not every store can delete
        for key in ("invitation", "tickets") * (size > 1):  # in this order, or a new ticket could match
            store.delete_key(key)
    everyone.arrive(0, note)
    notes = everyone.wait(gives_up)
    return Meeting(fresh, token, notes) if notes else [0]


def _attend(
    store: Store, rank: int, size: int, note: str, gives_up: Callable[[], bool], quiet_until: float
) -> Meeting | list[int]:
    """Return the meeting, or else the absent ranks."""
    ticket, invitation = store.add("tickets", 1), _Invitation()

    def is_invited() -> bool:
        nonlocal invitation
        if text := store.compare_set("invitation", "", ""):  # `get` would wait for one that was just deleted
            invitation = _Invitation(*json.loads(text))
        if invitation.last_ticket < ticket or invitation.size != size:
            return False
        # Rank 0 may still be hosting a meeting that this rank has given up.
        return not AllGather(PrefixStore(invitation.token, store), [rank]).has_arrived(rank)

    def is_invited_at_last() -> bool:
        nonlocal ticket
        if store.add("tickets", 0) < ticket:  # an earlier meeting has ended since, and deleted them
            ticket = store.add("tickets", 1)
            store.set(_ticket_key(rank), str(ticket))
        return is_invited()

    if not poll(is_invited, size, lambda: gives_up() or time.monotonic() > quiet_until):
        store.set(_ticket_key(rank), str(ticket))
        if not poll(is_invited_at_last, size, gives_up):
            return _not_waiting(store, rank, size, min(invitation.last_ticket, ticket - 1))
        store.set(_ticket_key(rank), "0")
    everyone = AllGather(fresh := PrefixStore(invitation.token, store), range(size))
    everyone.arrive(rank, note)
    if notes := everyone.wait(gives_up):
        return Meeting(fresh, invitation.token, notes)
    return everyone.absent()[1:] or [0]


def _ticket_key(rank: int) -> str:
    return f"ticket/{rank}"


def _not_waiting(store: Store, rank: int, size: int, last_answered: int) -> list[int]:
    """Return the ranks that hold no open ticket. Rank 0 never does."""
    missing = missing_keys(store, [*map(_ticket_key, range(1, size))])
    holders = [other for other in range(1, size) if _ticket_key(other) not in missing]
    tickets = store.multi_get([_ticket_key(holder) for holder in holders])
    waiting = {holder for holder, ticket in zip(holders, tickets, strict=True) if int(ticket) > last_answered}
    return [other for other in range(size) if other not in waiting and other != rank]
