"""Keeps torch's tables of groups true when a group's members change."""

from __future__ import annotations

from collections.abc import Sequence

from torch.distributed import PrefixStore, ProcessGroup, distributed_c10d

from accel_plugins.engine.stores import without_prefixes


def share_default_store(token: str) -> None:
    """New groups meet in it, and the members of a reconfigured world may have had different prefixes."""
    world = distributed_c10d._world
    backend, store = world.pg_map[group := distributed_c10d._get_default_group()]
    world.pg_map[group] = backend, PrefixStore(f"accel_plugins/{token}/default", without_prefixes(store))


def set_members(group: ProcessGroup, global_ranks: Sequence[int], token: str) -> None:
    """:param token: Hexadecimal digits that the members share, and that are new with each change."""
    world = distributed_c10d._world
    world.pg_group_ranks[group] = {each: rank for rank, each in enumerate(global_ranks)}
    if group is world.default_pg:
        distributed_c10d._update_default_pg(group)
        # New groups are named by this count. It must be the same on a rank that has just joined, and must
        # not lead to the keys that earlier groups have left in the store.
        world.group_count = int(token[:10], 16)
