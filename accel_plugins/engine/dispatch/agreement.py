"""Makes sure that the ranks are making the same collective call, before any tensor is changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from accel_plugins.api.communicator import Message, implements
from accel_plugins.engine.call import Call, Sizes
from accel_plugins.engine.dispatch.headers import (
    HEADER_BYTES,
    Flag,
    Header,
    HeaderForm,
    as_bytes,
    as_tensor,
    merged,
    split,
)
from accel_plugins.engine.dispatch.listing import listing, share_of_listing
from accel_plugins.engine.dispatch.packets import Packets
from accel_plugins.engine.execution.interpreter import Runner, interpret
from accel_plugins.engine.execution.lowering import NOWHERE, Lowering, NeedsPython, edges_of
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

    :param key: Stands for the operation whose callback made it. It is 0 for the program.
    :param overtakes: A callback that was attached earlier has not ended, and on another rank it may have.
    """

    key: int = 0
    overtakes: bool = False
    description: str = "the program"


class _Detour(Exception):
    """Leaves a route whose data travelled with the headers in vain. Its argument is the one to run."""


class CollectiveCheck:
    """Exchanges a short header for each collective, and the calls in full only if the headers differ.

    No message's size or peer depends on this rank's call, so the exchange is safe when the calls differ.

    :param fallback: If there is one, it joins all ranks, and carries the headers.
    """

    def __init__(self, transport: Transport, fallback: Transport | None) -> None:
        self.transport, self.fallback = transport, fallback
        self._carrier = carrier = fallback or transport
        self._rank, size = carrier.declaration.rank, carrier.declaration.size
        self._runners: dict[int, Runner] = {}
        self._turns = doubling_turns(self._rank, size)
        self.packets: Packets | None = None
        #: Returns headers that together stand for all ranks.
        self.exchange: Callable[[bytes], Sequence[bytes]] = self._all_gather
        if implements(type(carrier.communicator), "all_gather_bytes"):
            self.exchange = carrier.communicator.all_gather_bytes
        elif carrier.is_on_host and size <= FEW_RANKS:
            carries = size <= _ONE_STEP_RANKS and not carrier.capabilities.supports("all_reduce")
            self.packets = Packets(carrier, _CARRIED_BYTES * carries)
            self.exchange = self.packets.exchange
        elif size > FEW_RANKS or size.bit_count() == 1:  # at other sizes, doubling takes a step more
            self.exchange = self._merge_by_doubling

    def lower(self, lowering: Lowering, carried: Exchange | None) -> None:
        """Add the step that exchanges the headers, and with them these messages."""
        carrier, gather, code = self._carrier, None, None
        transfer, nbytes = None, 0
        packets: Sequence[object] = ()
        if self.packets is not None:
            edges = [(NOWHERE, peer, False) for peer in self.packets.peers]
            transfer, packets = lowering.messages(edges, self.fallback is not None)
            nbytes = HEADER_BYTES + self.packets.capacity
        elif self.fallback or (code := carrier.compiled_code("all_gather_bytes", torch.uint8, None)) is None:
            gather = lowering.in_python(lambda header: b"".join(self.exchange(header)))
        data = [(0, *edge) for edge in edges_of(carried)] if carried else []
        place = self._rank, carrier.declaration.size
        lowering.steps.append(("compare", gather, code or 0, *place, nbytes, transfer, packets, data))

    def listing(self, mine: str) -> str:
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
        if len(data) not in self._runners:
            route = plan_own_all_gather(len(data), carrier, on_fallback=self.fallback is not None)
            self._runners[len(data)] = interpret(route, self.transport, self.fallback)
        mine = as_tensor(data, carrier.device)
        self._runners[len(data)]([gathered := mine.new_empty(len(data) * carrier.size), mine])
        return split(as_bytes(gathered), len(data))


class Guard:
    """Puts the check before one plan's route. Only the thread that has the queue's turn uses it.

    :param route: ``None`` for a sparse call.
    :param scale: The largest unit that the route is given.
    :param uneven: For an all-to-all in equal parts, gives what to run if another rank's parts are not.
    """

    def __init__(
        self,
        check: CollectiveCheck,
        form: HeaderForm,
        route: Route | None,
        scale: int,
        runner: Runner,
        uneven: Callable[[Call], Runner],
    ) -> None:
        self._check, self._route, self._runner, self._uneven = check, route, runner, uneven
        packets = check.packets
        self._is_carried = bool(packets and route and packets.can_carry(route, scale, bool(check.fallback)))
        self.form = form if self._is_carried else form.with_flags(Flag.FOLLOWS)
        self._carrying: Runner | None = None
        if route and self._is_carried and any(isinstance(step, Exchange) for step in route.steps):
            self._carrying = interpret(route, check.transport, check.fallback, self._carry)
        self._header, self._origin = b"", Origin()

    def run(self, tensors: Sequence[Tensor], sizes: Sizes, origin: Origin = Origin()) -> None:  # noqa: B008
        self._header, self._origin = (
            self.form.fill(sizes, Flag.OVERTAKES * origin.overtakes, origin.key),
            origin,
        )
        if self._carrying is None:
            instead = self._detour(self._check.exchange(self._header)) or self._runner
        else:
            try:
                return self._carrying(tensors, sizes)
            except _Detour as detour:
                (instead,) = detour.args
        return instead(tensors, sizes)

    def settle(self, headers: bytes, tensors: Sequence[Tensor], sizes: Sizes) -> bool:
        """Judge the headers that C++ has exchanged. Return False if another route had to run, and has."""
        self._header, self._origin = self.form.fill(sizes), Origin()
        if instead := self._detour(split(headers, HEADER_BYTES)):
            instead(tensors, sizes)
        return instead is None

    def lower(self, lowering: Lowering) -> None:
        """Add the route's steps, and the check."""
        assert self._route is not None
        if not self._check.transport.is_on_host:
            raise NeedsPython
        if self._carrying is None:
            self._check.lower(lowering, None)
        for step in self._route.steps:
            is_carried = self._carrying is not None and isinstance(step, Exchange)
            self._check.lower(lowering, step) if is_carried else lowering.add(step)  # type: ignore[arg-type]

    def _carry(self, sends: Sequence[Message], recvs: Sequence[Message]) -> None:
        packets = self._check.packets
        assert packets is not None
        if instead := self._detour(packets.exchange(self._header, sends)):
            raise _Detour(instead)
        packets.deliver(recvs)

    def _detour(self, headers: Sequence[bytes]) -> Runner | None:
        """Return what to run in place of the route, if anything, or raise."""
        if headers.count(self._header) == len(headers) and not (self._route and self._route.counts):
            return None
        everyones, record = Header.read(merged(headers)), self._check.transport.current()
        assert record is not None
        if everyones.flags & Flag.OVERTAKES and everyones.flags & Flag.ORIGINS_DIFFER:
            calls = self._check.listing(f"{record.call}, from {self._origin.description}")
            raise ValueError(f"the ranks started this collective from different places:{calls}\n{RACE}")
        if everyones.is_mismatch:
            raise Mismatch(self._check.listing(str(record.call)))
        if not everyones.flags & Flag.FOLLOWS:
            return None
        if everyones.flags & Flag.UNEVEN and not Header.read(self._header).flags & Flag.UNEVEN:
            uneven = self._uneven(record.call)
            return lambda tensors, sizes: uneven(tensors)
        return self._runner if self._is_carried else None
