"""Collectives in three stages: inside each island, between one leader from each, and inside again.

A tensor is cut into chunks, whose leaders differ, so that every rank's link is used. While one round of
chunks crosses, the islands finish the round before it and prepare the next.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from accel_plugins.engine.call import Reduction
from accel_plugins.engine.execution.route import Divide, Exchange, Finish, Reduce, Scale, Span, Start, Step
from accel_plugins.engine.planning.derived import SMALL_BYTES, Derived
from accel_plugins.engine.planning.draft import Draft
from accel_plugins.engine.planning.layout import among
from accel_plugins.engine.planning.router import Router
from accel_plugins.engine.transport.declaration import Declaration

_CHUNK_BYTES = 1 << 20
#: The most chunks in a round.
_STRIPES = 8
#: Plans one chunk. It pauses once it has its memory, and again before and after the stage between islands.
Stages = Iterator[None]


class Leaders:
    """Adds a collective's steps to a draft. The public methods take what Communicator's take, with spans.

    :param wide: The dtype in which partial results travel.
    """

    def __init__(
        self,
        draft: Draft,
        own: Declaration,
        wire: Declaration,
        islands: Sequence[Sequence[int]],
        wide: torch.dtype,
        reduction: Reduction | None,
    ) -> None:
        self._draft, self._wire, self._wide, self._reduction = draft, wire, wide, reduction
        self._rank, self._size, self._islands = own.rank, own.size, islands
        self._home = next(index for index, island in enumerate(islands) if own.rank in island)
        self._neighbours = islands[self._home]
        #: Parts that differ by rank are held in this order: by island, starting with this rank's.
        self._from_home = [*islands[self._home :], *islands[: self._home]]
        self._island = island = among(own, self._neighbours)
        self._router = Router(
            draft, island, None if island.supports("transfer") else among(wire, self._neighbours)
        )
        self._op = "sum" if reduction is None or reduction.op in ("avg", "premul_sum") else reduction.op
        self._stripes = min(max(map(len, islands)), _STRIPES)
        self._buffers: dict[int, Span] = {}
        self._declarations: dict[tuple[int, ...], Declaration] = {}

    def broadcast(self, tensor: Span, root: int) -> None:
        source = self._island_of(root)

        def stages(index: int, chunk: Span) -> Stages:
            leaders = self._leaders(index)
            yield
            if source == self._home:
                self._inside("broadcast", root, chunk)
            yield
            if self._rank in leaders:
                staged = self._staged(chunk, chunk.length * (source == self._home))
                self._between(leaders, "broadcast", staged, source)
                if source != self._home:
                    self._assign(chunk, staged)
            yield
            if source != self._home:
                self._inside("broadcast", leaders[self._home], chunk)

        self._overlap(stages, self._chunks(tensor, _CHUNK_BYTES))

    def all_reduce(self, tensor: Span, op: str) -> None:
        self.reduce(tensor, op, None)

    def reduce(self, tensor: Span, op: str, root: int | None) -> None:
        def stages(index: int, chunk: Span) -> Stages:
            leaders = self._leaders(index, root)
            leader, is_wanted = leaders[self._home], root in (None, self._rank)
            # Only a leader's values change, and those of a rank that gets the result may.
            is_in_place = not self._converts(chunk) and (is_wanted or self._rank != leader)
            total = chunk if is_in_place or self._rank != leader else self._buffer(index, chunk, chunk.length)
            yield
            if not is_in_place:
                total = total if self._rank == leader else self._scratch(chunk, chunk.length)
                self._contribute(total, chunk)
            self._inside("reduce", leader, total)
            yield
            if self._rank == leader:
                staged = self._staged(total, total.length)
                if root is None:
                    self._between(leaders, "all_reduce", staged, self._op)
                else:
                    self._between(leaders, "reduce", staged, self._op, self._island_of(root))
                if is_wanted:
                    self._conclude(chunk, staged)
            yield
            if root is None:
                self._inside("broadcast", leader, chunk)

        self._overlap(stages, self._chunks(tensor, _CHUNK_BYTES))

    def all_gather(self, output: Span, input: Span) -> None:
        def stages(index: int, chunk: Span) -> Stages:
            leaders, length = self._leaders(index), chunk.length * self._size
            leader, ours = leaders[self._home], chunk.length * len(self._neighbours)
            held = self._buffer(index, chunk, length) if self._rank == leader else None
            yield
            self._inside("gather", leader, held and held.part(0, ours), chunk)
            yield
            if held:
                staged = self._staged(held, ours)
                for first, later, behind, ahead in self._doublings(leaders, staged):
                    self._draft.steps.append(Exchange([(first, behind)], [(later, ahead)], True))
                self._assign(held.part(ours, length), staged.part(ours, length))
            yield
            self._inside("broadcast", leader, held := held or self._scratch(chunk, length))
            for place, part in self._places(output, chunk.start - input.start, held):
                self._draft.copy(place, part)

        self._overlap(stages, self._chunks(input, max(_CHUNK_BYTES // self._size, SMALL_BYTES)))

    def reduce_scatter(self, output: Span, input: Span, op: str) -> None:
        def stages(index: int, chunk: Span) -> Stages:
            leaders, length = self._leaders(index), chunk.length * self._size
            leader, ours = leaders[self._home], chunk.length * len(self._neighbours)
            held = self._buffer(index, chunk, length) if self._rank == leader else None
            yield
            values = held or self._scratch(chunk, length)
            for place, part in self._places(input, chunk.start - output.start, values):
                self._contribute(part, place)
            self._inside("reduce", leader, values)
            yield
            if held:
                staged = self._staged(held, length)
                for first, later, behind, ahead in reversed(self._doublings(leaders, staged)):
                    theirs = self._draft.like(first, first.length)
                    self._draft.steps.append(Exchange([(later, ahead)], [(theirs, behind)], True))
                    self._draft.steps.append(Reduce(first, [first, theirs], self._op))
                self._conclude(held.part(0, ours), staged.part(0, ours))
            yield
            mine = chunk if chunk.buffer.dtype is self._wide else self._scratch(chunk, chunk.length)
            self._inside("scatter", leader, mine, held and held.part(0, ours))
            self._assign(chunk, mine)

        self._overlap(stages, self._chunks(output, max(_CHUNK_BYTES // self._size, SMALL_BYTES)))

    def _overlap(self, stages: Callable[[int, Span], Stages], chunks: Sequence[Span]) -> None:
        """All ranks take the chunks in one order, and an island's work waits for nothing outside it."""
        draft, stripes = self._draft, self._stripes
        planned = list(itertools.starmap(stages, enumerate(chunks)))
        rounds = [
            [],
            [],
            *(planned[start : start + stripes] for start in range(0, len(planned), stripes)),
            [],
            [],
        ]
        for arrived, crossing, coming in zip(rounds, rounds[1:], rounds[2:], strict=False):
            for chunk in coming:
                next(chunk)
            with draft.temporary_scratch():
                draft.keep_scratch(inside := take_steps(draft, self._advance, [*arrived, *coming]))
                between = take_steps(draft, self._advance, crossing)
            first = next((place for place, step in enumerate(between) if isinstance(step, Exchange)), None)
            # An island without `transfer` uses the wire too, and would queue behind what was started.
            needs_wire = any(
                isinstance(step, Start) or getattr(step, "on_fallback", False) for step in inside
            )
            if first is None or not inside or needs_wire or not self._wire.capabilities.independent_p2p:
                draft.steps += [*inside, *between]
            else:
                draft.steps += [*between[:first], Start(between[first]), *inside, Finish()]  # type: ignore[arg-type]
                draft.steps += between[first + 1 :]

    def _advance(self, chunks: Sequence[Stages]) -> None:
        for chunk in chunks:
            with self._draft.temporary_scratch():
                next(chunk, None)

    def _inside(self, op: str, root: int, *spans: Span | None) -> None:
        """Add a collective of this island, by whatever route it has."""
        if len(self._neighbours) == 1:
            self._assign(spans[0], spans[-1])  # type: ignore[arg-type]
            return
        span, reduction = next(filter(None, spans)), None
        arguments: list[Any] = [*spans, self._neighbours.index(root)]
        if op == "reduce":
            arguments.insert(1, self._op)
            reduction = Reduction(self._op)
            fits = [self._island.fit(each, self._wide, self._op, span.nbytes) for each in (op, "all_reduce")]
            if fits[1] and not fits[0]:  # the vendor's own is likely quicker than one derived from `transfer`
                op, arguments = (
                    "all_reduce",
                    [span if self._rank == root else self._draft.joined([span]), self._op],
                )
        algorithm = self._router.find(op, span.buffer.dtype, span.buffer.device, reduction)
        steps = take_steps(self._draft, algorithm, *arguments)
        self._draft.steps += [_renumbered(step, self._neighbours) for step in steps]

    def _between(self, leaders: tuple[int, ...], op: str, *arguments: Any) -> None:
        if leaders not in self._declarations:
            self._declarations[leaders] = among(self._wire, leaders)
        algorithm = getattr(Derived(self._draft, self._declarations[leaders], on_fallback=True), op)
        self._draft.steps += [
            _renumbered(step, leaders) for step in take_steps(self._draft, algorithm, *arguments)
        ]

    def _doublings(self, leaders: Sequence[int], held: Span) -> list[tuple[Span, Span, int, int]]:
        """Return the steps of Bruck's all_gather, for uneven islands. A reduce_scatter reverses them.

        At each, the first islands' parts go to the leader behind, and later ones come from the leader ahead.
        """
        count, each = len(leaders), held.length // self._size
        starts = [*itertools.accumulate((len(island) * each for island in self._from_home), initial=0)]
        return [
            (
                held.part(0, starts[min(distance, count - distance)]),
                held.part(starts[distance], starts[min(2 * distance, count)]),
                leaders[self._home - distance],
                leaders[(self._home + distance) % count],
            )
            for distance in (1 << power for power in range((count - 1).bit_length()))
        ]

    def _places(self, whole: Span, offset: int, held: Span) -> Iterator[tuple[Span, Span]]:
        """Pair each rank's part of a held chunk with its place in the caller's tensor."""
        stride = whole.length // self._size
        for rank, part in zip(itertools.chain(*self._from_home), held.equal_parts(self._size), strict=True):
            yield whole.part(rank * stride + offset, rank * stride + offset + part.length), part

    def _leaders(self, index: int, root: int | None = None) -> tuple[int, ...]:
        """Return each island's leader for a chunk. A root leads its own island."""
        return tuple(
            root if root is not None and root in island else island[index % len(island)]
            for island in self._islands
        )

    def _island_of(self, rank: int) -> int:
        return next(index for index, island in enumerate(self._islands) if rank in island)

    def _chunks(self, span: Span, nbytes: int) -> Sequence[Span]:
        return span.blocks(nbytes // self._wide.itemsize)

    def _buffer(self, index: int, like: Span, length: int) -> Span:
        """Return memory that lasts for the three rounds of a chunk's stages."""
        # Only the last chunk is shorter, so a buffer's first user needs the most.
        if (key := index % (3 * self._stripes)) not in self._buffers:
            self._buffers[key] = self._scratch(like, length)
        return self._buffers[key].part(0, length)

    def _scratch(self, like: Span, length: int) -> Span:
        return self._draft.scratch(length, self._wide, like.buffer.device)

    def _staged(self, span: Span, known: int) -> Span:
        """Return the span, or its stand-in where the wire can reach it, with its first ``known`` values."""
        if span.buffer.device.type == self._wire.device.type:
            return span
        staged = self._draft.scratch(span.length, span.buffer.dtype, self._wire.device)
        self._draft.copy(staged.part(0, known), span.part(0, known))
        return staged

    def _converts(self, span: Span) -> bool:
        return span.buffer.dtype is not self._wide or self._factor() is not None

    def _factor(self) -> float | None:
        return self._reduction.factor if self._reduction else None

    def _contribute(self, target: Span, source: Span) -> None:
        if (factor := self._factor()) is None:
            self._assign(target, source)
        else:
            self._draft.steps.append(Scale(target, source, factor))

    def _conclude(self, target: Span, total: Span) -> None:
        if self._reduction and self._reduction.op == "avg":
            self._draft.steps.append(Divide(total, self._size))
        self._assign(target, total)

    def _assign(self, target: Span, source: Span) -> None:
        if target.buffer.dtype is not source.buffer.dtype:
            self._draft.steps.append(Scale(target, source, 1))
        elif target != source:
            self._draft.copy(target, source)


def take_steps(draft: Draft, algorithm: Callable[..., None], *arguments: Any) -> list[Step]:
    """Return the steps that an algorithm would add to the draft, in place of adding them."""
    start = len(draft.steps)
    algorithm(*arguments)
    steps = draft.steps[start:]
    del draft.steps[start:]
    return steps


def _renumbered(step: Step, ranks: Sequence[int]) -> Step:
    """The wire joins the whole group, so it knows the peers by their ranks in that."""
    if isinstance(step, Start):
        return Start(_renumbered(step.exchange, ranks))  # type: ignore[arg-type]
    if not (isinstance(step, Exchange) and step.on_fallback):
        return step
    sends, recvs = ([(span, ranks[peer]) for span, peer in side] for side in (step.sends, step.recvs))
    return Exchange(sends, recvs, True)
