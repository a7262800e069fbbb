"""Makes a group's Communicators, and hands them to its channels."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.distributed import DistBackendError, PrefixStore, Store

from accel_plugins.api.communicator import GroupInfo
from accel_plugins.api.errors import SetupError
from accel_plugins.engine.dispatch.channel import Channel
from accel_plugins.engine.dispatch.collectives import CollectiveChannel
from accel_plugins.engine.dispatch.messages import Edge, MessageChannel
from accel_plugins.engine.group import construction
from accel_plugins.engine.group.device import DeviceChoice
from accel_plugins.engine.group.interruptible import InterruptibleStore
from accel_plugins.engine.planning.layout import Layout
from accel_plugins.engine.stores import AllGather, read_existing
from accel_plugins.engine.supervision import heartbeat
from accel_plugins.engine.supervision.health import Health
from accel_plugins.engine.threads import Abandoned, call_with_timeout
from accel_plugins.engine.transport import devices
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.engine.transport.transport import Transport

#: A rank that waits to connect looks after this many of the others. The rest hear of a failure from it.
_WATCHED_PEERS = 8
#: A peer may end as soon as its own side is connected, so this one gets a little longer.
_LEAVING_SECONDS = 0.5


class Note(NamedTuple):
    """What a rank tells the others when they meet.

    :param is_eager: It wants every Communicator made at once.
    :param participant: The name under which it answers a liveness probe.
    """

    island: str
    has_chosen: bool
    is_eager: bool
    participant: str
    check_setting: bool | None


def goes_by_edges(carrier: Declaration, notes: Sequence[Note]) -> bool:
    """Say whether each direction between two ranks gets a Communicator, and so a queue, of its own."""
    capabilities = carrier.capabilities
    needs_all_ranks = (
        capabilities.any_source
        or capabilities.ordered_launches
        or any(support.groups for support in capabilities.supports("transfer"))
    )
    if needs_all_ranks or any(note.is_eager for note in notes):
        return False
    # One for all ranks can't wait for a device to be chosen, since some rank may never send.
    is_device_open = carrier.device.type != "cpu" and not any(note.has_chosen for note in notes)
    return not capabilities.independent_p2p or (is_device_open and not capabilities.tags)


class Connector:
    """Makes at the start all that it can. The rest is the first step of the first call that needs it.

    :param token: Names the group's part of the store.
    :param is_called_off: Says that nobody waits for the group's start any more.
    """

    def __init__(
        self,
        layout: Layout,
        info: GroupInfo,
        health: Health,
        choice: DeviceChoice,
        participant: heartbeat.Participant,
        token: str,
        notes: Sequence[Note],
        is_called_off: Callable[[], bool],
    ) -> None:
        self._layout, self._health, self.choice = layout, health, choice
        self._has_stopped = lambda: health.failure is not None or is_called_off()
        self._info = replace(info, store=None)  # type: ignore[arg-type]
        self._participant, self._token, self._notes = participant, token, notes
        #: Some Communicator is left to a call.
        self.is_lazy = False
        #: For each connection that is being made, the group ranks that it waits for.
        self._awaited: dict[object, Sequence[int]] = {}
        self._seen_gone: dict[int, float] = {}
        self._next_look = 0.0

    def start(
        self,
        collectives: CollectiveChannel,
        carriers: Sequence[MessageChannel],
        store: Store,
        patience: float,
    ) -> None:
        notes, size = self._notes, self._info.size
        whole = [each for each in carriers if each.make_edge is None and each.declaration.size > 1]
        needs_devices = size > 1 and any(
            each.make_edge is None and each.declaration.device.type != "cpu" for each in carriers
        )
        is_now = needs_devices or any(note.has_chosen or note.is_eager for note in notes)
        self.is_lazy = not is_now or any(each.make_edge for each in carriers)
        if is_now:
            self.settle_device(None)
        else:
            barriers = itertools.count(1)

            def barrier() -> None:
                self._meet_first(next(barriers), "a barrier", math.inf)

            collectives.early_barrier = barrier
            collectives.connect = functools.partial(self._connect_collectives, collectives)

        def connect_all() -> None:
            for channel in (*[collectives] * is_now, *whole):
                self._connect(channel, store)

        try:
            call_with_timeout("init", connect_all, patience)
        except Abandoned:
            where = f"{self._layout.own.communicator_class.__name__}()"
            problem = f"init timed out after {self._info.timeout.total_seconds():g} s inside {where}."
            raise DistBackendError(f"{self._health.label}: {problem}") from None
        except SetupError:
            raise
        except Exception as error:
            problem = f"init failed with {type(error).__name__}: {error}"
            raise DistBackendError(f"{self._health.label}: {problem}") from error

    def add_edge(self, channel: MessageChannel, edge: Edge) -> None:
        channel.connect = functools.partial(self._connect_edge, channel, edge)

    def settle_device(self, wanted: torch.device | None) -> None:
        self.choice.settle(wanted)
        self._layout.move_to(self.choice.device)

    def is_waiting(self) -> bool:
        return bool(self._awaited)

    def look(self) -> None:
        """Raise if a rank that a connection is waiting for has failed, ended or left the group."""
        if (
            not self._awaited
            or (now := time.monotonic()) < self._next_look
            or self._participant.client.is_gone()
        ):
            return
        self._next_look = now + self._participant.period
        ranks = {rank for each in list(self._awaited.values()) for rank in each}
        participants = {rank: self._notes[rank].participant for rank in ranks}
        keys = {*map(self._left_key, ranks), *map(heartbeat.answer_key, participants.values())}
        try:
            found = read_existing(self._participant.store, sorted(keys))
        except RuntimeError:  # the connection itself will say that the store has failed
            return
        if failure := self._health.peer_failure():
            raise ConnectionError(f"connecting was abandoned by {failure}")
        for rank, participant in participants.items():
            has_left = self._left_key(rank) in found
            is_gone = (
                has_left
                or heartbeat.read_answer(found.get(heartbeat.answer_key(participant)), participant).state
                == "ended"
            )
            if is_gone and now - self._seen_gone.setdefault(rank, now) > _LEAVING_SECONDS:
                deed = "destroyed or aborted the group" if has_left else "died"
                raise ConnectionError(f"rank {self._info.global_ranks[rank]} has {deed}")

    def release(self) -> None:
        """Tell the others not to wait for this rank, and let a later group's device be chosen afresh."""
        if self.is_lazy:
            client, key = self._participant.client, self._left_key(self._info.rank)
            client.post(lambda: client.is_gone() or client.store.set(key, ""))  # type: ignore[func-returns-value]
        self.choice = DeviceChoice(self.choice.device)

    def _left_key(self, rank: int) -> str:
        return f"accel_plugins/{self._token}/left/{rank}"

    def _connect_collectives(self, channel: CollectiveChannel) -> None:
        with channel.connecting:
            if not channel.transports:
                with self._awaiting(range(self._info.size)):
                    seq = channel.recorder.collectives.count + 1
                    self._connect(channel, self._meet_first(seq, "another collective", channel.timeout))

    def _connect_edge(self, channel: MessageChannel, edge: Edge) -> None:
        with channel.connecting:
            if not channel.transports:
                store = self._part_of_store("{}>{}".format(*edge))
                with self._awaiting(edge), self._turn_to_construct(store, edge, channel.timeout):
                    self._connect(channel, store)

    @contextlib.contextmanager
    def _turn_to_construct(self, store: Store, edge: Edge, timeout: float) -> Iterator[None]:
        """Take the two ranks' locks, and only once both have come."""
        lock = construction.lock
        first, second = sorted(self._meet(store, edge, timeout, lock.name))
        with contextlib.ExitStack() as locks:
            for name in (first, second) if first != second else ():  # the ranks may be threads
                if name == lock.name:
                    locks.enter_context(lock.held(self._has_stopped))
                self._meet(PrefixStore(name, store), edge, timeout)
            yield

    def _meet_first(self, seq: int, kind: str, timeout: float) -> Store:
        """Meet for a collective that comes before any connection, and so has no header."""
        store, ranks = self._part_of_store(f"first/{seq}"), range(self._info.size)
        if (theirs := store.compare_set("kind", "", kind).decode()) != kind:
            what = f"mismatch in the collective with sequence number {seq}: {kind} here, {theirs} on a peer"
            self._health.fail(what, None)
            raise self._health.error()
        with self._awaiting(ranks):
            self._meet(store, ranks, timeout)
        return store

    def _part_of_store(self, name: str) -> Store:
        if self._participant.client.is_gone():
            raise ConnectionError(
                "the store is gone, and connecting needs it. With ACCEL_PLUGINS_EAGER=1 a group makes all "
                "its connections at its start"
            )
        return self._participant.part_of_store(f"{self._token}/{name}")

    @contextlib.contextmanager
    def _awaiting(self, ranks: Sequence[int]) -> Iterator[None]:
        place, steps, wait = (
            ranks.index(self._info.rank),
            range(1, min(len(ranks), _WATCHED_PEERS + 1)),
            object(),
        )
        try:
            self._awaited[wait] = [ranks[(place + step) % len(ranks)] for step in steps]
            yield
        finally:
            del self._awaited[wait]

    def _meet(self, store: Store, ranks: Sequence[int], timeout: float, note: str = "") -> list[str]:
        """The ranks meet first, since nothing interrupts a constructor that waits for an absent one."""
        deadline = time.monotonic() + timeout
        everyone = AllGather(store, ranks)
        everyone.arrive(self._info.rank, note)
        if notes := everyone.wait(lambda: self._has_stopped() or time.monotonic() > deadline):
            return notes
        if self._health.failure is None:
            absent = [self._info.global_ranks[rank] for rank in everyone.absent()]
            what = f"connecting timed out after {timeout:g} s. Ranks that never arrived: {absent}"
            self._health.fail(what, None, "TIMEOUT")
        raise self._health.error()

    def _connect(self, channel: Channel, store: Store) -> None:
        wire = self._layout.wire if channel.kind == "collectives" else None
        declarations = [channel.declaration, wire] if wire else [channel.declaration]
        devices.make_current(channel.declaration.device)
        transports: list[Transport] = []
        try:
            for declaration in declarations:
                transports.append(
                    Transport(declaration, self._info_for(declaration, channel, store), self._health)
                )
            with self._health.lock:  # so that a failure finds either all of them or none
                if self._health.failure is not None:
                    raise self._health.error()
                channel.attach(transports)
        except BaseException:
            for transport in transports:
                with contextlib.suppress(Exception):
                    transport.close(0)
            raise

    def _info_for(self, declaration: Declaration, channel: Channel, store: Store) -> GroupInfo:
        layout, info = self._layout, self._info
        is_own = declaration.plugin is layout.own.plugin
        island = f"-{layout.islands.index(layout.neighbours)}" if is_own and len(layout.islands) > 1 else ""
        store = PrefixStore(f"{declaration.plugin.name}{island}/{channel.kind}", store)
        # A library may tell its communicators apart by their names.
        edge = "-{}to{}".format(*channel.edge) if isinstance(channel, MessageChannel) and channel.edge else ""
        return replace(
            info,
            store=InterruptibleStore(store, info.size, self._has_stopped)
            if heartbeat.is_shared(store)
            else store,
            rank=declaration.rank,
            size=declaration.size,
            global_ranks=declaration.global_ranks,
            name=info.name + island + edge,
            device=declaration.device,
            channel=channel.kind,
            pg_options=info.pg_options if is_own else None,
        )
