"""Collectives of a group that has several islands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from accel_plugins.engine.call import Reduction, dtype_name
from accel_plugins.engine.execution.arithmetic import accumulator, needs_host
from accel_plugins.engine.execution.route import Copy, Exchange, Finish, Span, Start
from accel_plugins.engine.planning.composed import Algorithm
from accel_plugins.engine.planning.derived import Derived
from accel_plugins.engine.planning.draft import Draft
from accel_plugins.engine.planning.layout import among
from accel_plugins.engine.planning.leaders import Leaders, take_steps
from accel_plugins.engine.transport.declaration import Declaration

_REDUCING = ("all_reduce", "reduce", "reduce_scatter")
_DIVISIBLE = (torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)


class IslandRouter:
    """Finds algorithms, as ``Router`` does for one island. The wire takes the place of its fallback.

    :param own: The vendor's declaration for the whole group, as ``wire`` is the other backend's.
    """

    def __init__(
        self, draft: Draft, own: Declaration, wire: Declaration, islands: Sequence[Sequence[int]]
    ) -> None:
        self._draft, self._own, self._wire, self._islands = draft, own, wire, islands
        self._neighbours = next(island for island in islands if own.rank in island)

    def find(
        self, op: str, dtype: torch.dtype, device: torch.device, reduction: Reduction | None = None
    ) -> Algorithm:
        draft, wire = self._draft, self._wire
        draft.blocks_host = True
        draft.choose(
            "across islands",
            f"The plugin joins only one island's ranks, and {wire.plugin.name} joins the "
            f"{len(self._islands)} islands.",
        )
        if op == "barrier":
            return Derived(draft, wire, on_fallback=True).barrier
        wide = self._adding_dtype(dtype, reduction) if reduction else dtype
        if op in ("broadcast", "all_gather") or (reduction and self._adds_in_stages(wide, reduction)):
            draft.choose("through leaders", "What many ranks need or add up should cross only once.")
            leaders = Leaders(draft, self._own, wire, self._islands, wide, reduction)
            return getattr(leaders, op)
        draft.choose(
            "rank to rank",
            "An exact mean needs every rank's value." if reduction else "Each part has one destination.",
        )
        return functools.partial(self._rank_to_rank, getattr(Derived(draft, self._own, False), op))

    def _adding_dtype(self, dtype: torch.dtype, reduction: Reduction) -> torch.dtype:
        """Partial sums travel in a wide dtype, unless the vendor rounds its own to this one anyway."""
        if reduction.op not in ("sum", "product", "avg", "premul_sum"):
            return dtype
        # bfloat16 alone has the range to hold a sum whose mean fits.
        op = "sum" if (reduction.op, dtype) == ("avg", torch.bfloat16) else reduction.op
        is_native = op in ("sum", "product") and any(
            self._own.capabilities.find(each, dtype_name(dtype), op) for each in _REDUCING
        )
        return dtype if is_native or not self._own.limits.stores(accumulator(dtype)) else accumulator(dtype)

    def _adds_in_stages(self, wide: torch.dtype, reduction: Reduction) -> bool:
        can_divide = self._wire.device.type == "cpu" or not needs_host(self._own.limits, wide, "sum")
        return reduction.op != "avg" or (wide in _DIVISIBLE and can_divide)

    def _rank_to_rank(self, algorithm: Callable[..., None], *arguments: Any) -> None:
        """Give each of an algorithm's messages to the backend that reaches its peer."""
        draft, island = self._draft, among(self._own, self._neighbours)
        # Two kinds of message in one exchange must move at once, or ranks could wait for each other.
        is_split = island.supports("transfer") and self._wire.capabilities.independent_p2p
        places = {rank: place for place, rank in enumerate(self._neighbours)} if is_split else {}
        steps = take_steps(draft, algorithm, *arguments)
        draft.keep_scratch(steps)
        for step in steps:
            if not isinstance(step, Exchange):
                draft.steps.append(step)
                continue
            with draft.temporary_scratch():
                self._split(step, places)

    def _split(self, exchange: Exchange, places: dict[int, int]) -> None:
        """``places`` has the island's rank for each peer that the vendor is to reach."""
        draft = self._draft
        arrivals: list[Copy] = []

        def reachable(span: Span, device: torch.device, is_sent: bool) -> Span:
            if span.buffer.device.type == device.type:
                return span
            staged = draft.scratch(span.length, span.buffer.dtype, device)
            draft.copy(staged, span) if is_sent else arrivals.append(Copy(span, staged))
            return staged

        def part(is_far: bool) -> Exchange:
            device = (self._wire if is_far else self._own).device
            sends, recvs = (
                [
                    (reachable(span, device, is_sent), places.get(peer, peer))
                    for span, peer in edges
                    if (peer not in places) == is_far
                ]
                for is_sent, edges in ((True, exchange.sends), (False, exchange.recvs))
            )
            return Exchange(sends, recvs, is_far)

        far, near = part(is_far=True), part(is_far=False)
        parts = [each for each in (far, near) if each.sends or each.recvs]
        draft.steps += [*(parts if len(parts) == 1 else [Start(far), near, Finish()]), *arrivals]
