"""Gathers a new group's ranks, and gives them a part of the store that nobody has used.

torch reuses a group's name after ``destroy_process_group``, and a restarted job may find the keys of the
last attempt. So each rank draws a ticket, and trusts only rank 0's answer to that very ticket.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Sequence

from torch.distributed import DistBackendError, PrefixStore, Store

from accel_plugins.engine.supervision.health import presence_key


class _RanksMissing(Exception):
    """Its one argument is the list of their group ranks."""


def meet(
    store: Store, rank: int, global_ranks: Sequence[int], timeout: float, label: str
) -> tuple[Store, str]:
    """Return a fresh store once all ranks are here, and a token that no other group has."""
    deadline, size = time.monotonic() + timeout, len(global_ranks)
    try:
        token = _host(store, size, deadline) if rank == 0 else _attend(store, rank, size, deadline)
    except _RanksMissing as missing:
        absent = [global_ranks[rank] for rank in missing.args[0]]
        message = f"{label}: init timed out after {timeout:g} s. Ranks that never arrived: {absent}."
        raise DistBackendError(message) from None
    return PrefixStore(token, store), token


def _host(store: Store, size: int, deadline: float) -> str:
    token = uuid.uuid4().hex
    fresh = PrefixStore(token, store)
    missing = list(range(1, size))

    def answer_tickets() -> bool:
        for rank in list(missing):
            if fresh.check([presence_key(rank)]):
                missing.remove(rank)
            elif key := _open_ticket(store, rank):
                store.set(key, token)
        return not missing

    if not _poll(answer_tickets, deadline):
        raise _RanksMissing(missing)
    fresh.set(presence_key(0), "0")  # last, so that it also says that everyone is here
    return token


def _attend(store: Store, rank: int, size: int, deadline: float) -> str:
    key = f"answer/{rank}/{store.add(f'ticket/{rank}', 1)}"
    if not _poll(lambda: store.check([key]), deadline):
        raise _RanksMissing([other for other in range(size) if not _open_ticket(store, other)])
    fresh = PrefixStore(token := store.get(key).decode(), store)
    fresh.set(presence_key(rank), "0")
    if not _poll(lambda: fresh.check([presence_key(0)]), deadline):
        raise _RanksMissing(
            [other for other in range(1, size) if not fresh.check([presence_key(other)])] or [0]
        )
    return token


def _open_ticket(store: Store, rank: int) -> str | None:
    """Return the key at which ``rank`` awaits an answer, if it does."""
    if not store.check([f"ticket/{rank}"]):
        return None
    key = f"answer/{rank}/{int(store.get(f'ticket/{rank}'))}"
    return None if store.check([key]) else key


def _poll(condition: Callable[[], bool], deadline: float) -> bool:
    # Store.wait would hide Ctrl-C, and keep every other thread away from the store.
    pause = 0.0002
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.3, 0.05)
    return True
