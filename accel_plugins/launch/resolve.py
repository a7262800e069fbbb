"""Turns ``--backend``, ``--device``, ``--world-size`` and ``--import`` into a Target."""

from __future__ import annotations

import importlib.metadata
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import BasePlugin, Plugin, Probe
from accel_plugins.launch.coordination import launched
from accel_plugins.launch.launched_rank import LaunchedRank
from accel_plugins.launch.process import call_in_new_process
from accel_plugins.launch.target import Placement, Target, backend_plugin, device_plugin, import_modules
from accel_plugins.loading.registry import ENTRY_POINT_GROUP, registry
from accel_plugins.support import launcher_variables

#: Ranks on a CPU, and the size of a device that is made to order, unless the user says otherwise.
DEFAULT_WORLD_SIZE = 4


def resolve_target(
    backend: str | None = None,
    device_type: str | None = None,
    world_size: int | None = None,
    imports: Sequence[str] = (),
    *,
    share_devices: bool = False,
    default_world_size: int = DEFAULT_WORLD_SIZE,
) -> Target:
    """Fill in what the user left open, and check the rest. Vendor code runs in another process.

    Without a ``world_size`` the target has the launcher's ranks, or one for each accelerator, or
    ``default_world_size`` on a CPU.

    :raises SetupError: If the backend, the device or enough of them can't be had.
    """
    placement = Placement.from_launcher()
    if placement is not None:
        if world_size not in (None, placement.world_size):
            raise SetupError(
                f"--world-size is {world_size}, but the launcher started {placement.world_size} rank(s). "
                "Leave the option out."
            )
        world_size = placement.world_size
    if device_type is not None and not device_type.isidentifier():
        raise SetupError(f"--device is {device_type!r}. Give a type with no index, such as cpu or cuda.")

    def find() -> Target:
        size = world_size or default_world_size
        target = _survey_elsewhere(
            backend and backend.lower(), device_type, size, tuple(imports), share_devices
        )
        if world_size is None and target.device_type != "cpu":
            size = max(target.devices, 2) if share_devices else target.devices
        target = replace(target, world_size=size, placement=placement)
        _check_device_count(target)
        return target

    if placement is None:
        return find()
    targets = launched(placement).agree(find)
    for rank, target in enumerate(targets):
        if str(target) != str(targets[0]):
            raise SetupError(
                f"rank 0 found {targets[0]}, but rank {rank} {target}. Name a --backend and a --device."
            )
    return targets[placement.rank]


def _survey_elsewhere(
    backend: str | None, device_type: str | None, size: int, imports: tuple[str, ...], share_devices: bool
) -> Target:
    environment: dict[str, str] = {}
    if not imports:
        plugin = backend_plugin(backend, device_type) if backend else None
        environment = _environment(plugin, device_type, size, share_devices)
        if plugin is not None and (device_type or plugin.device_type) == "cpu":
            # There is nothing to count, and each rank runs the plugin's probe anyway.
            return Target(backend=plugin.name, device_type="cpu", world_size=size, environment=environment)
    elif device_type is not None:
        environment = _environment(None, device_type, size, share_devices)
    arguments = (backend, device_type, size, imports, share_devices)
    return _call_elsewhere(f"{__name__}:survey", arguments, environment, "looking for devices")


def _call_elsewhere(
    function: str, arguments: Sequence[Any], environment: dict[str, str], purpose: str
) -> Any:
    call = LaunchedRank.current.call if LaunchedRank.current else call_in_new_process
    return call(function, arguments, environment, purpose)


def _stand_in_for(backend: str) -> str:
    """torch keeps the names of its own backends, such as ``mpi``, even where it was built without them.

    A plugin whose entry point has such a name then serves the commands in its place.
    """
    import torch.distributed as dist

    entries = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP, name=backend)
    if entries and not registry.named(backend) and not dist.is_backend_available(backend):
        return next(iter(entries)).load().name
    return backend


