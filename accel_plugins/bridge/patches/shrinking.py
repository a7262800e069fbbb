"""Has ``shrink_group`` give a group with an SDK backend its devices, its backends and the right ranks.

torch still checks the arguments. These are its steps and not the function itself, which callers may have
imported already.
"""

from __future__ import annotations

import functools
from typing import Any

import torch.distributed as dist
from torch.distributed import PrefixStore, ProcessGroup, distributed_c10d

from accel_plugins.bridge import tables
from accel_plugins.bridge.backend import EngineBackend, engine_backend, unwrap
from accel_plugins.bridge.patches import bound_device

c10d: Any = distributed_c10d


def keep_devices_and_ranks() -> None:
    if not hasattr(dist, "shrink_group"):
        return
    find, finalize = c10d._validate_shrink_backend_requirements, c10d._finalize_shrunk_group

    @functools.wraps(find)
    def find_backend(facts: dict[str, Any]) -> Any:
        backend = engine_backend(facts["process_group"])
        return find(facts) if backend is None else _Shrinker(facts["process_group"], backend)

    @functools.wraps(finalize)
    def finalize_group(facts: dict[str, Any], excluded: set[int], made: Any, *more: Any) -> ProcessGroup:
        return made.replace_group() if isinstance(made, _Shrinker) else finalize(facts, excluded, made, *more)

    c10d._validate_shrink_backend_requirements, c10d._finalize_shrunk_group = find_backend, finalize_group
    EngineBackend.supports_shrinking = True


class _Shrinker:
    """torch takes it for the group's backend, and hands it from one of the two steps to the other."""

    def __init__(self, group: ProcessGroup, backend: EngineBackend) -> None:
        if group not in c10d._world.pg_map:
            raise ValueError(
                "shrink_group takes only a group from init_process_group, new_group or split_group that has "
                "not been destroyed. For one from create_group, abort it and have the survivors make another."
            )
        self._old, self._backend, self._is_world = group, backend, group is dist.group.WORLD
        self._config = c10d._world.pg_backend_config[group]
        self._others = [device for device in group._device_types if unwrap(group, device) is None]
        names = dict(pair.split(":") for pair in self._config.split(","))
        if refused := {names.get(device.type, device.type) for device in self._others} - {"gloo"}:
            raise TypeError(
                f"a group that has {', '.join(sorted(refused))} beside {backend.name} can't be shrunk. "
                "Make a group for each backend."
            )

    def shrink(self, excluded: list[int], flags: int, pg_options: Any) -> _Shrinker:
        if self._is_world:  # torch does this last, when a survivor may still be waiting in one of them
            c10d._destroy_all_other_groups(exclude_group=self._old)
        self._made = self._backend.shrink(excluded, flags, pg_options)
        return self

    def replace_group(self) -> ProcessGroup:
        old, made, custom = self._old, self._made, ProcessGroup.BackendType.CUSTOM
        info, (backend_name, store) = made.target.groups[0].info, c10d._world.pg_map[old]
        # A new prefix, so that neither gloo nor a later split meets old keys.
        own_store = PrefixStore(f"{info.name}/", store)
        new = ProcessGroup(own_store, info.rank, info.size)
        new.bound_device_id = old.bound_device_id
        new._set_default_backend(custom)
        for device in set(old._device_types).difference(self._others):
            new._register_backend(device, custom, made)
        if self._others:
            gloo = self._connect_gloo(own_store, info.rank, info.size)
            for device in self._others:
                new._register_backend(device, ProcessGroup.BackendType.GLOO, gloo)
        new._set_group_name(info.name)
        new._set_group_desc("default:shrunken" if self._is_world else f"{old.group_name}:shrunk")
        dist.destroy_process_group(old)
        c10d._world.pg_map[new] = backend_name, store
        c10d._world.pg_names[new], c10d._world.pg_backend_config[new] = info.name, self._config
        c10d._world.pg_to_tag[new] = f"ptd:{info.name}"
        for tag in ("", f"ptd:{info.name}"):
            c10d._world.tags_to_pg.setdefault(tag, []).append(new)
        c10d._register_process_group(info.name, new)
        if self._is_world:
            c10d._update_default_pg(new)
            if old in bound_device.worlds:
                bound_device.worlds.add(new)
        tables.set_members(new, info.global_ranks, info.name)
        return new

    def _connect_gloo(self, store: dist.Store, rank: int, size: int) -> Any:
        try:
            return dist.ProcessGroupGloo(PrefixStore("gloo", store), rank, size, self._backend.timeout)
        except BaseException:
            self._made.shutdown()
            raise
