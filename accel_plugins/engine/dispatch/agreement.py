"""Makes sure that the ranks are making the same collective call, before any tensor is changed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from accel_plugins.api.communicator import Message, implements
from accel_plugins.engine.call import Call
from accel_plugins.engine.dispatch.headers import HEADER_BYTES, Flag, Header, as_bytes, as_tensor, merged
from accel_plugins.engine.dispatch.listing import listing, share_of_listing
from accel_plugins.engine.dispatch.packets import Packets
from accel_plugins.engine.execution.interpreter import Program, interpret
from accel_plugins.engine.execution.route import Exchange, Route
from accel_plugins.engine.planning.algorithms.choice import FEW_RANKS
from accel_plugins.engine.planning.algorithms.links import doubling_turns
from accel_plugins.engine.planning.forms import plan_own_all_gather
from accel_plugins.engine.supervision.health import Mismatch
from accel_plugins.engine.transport.transport import Transport

#: Up to this many ranks a small collective is one exchange, whose data can travel with the headers.
_ONE_STEP_RANKS, _CARRIED_BYTES = 3, 2048

RACE = (
    "so their order depends on timing. Start them all from the program, or all from the callbacks of one "
    "group, or wait for a callback's future before the next call"
)


class Origin(NamedTuple):
    """Where a call was made, as far as the ranks can compare that.

    :param key: Stands for the operation whose callback made it. It is empty for the program.
    :param overtakes: A callback that was attached earlier has not ended, and on another rank it may have.
    """

    key: bytes = b""
    overtakes: bool = False
    description: str = "the program"


class Guard(NamedTuple):
    """A program, preceded by the check.

    :param run: Takes an ``Origin`` after the tensors.
    :param header: This rank's, for a call without an ``Origin``.
    :param detour: Is given all ranks' headers, joined. Returns what to run instead of the program, or raises.
    """

    run: Callable[..., None]
    header: bytes
    detour: Callable[[bytes], Program | None]


class _Detour(Exception):
    """Leaves a program whose data travelled with the headers in vain. Its argument is the one to run."""


class CollectiveCheck:
    """Exchanges a short header for each collective, and the calls in full only if the headers differ.

    No message's size or peer depends on this rank's call, so the exchange is safe when the calls differ.

    :param fallback: If there is one, it joins all ranks, and carries the headers.
    """

    def __init__(self, transport: Transport, fallback: Transport | None) -> None:
        self._transport, self._fallback = transport, fallback
        self._carrier = carrier = fallback or transport
        self._rank, size = carrier.declaration.rank, carrier.declaration.size
        self._programs: dict[int, Program] = {}
        self._turns = doubling_turns(self._rank, size)
        self._packets: Packets | None = None
        #: Returns headers that together stand for all ranks.
        self._exchange_headers: Callable[[bytes], Sequence[bytes]] = self._all_gather
        # C++ exchanges packets too, but carries no data in them.
        is_compilable = fallback is None and carrier.declaration.plugin.compiled_sources is not None
        if implements(type(carrier.communicator), "all_gather_bytes"):
            self._exchange_headers = carrier.communicator.all_gather_bytes
        elif carrier.is_on_host and (is_compilable or size <= _ONE_STEP_RANKS):
            self._packets = Packets(carrier, 0 if is_compilable else _CARRIED_BYTES)
            self._exchange_headers = self._packets.exchange
        elif size > FEW_RANKS or size.bit_count() == 1:  # at other sizes, doubling takes a step more
            self._exchange_headers = self._merge_by_doubling

    def guard(
        self, call: Call, route: Route | None, program: Program, uneven: Callable[[], Program]
    ) -> Guard:
        """Put the check before a program.

        :param route: ``None`` for a sparse call.
        :param uneven: For an all-to-all in equal parts, gives what to run if another rank's parts are not.
        """
        packets, exchange = self._packets, self._exchange_headers
        is_carried = bool(packets and route and packets.can_carry(route, self._fallback is not None))
        own = Header.of(call, route, self._rank)
        own = own._replace(flags=own.flags | Flag.FOLLOWS * (not is_carried))
        plain, has_counts = bytes(own), bool(route and route.counts)
        header, made_by = plain, None

        @functools.lru_cache(maxsize=1)
        def detour_for(origin: Origin | None, *headers: bytes) -> Program | None:
            everyones = Header.read(merged(headers))
            if everyones.flags & Flag.OVERTAKES and everyones.flags & Flag.ORIGINS_DIFFER:
                calls = self._listing(f"{call}, from {(origin or Origin()).description}")
                raise ValueError(f"the ranks started this collective from different places:{calls}\n{RACE}")
            if everyones.is_mismatch:
                raise Mismatch(self._listing(str(call)))
            if not everyones.flags & Flag.FOLLOWS:
                return None
            if everyones.flags & Flag.UNEVEN and not own.flags & Flag.UNEVEN:
                return uneven()
            return program if is_carried else None

        def judge(headers: Sequence[bytes]) -> Program | None:
            if not has_counts and headers.count(header) == len(headers):
                return None
            return detour_for(made_by, *map(bytes, headers))

        def carry(sends: Sequence[Message], recvs: Sequence[Message]) -> None:
            assert packets is not None
            if detour := judge(packets.exchange(header, sends)):
                raise _Detour(detour)
            packets.deliver(recvs)

        carrying = None
        if route and is_carried and any(isinstance(step, Exchange) for step in route.steps):
            carrying = interpret(route, self._transport, self._fallback, carry)

        def checked(tensors: Sequence[Tensor], origin: Origin | None = None) -> None:
            nonlocal header, made_by
            header, made_by = plain, origin
            if origin is not None:
                flags = own.flags | Flag.OVERTAKES * origin.overtakes
                header = bytes(own._replace(origin=origin.key, flags=flags))
            if carrying is None:
                return (judge(exchange(header)) or program)(tensors)
            try:
                return carrying(tensors)
            except _Detour as detour:
                (instead,) = detour.args
            return instead(tensors)

        return Guard(checked, plain, lambda joined: detour_for(None, *_split(joined, HEADER_BYTES)))

    def _listing(self, mine: str) -> str:
        global_ranks = self._carrier.declaration.global_ranks
        text = share_of_listing(mine, len(global_ranks))
        longest = max(map(int, self._all_gather(b"%16d" % len(text))))
        return listing(dict(zip(global_ranks, self._all_gather(text.ljust(longest)), strict=True)))

    def _merge_by_doubling(self, header: bytes) -> list[bytes]:
        """Return one header for all ranks. It is merged on the host, since a device may lack the kernels."""
        carrier = self._carrier
        theirs = torch.empty(len(header), dtype=torch.uint8, device=carrier.device)
        for peer, sends, receives, combines in self._turns:
            outgoing = [Message(as_tensor(header, carrier.device), peer)] if sends else []
            carrier.exchange(outgoing, [Message(theirs, peer)] if receives else [])
            if receives:
                header = merged([header, as_bytes(theirs)]) if combines else as_bytes(theirs)
        return [header]

    def _all_gather(self, data: bytes) -> list[bytes]:
        carrier = self._carrier.declaration
        if len(data) not in self._programs:
            route = plan_own_all_gather(len(data), carrier, on_fallback=self._fallback is not None)
            self._programs[len(data)] = interpret(route, self._transport, self._fallback)
        mine = as_tensor(data, carrier.device)
        self._programs[len(data)]([gathered := mine.new_empty(len(data) * carrier.size), mine])
        return _split(as_bytes(gathered), len(data))


def _split(joined: bytes, length: int) -> list[bytes]:
    return [joined[start : start + length] for start in range(0, len(joined), length)]
