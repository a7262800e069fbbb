"""Deletes the keys of destroyed groups. torch never does, and a ``FileStore`` has them all in every rank."""

from __future__ import annotations

import contextlib
import time
from collections import deque

from torch.distributed import Store

#: Finding a group's keys takes a list of all, so it waits for this many groups.
_GROUPS_PER_SWEEP = 16
#: A fuller store is left alone, since the list would hold up its other users.
_MOST_KEYS = 200_000


class Sweeper:
    """The last rank to leave a group deletes every key that has the group's token for a prefix."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._left: deque[tuple[str, int]] = deque()
        self._deserted: set[str] = set()
        self._doomed: list[str] = []

    def note_left(self, token: str, size: int) -> None:
        """Say that a rank has no more use for a group's keys. This asks nothing of the store."""
        if hasattr(self._store, "list_keys"):  # from torch 2.10
            self._left.append((token, size))

    def work(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with contextlib.suppress(RuntimeError):  # not every store can list or delete
            while (self._doomed or self._left) and time.monotonic() < deadline:
                if self._doomed:
                    self._store.delete_key(self._doomed.pop())
                else:
                    self._leave(*self._left.popleft())

    def _leave(self, token: str, size: int) -> None:
        if self._store.add(f"accel_plugins/{token}/left", 1) == size:
            self._deserted.add(token)
        if len(self._deserted) >= _GROUPS_PER_SWEEP:
            tokens, self._deserted = self._deserted, set()
            keys = self._store.list_keys() if self._store.num_keys() <= _MOST_KEYS else []
            self._doomed = [key for key in keys if not tokens.isdisjoint(key.split("/"))]
