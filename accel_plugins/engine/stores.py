"""Ways to use torch's stores that never block a connection."""

from __future__ import annotations

import time
from collections.abc import Callable

from torch.distributed import DistError, PrefixStore, Store

#: The ranks of a large group that has long been waiting ask the store about this often, all together.
_POLLS_PER_SECOND = 4000


def poll(condition: Callable[[], bool], pollers: int, gives_up: Callable[[], bool]) -> bool:
    """Return whether the condition came true. ``Store.wait`` would hide Ctrl-C, and hold the connection.

    :param pollers: How many ranks may be asking at the same time.
    """
    pause, longest = max(0.0002, pollers / _POLLS_PER_SECOND / 10), max(0.05, pollers / _POLLS_PER_SECOND)
    while not condition():
        if gives_up():
            return False
        time.sleep(pause)
        pause = min(pause * 1.3, longest)
    return True


def missing_keys(store: Store, keys: list[str]) -> set[str]:
    """Find them by halving, which takes few questions when they are few."""
    if not keys or store.check(keys):
        return set()
    if len(keys) == 1:
        return set(keys)
    return missing_keys(store, keys[: len(keys) // 2]) | missing_keys(store, keys[len(keys) // 2 :])


def read_existing(store: Store, keys: list[str]) -> dict[str, bytes]:
    """Read the keys that exist, without waiting for the others."""
    missing = missing_keys(store, keys)
    existing = [key for key in keys if key not in missing]
    return dict(zip(existing, store.multi_get(existing), strict=True)) if existing else {}


def without_prefixes(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


def own_connection(store: Store) -> Store:
    """Return a store in which a wait holds up no other thread.

    Use few. torch looks up the name of each connection's address at both ends, and a ``TCPStore``'s server
    answers nobody until a slow resolver has.
    """
    try:
        return store.clone()  # type: ignore[attr-defined]
    except DistError:
        raise
    except (RuntimeError, AttributeError):  # one that is written in Python can't be cloned
        return store
