"""One process group on one backend, from its connection to its end."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable

from accel_plugins.communicator import Communicator, GroupInfo
from accel_plugins.engine import connect, recorder, switches, watchdog
from accel_plugins.engine.collective_channel import CollectiveChannel
from accel_plugins.engine.link import Link
from accel_plugins.engine.message_channel import MessageChannel
from accel_plugins.engine.monitor import Monitor
from accel_plugins.engine.operation import Operation
from accel_plugins.engine.recorder import Recorder
from accel_plugins.engine.threads import call_with_timeout, start_daemon
from accel_plugins.plugin import Plugin

#: How long an aborted call gets to return, and a send that nobody waited for to leave.
_GRACE_SECONDS = 5.0
_warned_of_host: set[str] = set()


class Group:
    def __init__(self, plugin: Plugin, info: GroupInfo, world_size: int) -> None:
        connection = connect.connect(plugin, info, world_size)
        self.plugin, self.world_size = plugin, world_size
        self.rank, self.global_ranks, self.device = info.rank, info.global_ranks, info.device
        self.health = connection.health
        self.recorder = Recorder(plugin.name, info.name, info.rank, info.global_ranks)
        self._links = connection.links()
        self._channels: tuple[CollectiveChannel, MessageChannel] | None = (
            CollectiveChannel(connection, self.recorder, plugin.any_device, self._warn_of_host),
            MessageChannel(connection, self.recorder, plugin.any_device, self._warn_of_host),
        )
        self._aborts: dict[Link, threading.Thread] = {}
        self._releasing = threading.Lock()
        self._callbacks = connection.callbacks
        self._monitor: Monitor | None = Monitor(
            connection, self._channels, self.messages.checks_through_store
        )
        self.health.on_failure = self._interrupt
        recorder.live.append(self.recorder)
        watchdog.watch(self, self._monitor)

    @property
    def collectives(self) -> CollectiveChannel:
        if self._channels is None:
            raise self.health.error()
        return self._channels[0]

    @property
    def messages(self) -> MessageChannel:
        if self._channels is None:
            raise self.health.error()
        return self._channels[1]

    @property
    def communicator(self) -> Communicator:
        return self.collectives.link.communicator

    def set_timeout(self, seconds: float) -> None:
        self.collectives.timeout = self.messages.timeout = seconds

    def wait_for_collectives(self, patience: float = float("inf")) -> None:
        """Block the host until every collective that was started has ended, or has failed."""
        if self._channels is None:
            return
        deadline = time.monotonic() + patience
        _wait_for(self._channels[0].lane.pending(), deadline)
        if self.health.failure is None:
            _wait_for_device(
                [order.drain for order in self._channels[0].orders()],
                min(patience, self._channels[0].timeout),
            )

    def shutdown(self, patience: float = float("inf")) -> None:
        """Let started work end, and release everything."""
        if (channels := self._channels) is None:
            return
        self.wait_for_collectives(patience)
        sends = [each for each in channels[1].lane.pending() if any(r.call.inputs for r in each.records)]
        _wait_for(sends, time.monotonic() + min(patience, _GRACE_SECONDS))
        if self.health.failure is None:
            _wait_for_device([order.drain for order in channels[1].orders()], min(patience, _GRACE_SECONDS))
        self.health.on_failure = self._interrupt_blocked_calls
        self.health.stop("the group has been destroyed. Make a new one.")
        self._release()

    def abort(self) -> None:
        """Make every pending call raise, and release everything."""
        self.health.stop("the group was aborted. Destroy it and make a new one.")
        self._release()

    def disown(self) -> None:
        """In a forked child: leave everything to the parent."""
        self.health.failure = f"the group belongs to the process {os.getppid()}, which forked this one."
        self._inherited, self._channels = self._channels, None

    def _interrupt(self) -> None:
        self._abort(self._links)

    def _interrupt_blocked_calls(self) -> None:
        """Leave idle Communicators to ``close``, so that peers see a goodbye and not a death."""
        if (channels := self._channels) is not None:
            is_busy = any(channel.is_blocked() for channel in channels)
            self._abort(self._links if is_busy else [])

    def _abort(self, links: Iterable[Link]) -> None:
        for link in links:
            if link.capabilities.abort:
                self._aborts[link] = start_daemon("abort", link.communicator.abort)
        if (channels := self._channels) is not None:
            for channel in channels:
                channel.lane.fail_pending()
            for operation in channels[1].loopback.pending():
                operation.finish(self.health.error(operation.records[0]))

    def _release(self) -> None:
        with self._releasing:
            channels, self._channels = self._channels, None
            monitor, self._monitor = self._monitor, None
        if channels is None or monitor is None:
            return
        watchdog.forget(self)
        recorder.live.remove(self.recorder)
        links, self._links = self._links, []
        in_use: list[Link] = []
        for channel in channels:
            is_lost = channel.is_blocked() and not channel.link.capabilities.abort
            if not channel.lane.stop(0.2 if is_lost else _GRACE_SECONDS):
                in_use += [channel.link] if channel is channels[1] else links[1:]
        while self._aborts:
            link, thread = self._aborts.popitem()
            thread.join(_GRACE_SECONDS)
            in_use += [link] * thread.is_alive()
        for channel in channels:
            # Until an aborted call has left its stream it may use its tensors, and its Communicator.
            patience = _GRACE_SECONDS if channel.link.capabilities.abort else 0.2
            _wait_for_device([order.retire for order in channel.orders()], patience)
            if not all(order.is_idle_within(patience) for order in channel.orders()):
                in_use.append(channel.link)
        in_use += [] if monitor.stop(1.0) else links
        self._callbacks.stop(_GRACE_SECONDS)
        self.health.release()
        for link in links:
            if link not in in_use:
                try:
                    connect.close(link)
                except Exception as error:
                    warnings.warn(f"{self.health.label}: close() raised {error!r}", stacklevel=2)

    def _warn_of_host(self, what: str) -> None:
        switches.permit_derived(what)
        if self.plugin.name not in _warned_of_host:
            _warned_of_host.add(self.plugin.name)
            warnings.warn(
                f"backend {self.plugin.name!r} can't do {what} itself, so that and anything else that it "
                "lacks goes through host memory, which is slow.",
                stacklevel=2,
            )


def _wait_for(operations: Iterable[Operation], deadline: float) -> None:
    for operation in operations:
        while not operation.done and (remaining := deadline - time.monotonic()) > 0:
            operation.pause(min(remaining, 1.0))


def _wait_for_device(waits: Iterable[Callable[[], None]], patience: float) -> None:
    for wait in waits:
        with contextlib.suppress(Exception):  # the watchdog reports what went wrong
            call_with_timeout("drain", wait, patience)
