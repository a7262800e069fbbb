"""Finds the device of a group that torch is making."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import BasePlugin, Plugin, Probe
from accel_plugins.bridge.backend import engine_backend
from accel_plugins.support.placement import local_rank_in_job
from accel_plugins.support.synchronizing import is_accelerator


def require_usable(plugin: BasePlugin) -> Probe:
    if not (probe := plugin.probe()):
        raise SetupError(f"backend {plugin.name!r} can't be used here: {probe.reason}. Fix: {probe.remedy}.")
    return probe


def choose_device(
    plugin: Plugin, device_id: torch.device | None, global_rank: int, world_size: int
) -> torch.device:
    """Return a device without an index if it is up to the program, which may not have chosen yet."""
    device_type = plugin.device_type
    if device_type == "cpu":
        return torch.device("cpu")
    if device_id is not None and device_id.type == device_type:
        return device_id
    if isinstance(dist.group.WORLD, ProcessGroup) and (world := engine_backend(dist.group.WORLD)):
        for group in world.groups:
            if group.info.device.type == device_type:
                return group.info.device
    probe = require_usable(plugin)
    if is_accelerator(torch.device(device_type)) and probe.devices > 1:
        return torch.device(device_type)
    # A launcher may show each rank only its own device.
    return plugin.bind(local_rank_in_job(global_rank, world_size) % probe.devices)
