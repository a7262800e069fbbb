"""``create_group``: a process group that needs no default group, and is in none of torch's tables."""

from __future__ import annotations

from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, ProcessGroup, Store
from torch.distributed.constants import default_pg_timeout

from accel_plugins.api.communicator import GroupInfo
from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import Plugin, device_types
from accel_plugins.bridge import patches
from accel_plugins.bridge.backend import EngineBackend
from accel_plugins.bridge.device import require_usable
from accel_plugins.bridge.factory import prepare_bridge
from accel_plugins.bridge.native import make_native
from accel_plugins.bridge.patches.standalone import DESCRIPTION
from accel_plugins.engine.dispatch.channel import GRACE_SECONDS
from accel_plugins.engine.group import rendezvous
from accel_plugins.engine.group.group import Group
from accel_plugins.engine.stores import own_connection
from accel_plugins.loading.registry import registry


def create_group(
    backend: str,
    *,
    store: Store,
    rank: int,
    size: int,
    timeout: timedelta | None = None,
    device: str | torch.device | None = None,
) -> ProcessGroup:
    """Return a group that ``torch.distributed``'s functions take as ``group=``, without a default group.

    It is a world of its own: its ranks are 0 to ``size - 1``, and may be threads of one process. End it with
    its ``shutdown()`` or ``abort()``, neither of which needs a peer.

    :param backend: One that is built with the SDK, or ``"gloo"`` or ``"nccl"``.
    :param store: Where the ranks meet. Groups that are made at the same time need a ``PrefixStore`` each.
    :param timeout: For making the group, and for each operation. Default: torch's 30 minutes.
    :param device: This rank's device. Default: the current one of the backend's type.
    :raises SetupError: If an argument is wrong, or the backend can't be used here.
    :raises DistBackendError: If a rank doesn't arrive in time.
    """
    timeout = default_pg_timeout if timeout is None else timeout
    _check_arguments(store, rank, size, timeout)
    try:
        wanted = None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise SetupError(f"device is {device!r}, which is no device: {error}") from None
    plugin = registry.find(backend, wanted.type if wanted else None)
    if not (isinstance(plugin, Plugin) or plugin.name in ("gloo", "nccl")):
        raise SetupError(
            f"create_group serves backends built with the SDK, gloo and nccl, but not {backend!r}."
        )
    require_usable(plugin)
    own = torch.device(plugin.device_type)
    if own.type != "cpu":
        own = torch.device(own.type, getattr(torch.get_device_module(own), "current_device", int)())
        own = wanted if wanted and wanted.index is not None else own
    patches.apply("standalone:answer_for_groups")
    prefix = f"accel_plugins/{plugin.name}"
    # The group keeps the caller's own object alive, since that may be the store's server.
    ranks, group = tuple(range(size)), ProcessGroup(PrefixStore(prefix, store), rank, size)
    store = PrefixStore(prefix, own_connection(store))  # ranks may be threads
    place: dict[str, Any] = {"rank": rank, "size": size, "global_ranks": ranks, "device": own}
    info = GroupInfo(store=store, name="", timeout=timeout, channel="collectives", **place)
    if isinstance(plugin, Plugin):
        prepare_bridge(plugin)
        engine = Group(plugin, info, size)
        name, kind = engine.info.name, ProcessGroup.BackendType.CUSTOM
        made = EngineBackend([engine], patience=GRACE_SECONDS).for_torch()
    else:
        fresh, token, _ = rendezvous.meet(
            store, rank, ranks, timeout.total_seconds(), f"{backend} group, rank {rank}"
        )
        name, kind = token[:8], dist.Backend.backend_type_map[plugin.name]
        made = make_native(plugin.name, replace(info, store=fresh, name=name), group)
    if own.index is not None:
        group.bound_device_id = own
    group._set_default_backend(kind)
    for device_type in device_types(plugin):
        group._register_backend(torch.device(device_type), kind, made)
    group._set_group_name(name)  # type: ignore[arg-type]
    group._set_group_desc(DESCRIPTION + plugin.name)
    return group


def _check_arguments(store: object, rank: object, size: object, timeout: object) -> None:
    if not isinstance(store, Store):
        raise SetupError(f"store is {store!r}. Pass a torch.distributed.Store, such as a TCPStore.")
    if not (isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size):
        raise SetupError(f"there is no rank {rank!r} in a group of size {size!r}. Ranks count from 0.")
    if not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
        raise SetupError(f"timeout is {timeout!r}. Pass a positive datetime.timedelta.")
