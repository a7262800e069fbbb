"""One process group on one backend, from its connection to its end."""

from __future__ import annotations

import functools
import json
import os
import time
import warnings
from collections.abc import Callable
from dataclasses import replace

from torch.distributed import Store

from accel_plugins.communicator import Communicator, GroupInfo
from accel_plugins.engine import switches
from accel_plugins.engine.dispatch.channel import GRACE_SECONDS
from accel_plugins.engine.dispatch.collectives import CollectiveChannel
from accel_plugins.engine.dispatch.messages import MessageChannel
from accel_plugins.engine.dispatch.switch import MessageSwitch
from accel_plugins.engine.execution.callbacks import Callbacks
from accel_plugins.engine.execution.concurrent import ConcurrentExecutor
from accel_plugins.engine.execution.lane import compiled_module
from accel_plugins.engine.execution.sequential import SequentialExecutor
from accel_plugins.engine.group import doorbell, lifetime, rendezvous
from accel_plugins.engine.group.connect import Connector, Note
from accel_plugins.engine.group.device import DeviceChoice
from accel_plugins.engine.planning.layout import Layout, island_name
from accel_plugins.engine.supervision import dump
from accel_plugins.engine.supervision.health import Health
from accel_plugins.engine.supervision.pulse import Seat
from accel_plugins.engine.supervision.recorder import Record, Recorder
from accel_plugins.engine.supervision.watchdog import Watch
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.engine.transport.devices import GroupDevices
from accel_plugins.plugin import Plugin

DESTROYED = "the group has been destroyed. Make a new one."
#: How long a group that ends waits for a thread that connects or aborts.
_THREAD_SECONDS = 0.2


