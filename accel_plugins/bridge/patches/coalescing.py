"""torch notes an open batch by its group alone, and holds back the collectives of every thread until it ends.

Such a call returns at once with its tensor unchanged. An SDK backend runs callbacks on a thread of its own,
so this happens also to a program that starts none.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

from torch.distributed import ProcessGroup, distributed_c10d

from accel_plugins.bridge.backend import engine_backend
from accel_plugins.support import torch_internals

#: Asking a group for its backends is too slow to repeat for each batch.
_has_engine: weakref.WeakKeyDictionary[ProcessGroup, bool] = weakref.WeakKeyDictionary()


class _OnThisThread:
    """A key that equals a group only on the thread that made it. Every collective's look-up so stays in C."""

    __slots__ = ("group", "thread")

    def __init__(self, group: ProcessGroup) -> None:
        self.group, self.thread = group, threading.get_ident()

    def __hash__(self) -> int:
        return hash(self.group)

    def __eq__(self, other: object) -> bool:
        return other is self.group and self.thread == threading.get_ident()


class _OpenBatches(dict[Any, list[Any]]):
    """torch opens a batch with ``setdefault``, and ends it with ``pop``."""

    def setdefault(self, group: Any, calls: Any) -> list[Any]:  # type: ignore[override]
        key = _OnThisThread(group) if _is_ours(group) and group not in self else group
        return super().setdefault(key, calls)

    def pop(self, group: Any, *default: Any) -> Any:
        try:
            return super().pop(group)
        except KeyError:  # another thread has opened it
            keys = (key for key in list(self) if isinstance(key, _OnThisThread) and key.group is group)
            return super().pop(next(keys, group), *default)


def _is_ours(group: object) -> bool:
    if not isinstance(group, ProcessGroup):  # a rank outside a group has a number in its place
        return False
    if (known := _has_engine.get(group)) is None:
        try:
            known = _has_engine[group] = engine_backend(group) is not None
        except RuntimeError:  # it lists a device without a backend
            return False
    return known


def keep_to_their_threads() -> None:
    world = distributed_c10d._world
    world._pg_coalesce_state = _OpenBatches(world.pg_coalesce_state)
    torch_internals.hide_from_dynamo(*vars(_OpenBatches).values(), *vars(_OnThisThread).values())
