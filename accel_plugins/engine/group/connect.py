"""Makes a group's Communicators, each when it is first needed, and hands them to the channels."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch.distributed import DistBackendError, PrefixStore, Store

from accel_plugins.communicator import GroupInfo
from accel_plugins.engine.dispatch.collectives import CollectiveChannel
from accel_plugins.engine.dispatch.messages import MessageChannel
from accel_plugins.engine.group.device import DeviceChoice
from accel_plugins.engine.group.doorbell import Doorbell
from accel_plugins.engine.group.interruptible import InterruptibleStore
from accel_plugins.engine.group.opening import Opening
from accel_plugins.engine.group.rendezvous import Meeting
from accel_plugins.engine.planning.layout import Layout, among
from accel_plugins.engine.stores import own_connection, poll
from accel_plugins.engine.supervision import pulse
from accel_plugins.engine.supervision.health import Health
from accel_plugins.engine.threads import Abandoned, call_with_timeout
from accel_plugins.engine.transport import devices
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.engine.transport.transport import Transport
from accel_plugins.errors import SetupError

Kind = Literal["collectives", "p2p"]
_READY, _MOVED = "ready", "moved"


class Note(NamedTuple):
    """What a rank tells the others when they meet.

    :param doorbell: Its name, or nothing if this rank wants all Communicators made at once.
    :param trusts_store: The store will not end without warning.
    :param seat: The name under which it answers a roll call.
    """

    island: str
    has_chosen: bool
    is_settled: bool
    doorbell: str
    trusts_store: bool
    seat: str
    check_setting: bool | None


class Connector:
    """Those for messages are made when a rank first needs them.

    Those for collectives are made at the start if the devices are known or likely. They are made anew, or for
    the first time, once the ranks' first calls have shown which the devices are.

    :param is_called_off: Says that nobody waits for the group's start any more.
    """

    def __init__(
        self,
        layout: Layout,
        info: GroupInfo,
        health: Health,
        choice: DeviceChoice,
        collectives: CollectiveChannel,
        messages: Sequence[MessageChannel],
        is_called_off: Callable[[], bool],
    ) -> None:
        self._layout, self._health, self.choice = layout, health, choice
        self._has_stopped = lambda: health.failure is not None or is_called_off()
        self._info = replace(info, store=None)  # type: ignore[arg-type]
        self._collectives, self._messages = [collectives], list(messages)
        self._openings: dict[str, Opening] = {}
        #: Held while transports are handed over, so that a failure finds either all of them or none.
        self.handover = threading.RLock()
        for channel in (collectives, *messages):
            channel.settle_device = self.settle_device
            channel.connect = functools.partial(
                self._wait, "collectives" if channel is collectives else "p2p"
            )

    def start(
        self, meeting: Meeting, notes: Sequence[Note], doorbell: Doorbell | None, patience: float
    ) -> None:
        """Make what is needed at once, and get ready to make the rest."""
        names = [note.doorbell for note in notes]
        if doorbell is None or not all(names) or not any(note.trusts_store for note in notes):
            self.settle_device(None)
            self._open_now(["collectives", "p2p"], meeting.store, patience)
            return
        doorbell.known.update(names)
        doorbell.is_warned = True
        self._defer("p2p", meeting.token, doorbell, names)
        if any(note.has_chosen for note in notes):
            self._open_now(["collectives"], meeting.store, patience)
        else:
            self._collectives[0].early_barrier = functools.partial(
                _meet_in_store, meeting.store, self._info.size, self._health, itertools.count()
            )
        if not all(note.is_settled for note in notes):
            self._defer("collectives", meeting.token, doorbell, names)

    def _defer(self, kind: Kind, token: str, doorbell: Doorbell, doorbells: Sequence[str]) -> None:
        self._openings[kind] = Opening(
            f"{token}/{kind}",
            doorbell,
            doorbells,
            self._info,
            self._health,
            functools.partial(self._answer, kind),
            functools.partial(self._open, kind),
        )

    def _open_now(self, kinds: Sequence[Kind], store: Store, patience: float) -> None:
        def open_all() -> None:
            for kind in kinds:
                self._open(kind, store, dict.fromkeys(range(self._info.size), _READY))

        try:
            call_with_timeout("init", open_all, patience)
        except Abandoned:
            where = f"{self._layout.own.communicator_class.__name__}()"
            problem = f"init timed out after {self._info.timeout.total_seconds():g} s inside {where}."
            raise DistBackendError(f"{self._health.label}: {problem}") from None
        except SetupError:
            raise
        except Exception as error:
            problem = f"init failed with {type(error).__name__}: {error}"
            raise DistBackendError(f"{self._health.label}: {problem}") from error

    def settle_device(self, wanted: torch.device | None) -> None:
        self.choice.settle(wanted)
        self._layout.move_to(self.choice.device)

    def set_timeout(self, seconds: float) -> None:
        for opening in self._openings.values():
            opening.timeout = seconds

    def leave(self, patience: float) -> None:
        for opening in list(self._openings.values()):
            opening.leave(patience)

    def release(self) -> None:
        """Let go of the store and the channels, and let a later group's device be chosen afresh."""
        self._collectives, self._messages = [], []
        self._openings, self.choice = {}, DeviceChoice(self.choice.device)

    def _wait(self, kind: Kind, what: str) -> None:
        if opening := self._openings.get(kind):
            opening.wait(what)
        if self._health.failure is not None:
            raise self._health.error()

    def _answer(self, kind: Kind, is_overdue: bool) -> str | None:
        # A collective is called on every rank in the end, but a message may never be.
        if not self.choice.settle_unasked(is_overdue, may_guess=kind == "p2p"):
            return None
        made_for = [each.device for channel in self._collectives for each in channel.transports[:1]]
        return _READY if made_for == [self.choice.device] else _MOVED

    def _open(self, kind: Kind, store: Store, answers: Mapping[int, str]) -> None:
        choice = self.choice
        self._layout.move_to(choice.device if choice.is_settled else choice.likely or choice.device)
        (self._open_messages if kind == "p2p" else self._open_collectives)(store, answers)

    def _open_collectives(self, store: Store, answers: Mapping[int, str]) -> None:
        if gone := sorted(set(range(self._info.size)).difference(answers)):
            raise ConnectionError(f"rank {self._info.global_ranks[gone[0]]} has destroyed the group")
        declarations = [each for each in (self._layout.island, self._layout.wire) if each is not None]
        for channel in self._collectives:
            if channel.transports and _MOVED not in answers.values():
                return
            with self.handover:
                outdated, channel.transports = channel.transports, []
            for transport in outdated:
                transport.close(0)
            self._make("collectives", store, declarations, channel.attach)

    def _open_messages(self, store: Store, ranks: Iterable[int]) -> None:
        present = {self._info.global_ranks[rank]: rank for rank in ranks}
        for channel in self._messages:
            carrier = channel.declaration
            places = [place for place, rank in enumerate(carrier.global_ranks) if rank in present]
            declarations = [among(carrier, places)] if len(places) > 1 else []
            if declarations and not declarations[0].supports("transfer"):
                raise ConnectionError(
                    "some ranks have destroyed the group, and `transfer` can't join the rest"
                )
            members = [present[carrier.global_ranks[place]] for place in places]
            self._make("p2p", store, declarations, functools.partial(channel.attach_ranks, members))

    def _make(
        self,
        kind: Kind,
        store: Store,
        declarations: Sequence[Declaration],
        hand_over: Callable[[list[Transport]], None],
    ) -> None:
        devices.make_current(self._layout.own.device)
        transports: list[Transport] = []
        try:
            for declaration in declarations:
                transports.append(
                    Transport(declaration, self._info_for(declaration, kind, store), self._health)
                )
            with self.handover:
                if self._health.failure is not None:
                    raise self._health.error()
                hand_over(transports)
        except BaseException:
            for transport in transports:
                with contextlib.suppress(Exception):
                    transport.close(0)
            raise

    def _info_for(self, declaration: Declaration, kind: Kind, store: Store) -> GroupInfo:
        layout, info = self._layout, self._info
        is_own = declaration.plugin is layout.own.plugin
        island = f"-{layout.islands.index(layout.neighbours)}" if is_own and len(layout.islands) > 1 else ""
        store = PrefixStore(f"{declaration.plugin.name}{island}/{kind}", store)
        if kind in self._openings or pulse.is_shared(store):
            is_older = declaration.plugin.api_version < 2  # it may count on a store that is torch's
            store = (
                own_connection(store) if is_older else InterruptibleStore(store, info.size, self._has_stopped)
            )
        return replace(
            info,
            store=store,
            rank=declaration.rank,
            size=declaration.size,
            global_ranks=declaration.global_ranks,
            name=info.name + island,
            device=declaration.device,
            channel=kind,
            pg_options=info.pg_options if is_own else None,
        )


def _meet_in_store(store: Store, size: int, health: Health, numbers: Iterator[int]) -> None:
    key = f"barrier/{next(numbers)}"
    if store.add(f"{key}/arrived", 1) == size:
        store.set(key, "")
    poll(lambda: store.check([key]), size, lambda: health.failure is not None)
