"""A store whose waits end with the group, so that a peer's death leaves no thread inside a Communicator."""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.distributed import DistStoreError, Store

from accel_plugins.engine.stores import poll


class InterruptibleStore(Store):
    """Polls in place of waiting. C++ doesn't keep a Python store alive, so its user must hold it."""

    def __init__(self, store: Store, size: int, has_stopped: Callable[[], bool]) -> None:
        super().__init__()
        self.set_timeout(store.timeout)  # type: ignore[attr-defined]
        self._store, self._size, self._has_stopped = store, size, has_stopped

    def check(self, keys: list[str]) -> bool:
        if not (are_there := self._store.check(keys)) and self._has_stopped():  # the caller may be polling
            raise DistStoreError(f"the group stopped while it waited for the keys {keys}")
        return are_there

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        seconds = (timeout or self.timeout).total_seconds() or float("inf")  # type: ignore[attr-defined]
        deadline = time.monotonic() + seconds
        if not poll(lambda: self.check(keys), self._size, lambda: time.monotonic() > deadline):
            raise DistStoreError(f"wait timeout after {seconds:g} s for the keys {keys}")

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def multi_get(self, keys: list[str]) -> list[bytes]:
        self.wait(keys)
        return self._store.multi_get(keys)

    def clone(self) -> Store:
        return self


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: getattr(self._store, name)(*arguments)


for _name in (
    "set",
    "multi_set",
    "add",
    "append",
    "compare_set",
    "delete_key",
    "num_keys",
    "has_extended_api",
):
    setattr(InterruptibleStore, _name, _forwarding(_name))