class Group:
    """Meets the other ranks in ``info.store``, connects to them, and holds a channel for each kind of call.

    A group without a name gets one that all its ranks share. A device without an index is found out.

    :param seat: This rank's, if it has one already. It outlives the group, so the holder must leave it.
    :param is_called_off: Ends the wait for the other ranks early.
    """

    #: Holds the group's watch until one thread takes it out, and so becomes the one to release the group.
    _watches: list[Watch]

    def __init__(
        self,
        plugin: Plugin,
        info: GroupInfo,
        world_size: int,
        seat: Seat | None = None,
        is_called_off: Callable[[], bool] = lambda: False,
    ) -> None:
        self.plugin, self.world_size = plugin, world_size
        #: The engine's C++, if the group is to take the compiled path.
        self.compiled = compiled_module(plugin)
        timeout, start = info.timeout.total_seconds(), time.monotonic()
        choice = DeviceChoice.of(info.device)
        own = Declaration(plugin, info.rank, info.global_ranks, world_size, choice.device)
        self.seat = seat or Seat(info.store, world_size)
        bell = None if switches.connects_eagerly() else doorbell.acquire(info.store, self.seat, world_size)
        self._doorbell = bell
        try:
            trusts_store = bell is not None and (bell.is_warned or 0 in info.global_ranks)
            note = Note(
                island_name(plugin),
                choice.has_chosen(),
                choice.is_settled,
                bell.name if bell else "",
                trusts_store,
                self.seat.name,
            )
            meeting = rendezvous.meet(
                info.store,
                info.rank,
                info.global_ranks,
                timeout,
                _label(plugin, info),
                json.dumps(note),
                is_called_off,
            )
            notes = [Note(*json.loads(each)) for each in meeting.notes]
            self.seats, self.token = [each.seat for each in notes], meeting.token
            self.seat.groups[self.token] = info.size
            self._info = replace(info, name=info.name or meeting.token[:8])
            choice.begin(
                plugin, info.global_ranks[info.rank], world_size, any(each.has_chosen for each in notes)
            )
            self._build(Layout(own, [each.island for each in notes]), meeting.store, choice, is_called_off)
            self.health.ledger = self.seat.part_of_store(self.token)
        except BaseException:
            self._release_doorbell(False)
            raise
        try:
            self._connector.start(meeting, notes, bell, max(start + timeout - time.monotonic(), timeout / 10))
        except BaseException:
            self.abort()
            raise

    @property
    def info(self) -> GroupInfo:
        """Its device has no index until this rank's is settled."""
        device = self._connector.choice.device
        return self._info if self._info.device == device else replace(self._info, device=device)

    @property
    def communicator(self) -> Communicator:
        if self._watches and not self.collectives.transports:
            self._connector.settle_device(None)
            self.collectives.connect("get_communicator")
        if not (self._watches and self.collectives.transports):
            raise self.health.error()
        return self.collectives.transports[0].communicator

    def set_timeout(self, seconds: float) -> None:
        self._connector.set_timeout(seconds)
        for channel in self._channels:
            channel.set_timeout(seconds)

    def wait_for_collectives(self, patience: float = float("inf")) -> None:
        """Block the host until every collective that was started has ended, or has failed."""
        if self._watches:
            self.collectives.wait_for(self.collectives.unfinished(), patience)

    def shutdown(self, patience: float = float("inf"), because: str = DESTROYED) -> None:
        """Let started work end, and release everything."""
        if self._watches:
            self.wait_for_collectives(patience)
            for channel in self._message_channels:
                channel.wait_for(channel.pending_sends(), min(patience, GRACE_SECONDS))
            self._connector.leave(min(patience, GRACE_SECONDS))
            self.health.stop(because, "SUCCESS")
            self._release()

    def abort(self) -> None:
        """Make every pending call raise, and release everything."""
        self.health.stop("the group was aborted. Destroy it and make a new one.", "COMM_ERROR")
        self._release()

    def disown(self) -> None:
        """In a forked child: leave everything to the parent."""
        self.health.failure = f"the group belongs to the process {os.getppid()}, which forked this one."
        self.health.is_disowned, self._watches = True, []

    def _build(
        self, layout: Layout, store: Store, choice: DeviceChoice, is_called_off: Callable[[], bool]
    ) -> None:
        """Make the rooms, with no Communicator yet."""
        plugin, info, self._layout = self.plugin, self._info, layout
        self.health = health = Health(_label(plugin, info), store, info.rank, info.global_ranks)
        self.recorder = Recorder(plugin.name, info.name, info.rank, info.global_ranks)
        devices = GroupDevices(lambda: layout.own.device)
        self.callbacks = Callbacks(devices.make_current, health, self.recorder)
        shared = self.recorder, self.callbacks, info.timeout.total_seconds()
        self.collectives = CollectiveChannel(
            layout, SequentialExecutor("collectives", layout.island, health, devices), *shared
        )
        channels: list[MessageChannel] = []
        for carrier in layout.carriers():
            executor = ConcurrentExecutor if carrier.capabilities.independent_p2p else SequentialExecutor
            channels.append(MessageChannel(layout, store, executor("p2p", carrier, health, devices), *shared))
        self.messages = (
            MessageSwitch(channels[0], channels[1], layout.neighbours) if len(channels) > 1 else channels[0]
        )
        self._message_channels, self._channels = channels, [self.collectives, *channels]
        if len(layout.islands) > 1:
            self.compiled = None
        for channel in self._channels:
            channel.compiled = self.compiled
        self._connector = Connector(layout, info, health, choice, self.collectives, channels, is_called_off)

        health.on_failure = self._interrupt
        dump.live.append(self.recorder)
        plugins = [each.plugin for each in (layout.island, layout.wire) if each is not None]
        self._watches = [
            Watch(
                health,
                self._running,
                [(each.name, functools.partial(self._check, each)) for each in plugins],
                asks_store=len(layout.islands) > 1 or any(each.checks_through_store for each in channels),
                messages=lambda: [each.records[0] for channel in channels for each in channel.unfinished()],
                logs_failure=any(each.capabilities.stream_ordered for each in plugins),
            )
        ]
        lifetime.add(self)

    def _check(self, plugin: Plugin) -> None:
        for channel in self._channels:
            for transport in channel.transports:
                if transport.declaration.plugin is plugin:
                    transport.check()

    def _running(self) -> list[Record]:
        self.callbacks.expire(self.collectives.timeout)
        return [*self.collectives.running(), *self.messages.running()]

    def _interrupt(self) -> None:
        with self._connector.handover:
            for lane in filter(None, (channel.executor.lane for channel in self._channels)):
                lane.stop()
        # At an orderly end, idle Communicators are left to `close`, so that peers see a goodbye and no death.
        if self.health.kind != "SUCCESS" or any(channel.is_blocked() for channel in self._channels):
            with self._connector.handover:
                transports = [each for channel in reversed(self._channels) for each in channel.transports]
            for transport in transports:
                transport.abort()
            # A caller that is let go may change a tensor, which must then reach no peer.
            deadline = time.monotonic() + _THREAD_SECONDS
            for transport in transports:
                transport.wait_for_abort(max(deadline - time.monotonic(), 0))
        for channel in self._channels:
            channel.fail_pending()

    def _release(self) -> None:
        try:
            self._watches.pop().stop()
        except IndexError:  # another thread is doing this, or has done it
            return
        lifetime.remove(self)
        dump.live.remove(self.recorder)
        self._connector.leave(_THREAD_SECONDS)
        with self._connector.handover:
            self._connector.release()
        unused = [transport for channel in reversed(self._channels) for transport in channel.stop()]
        self.callbacks.stop(GRACE_SECONDS)
        self.health.release()
        for transport in unused:
            try:
                transport.close(GRACE_SECONDS)
            except Exception as error:
                warnings.warn(f"{self.health.label}: close() raised {error!r}", stacklevel=2)
        self._release_doorbell(self.health.kind == "SUCCESS")

    def _release_doorbell(self, in_good_order: bool) -> None:
        bell, self._doorbell = self._doorbell, None
        if bell is not None:
            bell.release(in_good_order)


def _label(plugin: Plugin, info: GroupInfo) -> str:
    return f"{plugin.name} group{f' {info.name!r}' if info.name else ''}, rank {info.global_ranks[info.rank]}"
