"""Has torch's look-ups answer for a group of ``create_group``, which is in none of its tables.

Such a group is a world of its own, so a rank's global number is its number in the group.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup, distributed_c10d

#: Such a group's description is this, and then its backend's name.
DESCRIPTION = "accel_plugins.create_group: "


def _same_rank(group: ProcessGroup, rank: int) -> int:
    if not 0 <= rank < group.size():
        raise ValueError(f"there is no rank {rank} in this group of {group.size()}. Ranks count from 0.")
    return rank


_ANSWERS: dict[str, Callable[..., Any]] = {
    "get_rank": lambda group: group.rank(),
    "get_group_rank": lambda group, global_rank: _same_rank(group, global_rank),
    "get_global_rank": lambda group, group_rank: _same_rank(group, group_rank),
    "get_process_group_ranks": lambda group: list(range(group.size())),
    "get_backend": lambda group: group.group_desc.removeprefix(DESCRIPTION),
    "destroy_process_group": lambda group: group.shutdown(),
}


def answer_for_groups() -> None:
    for name, answer in _ANSWERS.items():
        for module in (distributed_c10d, dist):
            setattr(module, name, _answering(getattr(module, name), answer))


def _answering(original: Callable[..., Any], answer: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        group = args[0] if args else kwargs.get("group")
        is_ours = type(group) is ProcessGroup and group.group_desc.startswith(DESCRIPTION)
        return (answer if is_ours else original)(*args, **kwargs)

    return function
