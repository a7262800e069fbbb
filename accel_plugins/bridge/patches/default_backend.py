"""Up to 2.13, torch chooses a group's default backend wrongly in two ways, and DDP then finds none.

torch-npu replaces the function that chooses with a copy, which has the faults on later releases too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.distributed import Backend, ProcessGroup, distributed_c10d

from accel_plugins.bridge.release import bridge_name

#: Say of a registered backend, by its name in lower case, whether the SDK registered it.
hidden: list[Callable[[str], bool]] = []
#: The vendors' own backends whose groups are repaired. Other groups stay as torch makes them.
repaired: set[str] = set()


class _CreatorTable(dict[str, Any]):
    """torch reads ``keys()`` only to ask whether any backend has been registered."""

    def keys(self) -> Any:
        return [name for name in self if not _is_ours(name.lower())]


class _ConfigTable(dict[Any, str]):
    """Whoever makes a group notes its backends here, once it has them all."""

    def __setitem__(self, group: Any, config: str) -> None:
        super().__setitem__(group, config)
        names = {pair.partition(":")[2] for pair in config.split(",")}
        if type(group) is ProcessGroup and "nccl" not in names and _needs_repair(group, names):
            group._set_default_backend(ProcessGroup.BackendType.CUSTOM)


def hide_our_names() -> None:
    Backend._plugins = _CreatorTable(Backend._plugins.items())


def set_for_vendors() -> None:
    """The creator is the vendor's, and importing torch-npu would discard a wrapper round its caller."""
    distributed_c10d._pg_backend_config = _ConfigTable(distributed_c10d._pg_backend_config)


def _needs_repair(group: ProcessGroup, names: set[str]) -> bool:
    if bridge_name() == "C++":  # there the SDK's creator repairs its own groups
        return bool(names & repaired)
    has_default = group.name() != "undefined" and (group.name() != "gloo" or "gloo" in names)
    return not has_default and any(name in repaired or _is_ours(name) for name in names)


def _is_ours(name: str) -> bool:
    return any(is_ours(name) for is_ours in hidden)
