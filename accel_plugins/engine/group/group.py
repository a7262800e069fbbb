"""One process group on one backend, from its connection to its end."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch.distributed import DistBackendError

from accel_plugins.api.communicator import Communicator, GroupInfo
from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import Plugin
from accel_plugins.engine import switches
from accel_plugins.engine.dispatch.channel import GRACE_SECONDS, Channel
from accel_plugins.engine.dispatch.collectives import CollectiveChannel
from accel_plugins.engine.dispatch.deferred import DeferredCheck
from accel_plugins.engine.dispatch.messages import Edge, MessageChannel
from accel_plugins.engine.dispatch.switch import MessageSwitch
from accel_plugins.engine.execution.callbacks import Callbacks
from accel_plugins.engine.execution.compiled_queue import CompiledQueue, compiled_module
from accel_plugins.engine.execution.python_queue import PythonQueue
from accel_plugins.engine.execution.work_queue import WorkQueue
from accel_plugins.engine.group import ending, lifetime, rendezvous
from accel_plugins.engine.group.connect import Connector, Note, goes_by_edges
from accel_plugins.engine.group.device import DeviceChoice
from accel_plugins.engine.planning.layout import Layout, among, island_name
from accel_plugins.engine.supervision import dump
from accel_plugins.engine.supervision.completions import Completions
from accel_plugins.engine.supervision.health import Health, log
from accel_plugins.engine.supervision.heartbeat import Participant
from accel_plugins.engine.supervision.recorder import History, Record, Recorder
from accel_plugins.engine.supervision.tracing import Tracer
from accel_plugins.engine.supervision.watchdog import Watch
from accel_plugins.engine.threads import Abandoned, call_with_timeout, is_programs_thread
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.engine.transport.devices import GroupDevices

DESTROYED = "the group has been destroyed. Make a new one."
#: How long a group that ends waits for a thread that aborts.
_THREAD_SECONDS = 0.2


class Group:
    """Meets the other ranks in ``info.store``, connects to them, and holds a channel for each kind of call.

    A group without a name gets one that all its ranks share. A device without an index is found out.

    :param participant: This rank's, if it has one already. It outlives the group: its holder must leave it.
    :param is_called_off: Ends the wait for the other ranks early.
    """

    #: Holds the group's watch until one thread takes it out, and so becomes the one to release the group.
    _watches: list[Watch]
    _is_closing = False
    #: The group has failed, and a call that had returned to the program may be spoilt.
    _is_in_doubt = False
    _deferred: DeferredCheck | None = None
    #: The global ranks that a Communicator had seen die when the group stopped.
    dead_ranks: frozenset[int] = frozenset()

    def __init__(
        self,
        plugin: Plugin,
        info: GroupInfo,
        world_size: int,
        participant: Participant | None = None,
        is_called_off: Callable[[], bool] = lambda: False,
    ) -> None:
        self.plugin, self.world_size = plugin, world_size
        #: The engine's C++, if the group is to take the compiled path.
        self.compiled = compiled_module(plugin)
        timeout, start = info.timeout.total_seconds(), time.monotonic()
        choice = DeviceChoice.of(info.device)
        own = Declaration(plugin, info.rank, info.global_ranks, world_size, choice.device)
        self.participant = participant or Participant(info.store, world_size)
        note = Note(
            island_name(plugin),
            choice.has_chosen(),
            switches.connects_eagerly(),
            self.participant.name,
            switches.check_setting(),
        )
        label = _label(plugin, info)
        meeting = rendezvous.meet(
            info.store, info.rank, info.global_ranks, timeout, label, json.dumps(note), is_called_off
        )
        notes = [Note(*json.loads(each)) for each in meeting.notes]
        if len({each.check_setting for each in notes}) > 1:
            raise SetupError(f"{label}: set ACCEL_PLUGINS_CHECK alike on all ranks.")
        self.participants, self.token = [each.participant for each in notes], meeting.token
        self.participant.groups[self.token] = info.size
        self._info = info = replace(info, name=info.name or meeting.token[:8])
        choice.begin(plugin, info.global_ranks[info.rank], world_size, any(each.has_chosen for each in notes))
        self._layout = layout = Layout(own, [each.island for each in notes])
        self.health = Health(
            _label(plugin, info),
            self.participant.client,
            self.participant.part_of_store(self.token),
            info.rank,
            info.global_ranks,
        )
        self._connector = Connector(
            layout, info, self.health, choice, self.participant, self.token, notes, is_called_off
        )
        self._build(notes)
        try:
            patience = max(start + timeout - time.monotonic(), timeout / 10)
            self._connector.start(self.collectives, self.messages.channels, meeting.store, patience)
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
            self.collectives.connect_now()
        if not (self._watches and self.collectives.transports):
            raise self.health.error()
        return self.collectives.transports[0].communicator

    def set_timeout(self, seconds: float) -> None:
        for channel in self._channels:
            channel.set_timeout(seconds)

    def is_busy(self) -> bool:
        """Note which calls have left their streams, and say whether any call has yet to end."""
        return any([each.queue.backlog() | each.is_on_stream() for each in self._channels])  # noqa: C419

    def wait_for_collectives(self, patience: float = float("inf")) -> None:
        """Block the host until every collective that was started has ended, or has failed."""
        if self._watches:
            self.collectives.wait_for(self.collectives.queue.unfinished(), patience)

    def shutdown(self, patience: float = float("inf"), because: str = DESTROYED) -> DistBackendError | None:
        """Let started work end, and release everything. Return a failure that the program has yet to see.

        :param patience: Doesn't hold for a call that is on a stream, which the program takes for made.
        """
        if not self._watches:
            return None
        health, self._is_closing = self.health, True
        was_busy = health.failure is None and self._owes_results()
        # Under an exception the peers may never come, and that exception is what the user is waiting for.
        if is_hurried := was_busy and ending.is_crashing():
            patience = min(patience, GRACE_SECONDS)
        self.wait_for_collectives(patience)
        deadline = time.monotonic() + min(patience, GRACE_SECONDS)
        for channel in list(self.messages.channels):
            channel.wait_for(channel.pending_sends(), max(deadline - time.monotonic(), 0))
        if not health.is_reported:
            self._finish_streams(0 if is_hurried else float("inf"))
        health.stop(because, "SUCCESS")
        is_unseen = self._is_in_doubt and not health.is_reported
        if is_unseen and self._raises_on_stream() and not (was_busy or health.has_wrong_results):
            is_unseen = ending.has_error(self.info.device, GRACE_SECONDS)
        self._release()
        return health.error() if is_unseen else None

    def abort(self) -> None:
        """Make every pending call raise, and release everything."""
        self.health.is_reported = True
        self.health.stop("the group was aborted. Destroy it and make a new one.", "COMM_ERROR")
        self._release()

    def disown(self) -> None:
        """In a forked child: leave everything to the parent."""
        self.health.failure = f"the group belongs to the process {os.getppid()}, which forked this one."
        self.health.is_disowned, self._watches = True, []

    @property
    def _channels(self) -> list[Channel]:
        return [self.collectives, *self.messages.channels]

    def _build(self, notes: Sequence[Note]) -> None:
        """Make the layers, with no Communicator yet."""
        plugin, info, layout, health = self.plugin, self._info, self._layout, self.health
        if len(layout.islands) > 1:
            self.compiled = None
        history = self.compiled.History if self.compiled else History
        self.recorder = Recorder(plugin.name, info.name, info.rank, info.global_ranks, history)
        self._devices = GroupDevices(lambda: layout.own.device)
        self.callbacks = Callbacks(self._devices.make_current, health, self.recorder)
        self.completions = Completions(health, self._devices.make_current, self.is_busy)
        capabilities = plugin.capabilities
        self.tracer = Tracer(
            self.recorder, self.completions, capabilities.supports_coalescing, capabilities.stream_ordered
        )
        timeout = info.timeout.total_seconds()
        queue = self._queue("collectives", self.recorder.collectives, timeout, layout.island, False)
        self.collectives = CollectiveChannel(layout, queue, self.recorder, self.tracer, timeout)
        carriers = []
        for carrier in layout.carriers():
            by_edges = goes_by_edges(carrier, notes)
            carriers.append(
                self._message_channel(carrier, carrier.capabilities.independent_p2p and not by_edges)
            )
            carriers[-1].make_edge = functools.partial(self._edge_channel, carrier) if by_edges else None
        self.messages = MessageSwitch(carriers, info.rank, layout.neighbours)
        for channel in self._channels:
            channel.settle_device = self._connector.settle_device

        health.owner = self
        dump.live.append(self.recorder)
        self._plugins = [each.plugin for each in (layout.island, layout.wire) if each is not None]
        checks: list[tuple[str, Callable[[], None]]] = [
            (f"checks of {each.name}", functools.partial(self._check, each)) for each in self._plugins
        ]
        if any(channel.compares_later for channel in self._channels):
            self._deferred = DeferredCheck(self.participant, self.token, self.recorder)
        may_be_lazy = any(each.make_edge for each in carriers) or not any(each.has_chosen for each in notes)
        ask_peers = self._ask_peers if self._deferred or may_be_lazy else None
        asks_store = len(layout.islands) > 1 or any(each.has_envelopes for each in carriers)
        self._watches = [
            Watch(
                health, self._running, checks, ask_peers, asks_store, self._pending_messages, self._activity
            )
        ]
        lifetime.add(self)

    def _message_channel(
        self, carrier: Declaration, is_concurrent: bool, edge: Edge | None = None
    ) -> MessageChannel:
        timeout = self.collectives.timeout
        queue = self._queue("p2p", self.recorder.messages, timeout, carrier, is_concurrent)
        return MessageChannel(self._layout, edge, queue, self.recorder, self.tracer, timeout)

    def _queue(
        self, name: str, history: History, timeout: float, declaration: Declaration, is_concurrent: bool
    ) -> WorkQueue:
        parts = name, declaration, self.health, self._devices, is_concurrent
        return (
            CompiledQueue(self.compiled, history, timeout, *parts) if self.compiled else PythonQueue(*parts)
        )

    def _edge_channel(self, carrier: Declaration, edge: Edge) -> MessageChannel:
        places = [carrier.global_ranks.index(self._info.global_ranks[rank]) for rank in sorted(edge)]
        channel = self._message_channel(among(carrier, places), False, edge)
        self._connector.add_edge(channel, edge)
        return channel

    def _pending_messages(self) -> list[Record]:
        return [each.records[0] for channel in self._channels[1:] for each in channel.queue.unfinished()]

    def _activity(self) -> float:
        count = self.recorder.collectives.count + self.recorder.messages.count
        return time.monotonic() if self._connector.is_waiting() else count

    def _ask_peers(self) -> None:
        self._connector.look()
        if deferred := self._deferred:
            deferred.look()

    def _check(self, plugin: Plugin) -> None:
        for channel in self._channels:
            channel.check(plugin)

    def _running(self) -> list[Record]:
        self.callbacks.expire(self.collectives.timeout)
        return [*self.collectives.running(), *self.messages.running()]

    def _owes_results(self) -> bool:
        try:
            return any(channel.owes_results() for channel in self._channels)
        except RuntimeError as error:  # the device itself has failed
            self.health.fail_with(error, None)
            return True

    def _raises_on_stream(self) -> bool:
        capabilities = [plugin.capabilities for plugin in self._plugins]
        return all(each.raises_on_stream for each in capabilities if each.stream_ordered)

    def _finish_streams(self, patience: float) -> None:
        """Wait for the calls that are on a stream, and find out whether they went well."""
        # The watchdog, which knows more, times out first. At exit it may have no thread to do so.
        health, patience = self.health, min(patience, self.collectives.timeout + 1)
        deadline = time.monotonic() + patience
        while health.failure is None and self._owes_results():
            if time.monotonic() > deadline:
                health.fail("a call was still on its stream when the group had to end", None, "TIMEOUT")
            time.sleep(0.002)
        deadline = time.monotonic() + GRACE_SECONDS

        def look() -> None:
            if any(each.is_in_doubt() for channel in self._channels for each in channel.ordered_streams()):
                for plugin in self._plugins:
                    self._check(plugin)
            if self._deferred is not None:
                self._deferred.settle(lambda: health.failure is not None or time.monotonic() > deadline)

        if health.failure is None and any(each.capabilities.stream_ordered for each in self._plugins):
            try:
                call_with_timeout("check", look, GRACE_SECONDS + 1)
            except Abandoned:
                pass
            except Exception as error:
                health.fail_with(error, None)

    # What Health calls.

    def take_stock(self) -> None:
        doubts = [each.is_in_doubt() for channel in self._channels for each in channel.ordered_streams()]
        self._is_in_doubt = any(doubts) or self.health.has_wrong_results

    def abort_transports(self) -> None:
        health = self.health
        self._is_in_doubt &= health.kind != "SUCCESS"
        if self._is_in_doubt and not (health.is_reported or is_programs_thread()):
            self._warn_of_undefined_results()
        for channel in self._channels:
            channel.queue.stop()
        # At an orderly end, idle Communicators are left to `close`, so that peers see a goodbye and no death.
        channels = [
            each for each in reversed(self._channels) if health.kind != "SUCCESS" or each.is_blocked()
        ]
        transports = [each for channel in channels for each in channel.transports]
        for transport in transports:
            transport.abort()
        for transport in transports:
            transport.wait_for_abort(_THREAD_SECONDS)
        self.dead_ranks = frozenset(rank for each in transports for rank in each.dead_ranks)

    def fail_pending(self) -> None:
        for channel in self._channels:
            with contextlib.suppress(
                Exception
            ):  # from the vendor's prepare_thread, once the calls have failed
                channel.fail_pending()

    def _warn_of_undefined_results(self) -> None:
        health, main = self.health, threading.main_thread().ident
        will_raise = self._is_closing or any(each.queue.thread_inside == main for each in self._channels)
        if not (will_raise or self._raises_on_stream() or health.is_handled or switches.handles_failures()):
            ending.end_process(health.error())
        log.error("%s The results of unfinished operations are undefined.", health.error())

    def _release(self) -> None:
        try:
            self._watches.pop().stop()
        except IndexError:  # another thread is doing this, or has done it
            return
        lifetime.remove(self)
        dump.live.remove(self.recorder)
        self._connector.release()
        unused = [transport for channel in reversed(self._channels) for transport in channel.stop()]
        self.callbacks.stop(GRACE_SECONDS)
        self.completions.stop(GRACE_SECONDS)
        self.health.release()
        self._deferred = None
        for transport in unused:
            try:
                transport.close(GRACE_SECONDS)
            except Exception as error:
                warnings.warn(f"{self.health.label}: close() raised {error!r}", stacklevel=2)


def _label(plugin: Plugin, info: GroupInfo) -> str:
    return f"{plugin.name} group{f' {info.name!r}' if info.name else ''}, rank {info.global_ranks[info.rank]}"
