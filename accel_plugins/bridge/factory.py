"""Makes an SDK backend when torch asks for one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from accel_plugins.bridge import bridge_name, callers, prepare_bridge
from accel_plugins.bridge.backend import EngineBackend, engine_backend, unwrap
from accel_plugins.communicator import Communicator, GroupInfo
from accel_plugins.engine.group import Group
from accel_plugins.engine.streams import is_accelerator
from accel_plugins.errors import SetupError
from accel_plugins.placement import find_placement
from accel_plugins.plugin import Plugin
from accel_plugins.registry import registry


@dataclass(frozen=True)
class _Request:
    """What torch knows when it calls a backend's creator, but doesn't pass."""

    process_group: ProcessGroup
    device_type: str
    backends: dict[str, str]

    @classmethod
    def from_stack(cls) -> _Request:
        local = callers.locals_of("_new_process_group_helper", depth=None)
        if not {"pg", "device", "backend_config"} <= local.keys():
            raise SetupError(
                f"accel-plugins doesn't know how torch {torch.__version__} makes groups. Upgrade it."
            )
        return cls(local["pg"], local["device"], local["backend_config"].get_device_backend_map())


def create_backend(name: str, options: Any, pg_options: Any) -> Any:
    """The creator that torch calls for every SDK backend."""
    request = _Request.from_stack()
    process_group = request.process_group
    plugin = _choose_plugin(name, request)
    prepare_bridge()  # now, so that compiling doesn't count against the group's timeout
    backend = engine_backend(process_group)
    if backend is None:
        _check_custom_slot_is_free(name, request)
    elif any(group.plugin is plugin for group in backend.groups):
        return backend.for_torch()
    global_ranks = tuple(options.global_ranks_in_group or range(options.group_size))
    world_size = dist.get_world_size() if dist.is_initialized() else options.group_size
    info = GroupInfo(
        store=options.store,
        rank=options.group_rank,
        size=options.group_size,
        global_ranks=global_ranks,
        name=options.group_id,
        device=_choose_device(
            plugin, process_group.bound_device_id, global_ranks[options.group_rank], world_size
        ),
        timeout=options.timeout,
        channel="collectives",
        pg_options=pg_options,
    )
    group = Group(plugin, info, world_size)
    if backend is None:
        backend = EngineBackend(group, pg_options)
    else:
        backend.groups.append(group)
    # Up to 2.13 torch may have guessed gloo or nothing here, and DDP would then find no backend.
    if bridge_name() == "C++" and "nccl" not in request.backends.values():
        process_group._set_default_backend(ProcessGroup.BackendType.CUSTOM)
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
    matching = [each for each in backend.groups if device is not None and each.device.type == device.type]
    return (matching or backend.groups)[0].communicator


def _choose_plugin(name: str, request: _Request) -> Plugin:
    device_types = [device for device, backend in request.backends.items() if backend == name]
    # Given only a name, torch lists every device that has a backend of that name, and makes one for all.
    is_open = (
        len(device_types) > 1 and len(device_types) == len(request.backends) and len(registry.named(name)) > 1
    )
    plugin = registry.find(name, None if is_open or not registry.named(name) else request.device_type)
    if not isinstance(plugin, Plugin):
        raise SetupError(
            f"backend {name!r} is not registered for {request.device_type}. Import its package first."
        )
    if not plugin.installed():
        probe = plugin.probe()
        raise SetupError(f"backend {name!r} can't be used here: {probe.reason}. Fix: {probe.remedy}.")
    return plugin


def _check_custom_slot_is_free(name: str, request: _Request) -> None:
    """A group holds one backend of torch's type CUSTOM. It would send our tensors to the other one."""
    for device in request.process_group._device_types:
        other = request.backends.get(device.type, "")
        if dist.Backend.backend_type_map.get(other) == ProcessGroup.BackendType.CUSTOM:
            raise SetupError(f"torch can't put {other!r} and {name!r} in one group. Make a group for each.")


def _choose_device(
    plugin: Plugin, device_id: torch.device | None, global_rank: int, world_size: int
) -> torch.device:
    device_type = plugin.device_type
    if device_type == "cpu":
        return torch.device("cpu")
    if device_id is not None and device_id.type == device_type:
        return device_id
    if isinstance(dist.group.WORLD, ProcessGroup) and (world := engine_backend(dist.group.WORLD)):
        for group in world.groups:
            if group.device.type == device_type:
                return group.device
    if not (probe := plugin.probe()):
        raise SetupError(f"backend {plugin.name!r} can't be used here: {probe.reason}. Fix: {probe.remedy}.")
    if is_accelerator(torch.device(device_type)) and (index := torch.accelerator.current_device_index()):
        return torch.device(device_type, index)  # the user has already chosen
    # A launcher may show each rank only its own device.
    return plugin.bind(find_placement(global_rank, world_size, None, None).local_rank % probe.devices)
