"""Called on the ranks before the first case: what they run on, and what the device can do."""

from __future__ import annotations

import os
import platform
import socket
from typing import Any

import torch
import torch.distributed as dist

from accel_plugins.api.capabilities import DTYPES, RARE_DTYPES
from accel_plugins.api.plugin import Plugin
from accel_plugins.conformance.buffers import Buffer
from accel_plugins.conformance.plan import BackendFacts, RankFacts
from accel_plugins.launch import Rank
from accel_plugins.launch.target import device_plugin
from accel_plugins.loading.known_faults import applies, installed_versions
from accel_plugins.support.exact_data import pattern


def describe(rank: Rank) -> tuple[RankFacts, BackendFacts]:
    plugin = rank.plugin
    plugins = [each for each in (device_plugin(rank.device.type, plugin), plugin) if each is not None]
    versions = installed_versions(plugins)
    facts = RankFacts(
        rank=rank.rank,
        host=socket.gethostname(),
        device=str(rank.device),
        device_name=_device_name(rank.device),
        visible_devices=rank.target.devices,
        versions=versions,
        environment={name: os.environ.get(name) for name in (plugin.environment if plugin else ())}
        | ({"islands": ",".join(map(str, rank.target.islands))} if rank.target.islands else {}),
    )
    # Making a tensor of a dtype that the device is known to lack may abort the process.
    limits = [each.capabilities.device_stores for each in plugins]
    dtypes = [name for name in DTYPES + RARE_DTYPES if all(held is None or name in held for held in limits)]
    known = plugin.capabilities.known_faults if plugin else ()
    faults = [each for each in known if applies(each, rank.target.backend, versions)]
    return facts, BackendFacts(
        kind="no plugin" if plugin is None else "SDK" if isinstance(plugin, Plugin) else "native",
        evidence=plugin.evidence if plugin else None,
        supports_coalescing=supports_coalescing(dist.group.WORLD, rank.device),
        known_faults=tuple(faults),
        dtypes_to_try=tuple(name for name in dtypes if hasattr(torch, name)),
    )


def holds(rank: Rank, dtype: str) -> bool:
    """Say whether every value of a dtype comes back unchanged from the device."""
    values = pattern(dtype, None, 1).inputs[0]
    try:
        return Buffer("tensor", values, values, rank.device).problem() is None
    except Exception:
        return False


def supports_coalescing(group: Any, device: torch.device) -> bool:
    """Read the flag as ``batch_isend_irecv`` does. A backend that replaces the whole group has none."""
    try:
        return bool(group._get_backend(device).supports_coalescing)
    except (RuntimeError, AttributeError):
        return False


def _device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return platform.machine()
    get_name = getattr(torch.get_device_module(device.type), "get_device_name", None)
    return get_name(device.index) if get_name else device.type
