"""Makes an SDK backend when torch asks for one."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from accel_plugins.api.communicator import Communicator, GroupInfo
from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import Plugin
from accel_plugins.bridge import callers, patches
from accel_plugins.bridge.backend import EngineBackend, cpp_bridge, engine_backend, unwrap
from accel_plugins.bridge.device import choose_device, require_usable
from accel_plugins.bridge.membership import UNCONNECTED
from accel_plugins.bridge.patches.recorder import note_self_recording
from accel_plugins.bridge.release import bridge_name
from accel_plugins.engine.execution.compiled_queue import compiled_module
from accel_plugins.engine.group.group import Group
from accel_plugins.engine.supervision.heartbeat import Participant
from accel_plugins.loading.registry import registry

_CUSTOM = ProcessGroup.BackendType.CUSTOM


def prepare_bridge(plugin: Plugin) -> None:
    """Do now whatever the plugin's first group would have to, such as compiling."""
    compiled_module(plugin)
    if bridge_name() == "C++":
        cpp_bridge()
    patches.apply("group_methods:forward_gather_single")
    patches.apply("group_methods:guard_split_group")
    patches.apply("works:see_through_holders")
    patches.apply("names:name_our_backends")
    patches.apply("names:place_tensors_without_shards")
    patches.apply("lazy_bits:pass_to_engine")
    patches.apply("fused_operators:add_kernels")
    patches.apply("coalescing:keep_to_their_threads")
    patches.apply("recorder:add_to_dumps")
    patches.apply("profiling:add_ranges")
    patches.apply("profiling:take_completion_hooks")
    note_self_recording(plugin.name)
    patches.apply("reconfiguring:let_rank_and_size_change")
    patches.apply("timeouts:reach_our_backends")
    patches.apply("symmetric_memory:register_on_first_use")
    patches.apply("symmetric_memory:add_reductions")
    slot = torch._C._get_privateuse1_backend_name()
    if hasattr(torch, slot) and (plugin.any_device or plugin.device_type == slot):
        patches.apply("device_module:supply_streams")
    with contextlib.suppress(SetupError):  # torch then says that the backend can't shrink
        patches.apply("shrinking:keep_devices_and_ranks")


def create_backend(name: str, options: Any, pg_options: Any) -> Any:
    """The creator that torch calls for every SDK backend."""
    process_group, backends = getattr(options, "process_group", None), {}
    # torch passes the group from 2.14, but never the device, which matters if backends share a name.
    if process_group is None or len(registry.named(name)) > 1:
        process_group, backends = callers.group_being_made() or (process_group, {})
    if process_group is None:
        raise SetupError(
            f"accel-plugins doesn't know how torch {torch.__version__} makes groups. Upgrade it."
        )
    plugin = _choose_plugin(name, process_group, backends)
    prepare_bridge(plugin)  # now, so that compiling doesn't count against the group's timeout
    backend = engine_backend(process_group)
    if backend is None:
        _check_custom_slot_is_free(name, process_group)
    elif any(group.plugin is plugin for group in backend.groups):
        return backend.for_torch()
    global_ranks = tuple(options.global_ranks_in_group or range(options.group_size))
    # A group that joins several jobs is a world of its own.
    is_subgroup = dist.is_initialized() and bool(options.global_ranks_in_group)
    world_size = dist.get_world_size() if is_subgroup else options.group_size
    info = GroupInfo(
        store=options.store,
        rank=options.group_rank,
        size=options.group_size,
        global_ranks=global_ranks,
        name=options.group_id,
        device=choose_device(
            plugin, process_group.bound_device_id, global_ranks[options.group_rank], world_size
        ),
        timeout=options.timeout,
        channel="collectives",
        pg_options=pg_options,
    )
    participant = backend.groups[0].participant if backend else Participant(info.store, world_size)
    make = _unconnected if getattr(options, "enable_reconfigure", False) else Group
    group = make(plugin, info, world_size, participant)
    if backend is None:
        backend = EngineBackend([group], info=info)
    else:
        backend.groups.append(group)
    # Up to 2.13 torch may have guessed gloo or nothing here, and DDP would then find no backend.
    if bridge_name() == "C++" and "nccl" not in backends.values():
        process_group._set_default_backend(_CUSTOM)
    return backend.for_torch()


def get_communicator(
    group: ProcessGroup | None = None, device: str | torch.device | None = None
) -> Communicator:
    """Return the vendor's Communicator for a group's collectives.

    :param group: By default, the world.
    :param device: Picks the backend, in a group that has several.
    :raises SetupError: If the group's backend was not built with the SDK.
    """
    group = group or dist.group.WORLD
    if not isinstance(group, ProcessGroup):
        raise SetupError("this rank is in no such group. Call init_process_group first, or ask on a member.")
    device = None if device is None else torch.device(device)
    backend = engine_backend(group) if device is None else unwrap(group, device)
    if backend is None:
        raise SetupError(
            f"the group's backend ({group.name()}) is not built with the SDK: it has no Communicator."
        )
    matching = [
        each for each in backend.groups if device is not None and each.info.device.type == device.type
    ]
    return (matching or backend.groups)[0].communicator


def _unconnected(plugin: Plugin, info: GroupInfo, world_size: int, participant: Participant) -> Group:
    """Return a group that has waited for no other rank, and refuses every call."""
    alone = replace(
        info, store=dist.HashStore(), rank=0, size=1, global_ranks=(info.global_ranks[info.rank],)
    )
    group = Group(plugin, alone, world_size, participant)
    group.shutdown(because=UNCONNECTED)
    return group


def _choose_plugin(name: str, process_group: ProcessGroup, backends: dict[str, str]) -> Plugin:
    served = {device.type for device in process_group._device_types}
    wanted = [device for device, backend in backends.items() if backend == name and device not in served]
    # Given only a name, torch lists every device that has a backend of that name, and makes one for all.
    is_open = len(wanted) > 1 and len(wanted) == len(backends) and len(registry.named(name)) > 1
    plugin = registry.find(name, wanted[0] if wanted and registry.named(name) and not is_open else None)
    if not isinstance(plugin, Plugin):
        raise SetupError(
            f"backend {name!r} is not registered for {plugin.device_type}. Import its package first."
        )
    if not plugin.installed():
        require_usable(plugin)
    return plugin


def _check_custom_slot_is_free(name: str, process_group: ProcessGroup) -> None:
    """A group holds one backend of torch's type CUSTOM. It would send our tensors to the other one."""
    is_taken = False
    with contextlib.suppress(RuntimeError):
        is_taken = bool(process_group._backend_id(_CUSTOM))
    if is_taken:
        raise SetupError(
            f"torch can't put {name!r} in one group with another package's backend. Make a group for each."
        )