def survey(
    backend: str | None, device_type: str | None, size: int, imports: tuple[str, ...], share_devices: bool
) -> Target:
    """Find the backend and count its devices, in a process that may import and probe."""
    from accel_plugins.detection.choice import detect

    import_modules(imports)
    backend = backend and _stand_in_for(backend)
    plugin = backend_plugin(backend, device_type) if backend else None
    device_type = device_type or (plugin.device_type if plugin else None)
    os.environ.update(_environment(plugin, device_type, size, share_devices))
    if backend and plugin is None:
        require_known_to_torch(backend)
    found = detect(backend, device_type)
    plugin = backend_plugin(found.backend, found.device_type)
    return Target(
        backend=found.backend,
        device_type=found.device_type,
        world_size=size,
        imports=imports,
        devices=found.device_count,
        share_devices=share_devices,
        environment=_environment(plugin, found.device_type, size, share_devices),
    )


def present_backends(
    device_type: str | None, world_size: int | None, imports: Sequence[str]
) -> list[tuple[str, str, str]]:
    """Return each backend that is here, its device, and what keeps it from working if anything does."""
    environment = _environment(None, device_type, world_size or DEFAULT_WORLD_SIZE, share_devices=False)
    arguments = (device_type, tuple(imports))
    find = partial(_call_elsewhere, f"{__name__}:survey_all", arguments, environment, "looking for backends")
    if (placement := Placement.from_launcher()) is None:
        return find()
    # A backend that only some hosts have is listed, so that resolving it says which host lacks it.
    everywhere = [entry for found in launched(placement).agree(find) for entry in found]
    return list(
        {(backend, device): (backend, device, problem) for backend, device, problem in everywhere}.values()
    )


def survey_all(device_type: str | None, imports: tuple[str, ...]) -> list[tuple[str, str, str]]:
    from accel_plugins.detection import candidates, choice, probing

    import_modules(imports)
    device_type = device_type or os.environ.get(choice.DEVICE_VARIABLE)
    found = []
    if not os.environ.get(choice.BACKEND_VARIABLE):
        for plugin in candidates.all_candidates(device_type):
            probe = probing.probe_isolated(plugin)
            # The engine joins the islands of an SDK backend, but not those of a native one.
            spans_hosts = plugin.capabilities.multi_host or isinstance(plugin, Plugin)
            if probe and launcher_variables.spans_hosts() and not spans_hosts:
                continue
            if probe or probe.problem == "probe failed":
                found.append((plugin.name, plugin.device_type, "" if probe else choice.explain(probe)))
    if not found:
        chosen = choice.detect(None, device_type)  # raises with every reason
        found.append((chosen.backend, chosen.device_type, ""))
    return found


def require_usable(probe: Probe, backend: str, device_type: str) -> None:
    if not probe:
        remedy = f" To fix it: {probe.remedy.rstrip('.')}." if probe.remedy else ""
        raise SetupError(f"{backend} can't run on {device_type} here: {probe.reason.rstrip('.')}.{remedy}")


def _environment(
    plugin: BasePlugin | None, device_type: str | None, size: int, share_devices: bool
) -> dict[str, str]:
    host = device_plugin(device_type, plugin) if device_type else None
    environment: dict[str, str] = {}
    for source in filter(None, (host, plugin)):
        environment.update(source.rank_environment(size))
    if share_devices and plugin is not None:
        environment.update(plugin.sharing_environment)
    return environment


def require_known_to_torch(backend: str) -> None:
    import torch.distributed as dist

    if backend not in dist.Backend.backend_list:
        known = ", ".join(sorted(set(dist.Backend.backend_list) - {"undefined"}))
        raise SetupError(
            f"neither torch nor a plugin knows the backend {backend!r}. If a module registers it, add "
            f"--import MODULE. Known: {known}."
        )


def _check_device_count(target: Target) -> None:
    needed = 1 + target.device_index(
        target.placement.local_rank if target.placement else target.world_size - 1
    )
    if target.device_type != "cpu" and needed > target.devices:
        raise SetupError(
            f"{needed} ranks on this host need {needed} {target.device_type} devices, but only "
            f"{target.devices} can be seen. Start fewer ranks, or let them share with --share-devices."
        )
