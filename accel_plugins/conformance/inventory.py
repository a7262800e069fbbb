"""Called on the ranks before the first case: what they run on, and what the device can do."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import socket
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from accel_plugins.api.capabilities import DTYPES, RARE_DTYPES, KnownFault
from accel_plugins.api.errors import PluginError, SetupError
from accel_plugins.api.plugin import BasePlugin, Plugin
from accel_plugins.conformance.buffers import Buffer
from accel_plugins.conformance.plan import BackendFacts, RankFacts
from accel_plugins.conformance.selection import select
from accel_plugins.launch import Rank
from accel_plugins.launch.target import device_plugin
from accel_plugins.support.exact_data import pattern


def describe(rank: Rank) -> tuple[RankFacts, BackendFacts]:
    plugin = rank.plugin
    plugins = [each for each in (device_plugin(rank.device.type, plugin), plugin) if each is not None]
    versions = {
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "accel-plugins": importlib.metadata.version("accel-plugins"),
        **{name: str(version) for each in plugins for name, version in each.versions().items()},
    }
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
    faults = [f for f in plugin.capabilities.known_faults if _applies(f, plugin, versions)] if plugin else []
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


def has_streams(device: torch.device) -> bool:
    if device.type == "cpu":
        return False
    try:
        return torch.Stream(device).stream_id != torch.accelerator.current_stream(device).stream_id
    except Exception:
        return False


def _device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return platform.machine()
    get_name = getattr(torch.get_device_module(device.type), "get_device_name", None)
    return get_name(device.index) if get_name else device.type


def _applies(fault: KnownFault, plugin: BasePlugin, versions: Mapping[str, str]) -> bool:
    try:
        if not select(fault.cases, ()) and not fault.cases.strip():
            raise SetupError("`cases` is empty.")
        return all(
            SpecifierSet(wanted).contains(Version(versions[name]).base_version)
            for name, wanted in fault.versions.items()
        )
    except KeyError as error:
        problem = f"it names the version of {error}, but only these are known: {', '.join(versions)}."
    except (InvalidSpecifier, InvalidVersion, SetupError) as error:
        problem = str(error)
    raise PluginError(plugin.name, f"the known fault {fault.summary!r} can't be read: {problem}")
