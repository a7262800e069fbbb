"""Ways to use torch's stores that never block a connection."""

from __future__ import annotations

import json
import time
import zlib
from collections.abc import Callable, Sequence

from torch.distributed import DistError, FileStore, HashStore, PrefixStore, Store, TCPStore

from accel_plugins.api.errors import SetupError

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


class AllGather:
    """The one way to wait for all ranks, each of which brings a note. It takes each rank a few requests.

    :param store: Shared by these ranks, and used for nothing else.
    """

    def __init__(self, store: Store, ranks: Sequence[int]) -> None:
        self._store, self._keys = store, {rank: f"note/{rank}" for rank in ranks}

    def arrive(self, rank: int, note: str = "") -> None:
        store, keys = self._store, [*self._keys.values()]
        store.set(self._keys[rank], note)
        if store.add("arrived", 1) >= len(keys) and store.check(keys):
            # The last joins the notes for all, and many are alike.
            notes = [each.decode() for each in store.multi_get(keys)]
            store.set("notes", zlib.compress(json.dumps(notes).encode()))  # type: ignore[arg-type]

    def has_arrived(self, rank: int) -> bool:
        return self._store.check([self._keys[rank]])

    def count(self) -> int:
        return self._store.add("arrived", 0)

    def is_complete(self) -> bool:
        return self._store.check(["notes"])

    def wait(self, gives_up: Callable[[], bool]) -> list[str] | None:
        """Return all ranks' notes, unless it gives up first."""
        is_complete = poll(self.is_complete, len(self._keys), gives_up)
        return json.loads(zlib.decompress(self._store.get("notes"))) if is_complete else None

    def absent(self) -> list[int]:
        missing = missing_keys(self._store, [*self._keys.values()])
        return [rank for rank, key in self._keys.items() if key in missing]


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


def require_atomics(store: Store) -> None:
    """One that is written in Python may lack these, as torch's ``EtcdStore`` does."""
    if type(root := without_prefixes(store)) not in (TCPStore, FileStore, HashStore):
        for name, arguments in (
            ("compare_set", ("accel_plugins/probe", "", "")),
            ("check", (["accel_plugins/probe"],)),
        ):
            try:
                getattr(store, name)(*arguments)
            except RuntimeError as error:
                raise SetupError(
                    f"a group needs its store's `{name}`, which fails on this {type(root).__name__}. Write "
                    "it, or use a TCPStore."
                ) from error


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
