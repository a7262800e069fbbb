"""Which backend joins which of a group's ranks.

``forms.plan(call, layout.own, layout.wire, layout.islands)`` gives a call's route.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import torch

from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import Plugin
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.loading.registry import registry

_WIRE_VARIABLE = "ACCEL_PLUGINS_BETWEEN_ISLANDS"


class Layout:
    """A group's islands. An island is the ranks that the vendor's Communicator can join.

    :param own: The vendor's declaration for the whole group.
    :param names: The name of each rank's island.
    """

    def __init__(self, own: Declaration, names: Sequence[str]) -> None:
        by_name: dict[str, list[int]] = {}
        for rank, name in enumerate(names):
            by_name.setdefault(name, []).append(rank)
        self.own, self.islands, self.neighbours = own, list(by_name.values()), by_name[names[own.rank]]
        #: The vendor's declaration for this rank's island.
        self.island = among(own, self.neighbours)
        #: The backend that joins all ranks, where the vendor's can't carry every message itself.
        self.wire = _between_islands(own, self.island) if len(self.islands) > 1 else own.fallback()

    def move_to(self, device: torch.device) -> None:
        """Give the declarations this rank's device, which is known later than they are."""
        for declaration in (self.own, self.island, self.wire):
            if declaration is not None and declaration.device.type == device.type:
                declaration.device = device

    def carriers(self) -> list[Declaration]:
        """Return what carries the user's messages: one backend, or one inside islands and one between."""
        if self.wire is None:
            return [self.island]
        # A receive from any source must be posted in one place, so there the wire takes every message.
        if self.island.supports("transfer") and not self.own.capabilities.any_source:
            return [self.island, self.wire]
        return [self.wire]


def among(declaration: Declaration, ranks: Sequence[int]) -> Declaration:
    """Return the declaration for some of a group's ranks, this one included."""
    if len(ranks) == declaration.size and list(ranks) == sorted(ranks):
        return declaration
    global_ranks = tuple(declaration.global_ranks[rank] for rank in ranks)
    place = ranks.index(declaration.rank)
    return Declaration(declaration.plugin, place, global_ranks, declaration.world_size, declaration.device)


def island_name(plugin: Plugin) -> str:
    """Return a name that the ranks of this rank's island share."""
    if plugin.capabilities.multi_host:
        return ""
    if name := os.environ.get("ACCEL_PLUGINS_ISLAND"):
        return f"named {name}"
    # Ranks that differ in any of these can't share memory.
    facts: list[object] = [socket.gethostname(), os.getuid()]
    with contextlib.suppress(OSError):
        facts += [os.readlink("/proc/self/ns/pid"), os.readlink("/proc/self/ns/ipc")]
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()


def _between_islands(own: Declaration, island: Declaration) -> Declaration:
    chosen = os.environ.get(_WIRE_VARIABLE)
    name = chosen or own.plugin.between_islands
    fitting = [
        each
        for each in registry.plugins()
        if isinstance(each, Plugin)
        and each.capabilities.multi_host
        and each.device_type in ("cpu", own.device.type)
        and each.installed()
    ]
    for plugin in fitting:
        if plugin.name == name if name else plugin.any_device:
            device = own.device if plugin.device_type == own.device.type else torch.device("cpu")
            wire = Declaration(plugin, own.rank, own.global_ranks, own.world_size, device)
            if wire.supports("transfer") and (device.type == "cpu" or island.supports("transfer")):
                return wire
    source = _WIRE_VARIABLE if chosen else "its plugin's `between_islands`"
    raise SetupError(
        f"backend {own.plugin.name!r} joins only one host's ranks, and this group has several islands. "
        + (f"{source} names {name!r}, which can't join them. " if name else "")
        + f"Set {_WIRE_VARIABLE} to a backend that is built with the SDK, spans hosts and has `transfer`, "
        f"on the CPU if {own.plugin.name!r} has no `transfer`. Installed: "
        f"{', '.join(sorted(each.name for each in fitting if each.name != name)) or 'none'}."
    )
