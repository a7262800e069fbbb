"""One process group on one backend, from its connection to its end."""

from __future__ import annotations

import os
import time
import warnings
from dataclasses import replace

from accel_plugins.communicator import Communicator, GroupInfo
from accel_plugins.engine.dispatch.channel import GRACE_SECONDS
from accel_plugins.engine.dispatch.collectives import CollectiveChannel
from accel_plugins.engine.dispatch.messages import MessageChannel
from accel_plugins.engine.execution.callbacks import Callbacks
from accel_plugins.engine.execution.concurrent import ConcurrentExecutor
from accel_plugins.engine.execution.sequential import SequentialExecutor
from accel_plugins.engine.group import lifetime, rendezvous
from accel_plugins.engine.group.connect import connect
from accel_plugins.engine.supervision import dump
from accel_plugins.engine.supervision.health import Health
from accel_plugins.engine.supervision.recorder import Record, Recorder
from accel_plugins.engine.supervision.watchdog import Watch
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.plugin import Plugin

DESTROYED = "the group has been destroyed. Make a new one."


class Group:
    """Meets the other ranks in ``info.store``, connects to them, and holds a channel for each kind of call.

    A group without a name gets one that all its ranks share.
    """

    def __init__(self, plugin: Plugin, info: GroupInfo, world_size: int) -> None:
        own = Declaration(plugin, info.rank, info.global_ranks, world_size, info.device)
        fallback, timeout, start = own.fallback(), info.timeout.total_seconds(), time.monotonic()
        store, token = rendezvous.meet(
            info.store, info.rank, info.global_ranks, timeout, _label(plugin, info)
        )
        self.plugin, self.world_size, self.info = (
            plugin,
            world_size,
            replace(info, name=info.name or token[:8]),
        )
        self.health = health = Health(_label(plugin, self.info), store, info.rank, info.global_ranks)
        patience = max(start + timeout - time.monotonic(), timeout / 10)
        *for_collectives, for_messages = connect(
            own, fallback, replace(self.info, store=store), health, patience
        )

        self.recorder = Recorder(plugin.name, self.info.name, info.rank, info.global_ranks)
        self.callbacks = Callbacks(info.device, health, self.recorder)
        shared = self.recorder, self.callbacks, timeout
        self.collectives = CollectiveChannel(
            for_collectives, SequentialExecutor("collectives", for_collectives[0], health), *shared
        )
        executor = ConcurrentExecutor if for_messages.capabilities.independent_p2p else SequentialExecutor
        self.messages = MessageChannel(
            own, store, [for_messages], executor("p2p", for_messages, health), *shared
        )
        self._channels = self.collectives, self.messages

        transports = [for_messages, *for_collectives]
        health.on_failure = self._interrupt
        dump.live.append(self.recorder)
        self._watches = [
            Watch(
                health,
                self._running,
                [(each.declaration.plugin.name, each.check) for each in transports],
                asks_store=self.messages.checks_through_store,
                logs_failure=any(each.capabilities.stream_ordered for each in transports),
            )
        ]
        lifetime.add(self)

    @property
    def communicator(self) -> Communicator:
        if not (self._watches and self.collectives.transports):
            raise self.health.error()
        return self.collectives.transports[0].communicator

    def set_timeout(self, seconds: float) -> None:
        self.collectives.timeout = self.messages.timeout = seconds

    def wait_for_collectives(self, patience: float = float("inf")) -> None:
        """Block the host until every collective that was started has ended, or has failed."""
        if self._watches:
            self.collectives.wait_for(list(self.collectives.executor.pending), patience)

    def shutdown(self, patience: float = float("inf"), because: str = DESTROYED) -> None:
        """Let started work end, and release everything."""
        if self._watches:
            self.wait_for_collectives(patience)
            self.messages.wait_for(self.messages.pending_sends(), min(patience, GRACE_SECONDS))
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

    def _running(self) -> list[Record]:
        self.callbacks.expire(self.collectives.timeout)
        return [*self.collectives.running(), *self.messages.running()]

    def _interrupt(self) -> None:
        # At an orderly end, idle Communicators are left to `close`, so that peers see a goodbye and no death.
        if self.health.kind != "SUCCESS" or any(channel.is_blocked() for channel in self._channels):
            for transport in (*self.messages.transports, *self.collectives.transports):
                transport.abort()
        for channel in self._channels:
            channel.fail_pending()

    def _release(self) -> None:
        try:
            self._watches.pop().stop()
        except IndexError:  # another thread is doing this, or has done it
            return
        lifetime.remove(self)
        dump.live.remove(self.recorder)
        unused = [transport for channel in reversed(self._channels) for transport in channel.stop()]
        self.callbacks.stop(GRACE_SECONDS)
        self.health.release()
        for transport in unused:
            try:
                transport.close(GRACE_SECONDS)
            except Exception as error:
                warnings.warn(f"{self.health.label}: close() raised {error!r}", stacklevel=2)


def _label(plugin: Plugin, info: GroupInfo) -> str:
    return f"{plugin.name} group{f' {info.name!r}' if info.name else ''}, rank {info.global_ranks[info.rank]}"
