"""Makes a group's Communicators, within the group's timeout."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch.distributed import DistBackendError, PrefixStore

from accel_plugins import validation
from accel_plugins.communicator import GroupInfo
from accel_plugins.engine import rendezvous, streams
from accel_plugins.engine.callbacks import Callbacks
from accel_plugins.engine.health import Health
from accel_plugins.engine.link import Link, declared_supports
from accel_plugins.engine.threads import Abandoned, call_with_timeout
from accel_plugins.errors import SetupError
from accel_plugins.plugin import Plugin
from accel_plugins.registry import registry

_CLOSE_SECONDS = 10


@dataclass(frozen=True)
class Connection:
    """A group's links. If the vendor has no ``transfer`` here, a host plugin provides the last two."""

    info: GroupInfo
    health: Health
    collectives: Link
    p2p: Link
    fallback: Link | None
    callbacks: Callbacks = field(default_factory=Callbacks)

    def links(self) -> list[Link]:
        return [self.p2p, self.collectives, *([self.fallback] if self.fallback else [])]


def connect(plugin: Plugin, info: GroupInfo, world_size: int) -> Connection:
    """Meet the other ranks, and connect to them."""
    label = f"{plugin.name} group {info.name!r}, rank {info.global_ranks[info.rank]}"
    communicator = validation.communicator_class(plugin)
    can_transfer = declared_supports(
        communicator, plugin.capabilities, "transfer", info.global_ranks, world_size
    )
    carrier = plugin if can_transfer else _host_plugin(plugin)
    timeout = info.timeout.total_seconds()
    deadline = time.monotonic() + timeout
    try:
        info = replace(info, store=rendezvous.meet(info.store, info.rank, info.size, timeout))
    except rendezvous.RanksMissing as missing:
        absent = [info.global_ranks[rank] for rank in missing.ranks]
        message = f"{label}: init timed out after {timeout:g} s. Ranks that never arrived: {absent}."
        raise DistBackendError(message) from None
    health = Health(label, info.store, info.rank, info.global_ranks)
    links: list[Link] = []

    def open_link(owner: Plugin, channel: Literal["collectives", "p2p"]) -> Link:
        own = replace(info, store=PrefixStore(f"{owner.name}/{channel}", info.store), channel=channel)
        if owner is not plugin:
            own = replace(own, device=torch.device("cpu"), pg_options=None)
        links.append(
            Link(validation.communicator_class(owner)(own), owner.capabilities, own, world_size, health)
        )
        return links[-1]

    def open_links() -> Connection:
        streams.make_current(info.device)
        collectives = open_link(plugin, "collectives")
        fallback = None if carrier is plugin else open_link(carrier, "collectives")
        return Connection(info, health, collectives, open_link(carrier, "p2p"), fallback)

    try:
        return call_with_timeout("init", open_links, max(deadline - time.monotonic(), timeout / 10))
    except BaseException as error:
        for link in list(links):
            close_quietly(link)
        if isinstance(error, Abandoned):
            problem = f"init timed out after {timeout:g} s inside {communicator.__name__}()."
            raise DistBackendError(f"{label}: {problem}") from None
        if isinstance(error, Exception) and not isinstance(error, SetupError):
            raise DistBackendError(f"{label}: init failed with {type(error).__name__}: {error}") from error
        raise


def close(link: Link) -> None:
    """Close a Communicator. One that never finishes closing is left behind."""

    def close_on_device() -> None:
        streams.make_current(link.device)
        link.communicator.close()

    with contextlib.suppress(Abandoned):
        call_with_timeout("close", close_on_device, _CLOSE_SECONDS)


def close_quietly(link: Link) -> None:
    with contextlib.suppress(Exception):
        close(link)


def _host_plugin(plugin: Plugin) -> Plugin:
    for other in registry.plugins():
        if isinstance(other, Plugin) and other.any_device and other is not plugin and other.installed():
            return other
    raise SetupError(
        f"backend {plugin.name!r} has no `transfer` for this group, and no installed plugin can carry its "
        "messages through the host. Write `transfer`, or reinstall accel-plugins."
    )
