"""Up to 2.13, torch chooses a group's default backend wrongly in two ways, and DDP then finds none."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.distributed import Backend, ProcessGroup, distributed_c10d

#: Say of a registered backend, by its name in lower case, whether the SDK registered it.
hidden: list[Callable[[str], bool]] = []
#: The vendors' own backends whose groups are repaired. Other groups stay as torch makes them.
repaired: set[str] = set()


class _CreatorTable(dict[str, Any]):
    """torch reads ``keys()`` only to ask whether any backend has been registered."""

    def keys(self) -> Any:
        return [name for name in self if not any(is_ours(name.lower()) for is_ours in hidden)]


def hide_our_names() -> None:
    Backend._plugins = _CreatorTable(Backend._plugins.items())


def set_for_vendors() -> None:
    """The creator is the vendor's, so the repair has to go round torch's function that calls it."""
    make_group = distributed_c10d._new_process_group_helper

    @functools.wraps(make_group)
    def make_and_repair(*args: Any, **kwargs: Any) -> Any:
        group, store = make_group(*args, **kwargs)
        if type(group) is ProcessGroup:
            pairs = distributed_c10d._world.pg_backend_config.get(group, "").split(",")
            names = {pair.partition(":")[2] for pair in pairs}
            if names & repaired and "nccl" not in names:
                group._set_default_backend(ProcessGroup.BackendType.CUSTOM)
        return group, store

    distributed_c10d._new_process_group_helper = make_and_repair
