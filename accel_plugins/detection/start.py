"""``init_process_group``: detect, bind this rank's device, and start one backend."""

from __future__ import annotations

import functools
import inspect
import os
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import BasePlugin, NativePlugin
from accel_plugins.bridge import patches, registration
from accel_plugins.bridge.patches import bound_device
from accel_plugins.bridge.replacement import served_by
from accel_plugins.detection.choice import BACKEND_VARIABLE, choose, split_backend_list
from accel_plugins.detection.probing import probe_here
from accel_plugins.loading.registry import registry
from accel_plugins.support.placement import Placement, find_placement, rendezvous_arguments


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: dist.Store | None = None,
    *,
    device: str | torch.device | None = None,
    device_id: torch.device | int | None = None,
    local_rank: int | None = None,
    cpu_backend: str | None = None,
    **torch_options: Any,
) -> torch.device:
    """Start ``torch.distributed`` on the accelerator that is present, and return this rank's device.

    Takes the arguments of torch's function. A rank or world size that is left out comes from torchrun's,
    MPI's or SLURM's variables; with no launcher the world is this process alone.

    :param backend: Insist on this backend. Default: ``ACCEL_PLUGINS_BACKEND``.
    :param device: Insist on this type of device, or with an index on that very device. Default:
        ``ACCEL_PLUGINS_DEVICE``.
    :param device_id: torch's way to name one device.
    :param local_rank: Which of this host's devices to take. Default: the launcher's local rank, or the rank.
    :param cpu_backend: Also start this backend, usually ``"gloo"``, for CPU tensors.
    :raises SetupError: If what was asked for is absent, or this host has more ranks than devices.
    """
    if dist.is_initialized():
        raise SetupError("the default process group exists already. Destroy it before making another.")
    # torch's autoload has not done this if torch_npu, which switches it off, was imported first.
    registry.watch(functools.partial(registration.announce, prepare=prepare_on_first_use))
    registration.install_replacements()
    backend, cpu_backend = backend and served_by(backend), cpu_backend and served_by(cpu_backend)
    device_type, index = _requested_device(device, device_id, local_rank)
    place = find_placement(rank, world_size, index, init_method)
    meeting: dict[str, Any] = {"init_method": init_method, "store": store}
    if init_method is None and store is None:
        meeting = rendezvous_arguments(place)

    plugin, detection = choose(backend, device_type, probe_here)
    for warning in detection.warnings:
        warnings.warn(warning, stacklevel=2)
    index = _check_room(place, index, plugin.device_type, detection.device_count)
    plugins = _with_companions(plugin, backend or os.environ.get(BACKEND_VARIABLE, ""), cpu_backend)

    # Some vendors' packages take a card when they are imported, so binding comes first.
    bound = plugin.bind(index)
    for each in plugins:
        if isinstance(each, NativePlugin):
            registration.load_native(each)
    pairs = ",".join(f"{each.device_type}:{each.name}" for each in plugins)
    # A vendor's replacement of torch's function may lack this parameter.
    if (
        plugin.takes_device_id
        and _torch_accepts(bound)
        and _has_parameter(dist.init_process_group, "device_id")
    ):
        torch_options["device_id"] = bound
    dist.init_process_group(
        pairs if len(plugins) > 1 else plugin.name,
        timeout=timeout,
        world_size=place.world_size,
        rank=place.rank,
        **meeting,
        **torch_options,
    )
    if "device_id" in torch_options:
        _limit_binding(plugins)
    return bound


def prepare_on_first_use(plugin: NativePlugin) -> None:
    """Load a native backend that a script named to torch's own function, or say why it can't be used."""
    choose(plugin.name, plugin.device_type, probe_here)
    registration.load_native(plugin)


def _requested_device(
    device: str | torch.device | None, device_id: torch.device | int | None, local_rank: int | None
) -> tuple[str | None, int | None]:
    types, indices = set(), {None if local_rank == -1 else local_rank}
    for request in (device, device_id):
        if isinstance(request, int):
            if request < 0:
                raise SetupError(f"{request} is not a device. Devices count from 0.")
            indices.add(request)
        elif request:
            device_type, colon, index = str(request).lower().partition(":")
            if colon and not index.isdecimal():
                raise SetupError(f"{request!r} is not a device. Write a type, or a type and index: 'cuda:0'.")
            types.add(device_type)
            indices.add(int(index) if colon else None)
    indices.discard(None)
    if len(types) > 1 or len(indices) > 1:
        arguments = {"device": device, "device_id": device_id, "local_rank": local_rank}
        given = [f"{name}={value!r}" for name, value in arguments.items() if value not in (None, -1)]
        raise SetupError(f"{' and '.join(given)} disagree. Pass only one of them.")
    return next(iter(types), None), next(iter(indices), None)


def _check_room(place: Placement, requested: int | None, device_type: str, device_count: int) -> int:
    """Return the index of this rank's device, or raise if the host has too few."""
    if device_type == "cpu" or place.ranks_here <= device_count:
        return place.local_rank
    if device_count == 1 and place.owns_lone_device:
        return 0
    if requested is not None:
        raise SetupError(
            f"{device_type}:{requested} was asked for, but only {device_count} {device_type} device(s) "
            "can be used. Ask for a lower index."
        )
    raise SetupError(
        f"{place.ranks_here} ranks on this host need a {device_type} device each, but {device_count} "
        "can be used. Start fewer ranks. If they are really on several hosts, or each sees only its own "
        "device, pass local_rank= or set LOCAL_RANK to the index of this rank's device."
    )


def _with_companions(plugin: BasePlugin, requested: str, cpu_backend: str | None) -> list[BasePlugin]:
    """Return the plugin of each device that the group is to serve."""
    backends = split_backend_list(requested) if ":" in requested else {}
    if cpu_backend:
        backends.setdefault("cpu", cpu_backend)
    backends.pop(plugin.device_type, None)
    return [*(choose(name, device, probe_here)[0] for device, name in backends.items()), plugin]


def _limit_binding(plugins: list[BasePlugin]) -> None:
    """Keep the world bound to its device only where ``split_group``, which needs that, can work."""
    world = dist.group.WORLD
    assert world is not None
    if world.bound_device_id is None:
        return
    # gloo splits on every release on which torch would ask it to.
    others = [torch.device(each.device_type) for each in plugins[:-1] if each.name != "gloo"]
    if all(world._get_backend(device).supports_splitting for device in (world.bound_device_id, *others)):
        bound_device.worlds.add(world)
        patches.apply("bound_device:keep_from_other_backends")
    else:
        world.bound_device_id = None  # or DeviceMesh would split it without asking


def _torch_accepts(device: torch.device) -> bool:
    """Say whether torch takes this as a ``device_id``: it must be one of its one kind of accelerator."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type and device.index is not None


def _has_parameter(function: Any, name: str) -> bool:
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
