"""Plans each form of collective that torch has: checks its sizes, and maps it onto the Communicator's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from accel_plugins.engine.call import Call, Spec
from accel_plugins.engine.execution.route import Route, Span
from accel_plugins.engine.planning.arguments import all_to_all_counts, expect_length, expect_numel, one_dtype
from accel_plugins.engine.planning.derived import SCRATCH_BYTES, Derived
from accel_plugins.engine.planning.draft import Draft
from accel_plugins.engine.planning.islands import IslandRouter
from accel_plugins.engine.planning.router import Router
from accel_plugins.engine.transport.declaration import Declaration

#: The entries of a coalesced call are joined up to this size on average, by where its Communicator is
#: written.
_FUSED_IN_C, _FUSED_IN_PYTHON = 16 << 10, 256 << 10


def plan(
    call: Call,
    declaration: Declaration,
    fallback: Declaration | None,
    islands: Sequence[Sequence[int]] = (),
    is_uneven: bool = False,
) -> Route:
    """Return this rank's route for a collective on dense tensors.

    :param islands: The ranks of each. If there are several, ``fallback`` joins them.
    :param is_uneven: It is an all-to-all, and another rank's parts are known to differ in size.
    :raises TypeError, ValueError: If the call's tensors don't go together.
    """
    draft = Draft(call)
    router = (
        IslandRouter(draft, declaration, fallback, islands)
        if fallback and len(islands) > 1
        else Router(draft, declaration, fallback)
    )
    draft.assumes_even = not is_uneven and compares_parts(declaration, fallback)
    draft.is_for_one_size = len(islands) > 1
    if call.name == "all_gather_into_tensor" and len(islands) < 2:
        draft.own_share = declaration.rank
    form = _Form(call, draft.outputs, draft.inputs, draft, router, declaration)
    return draft.route(shared=getattr(form, call.name)())


def compares_parts(declaration: Declaration, fallback: Declaration | None) -> bool:
    """Say whether the ranks find out before an all-to-all if all their parts are equal.

    No rank can tell from its own call. Unless they compare, all take the route for parts of any size.
    """
    return declaration.size == 1 or declaration.compares_first or bool(fallback and fallback.compares_first)


class _Form:
    """Has a method for each name that a ``Call`` can have, which returns what all ranks' calls share."""

    def __init__(
        self,
        call: Call,
        outputs: Sequence[Span],
        inputs: Sequence[Span],
        draft: Draft,
        router: Router | IslandRouter,
        declaration: Declaration,
    ) -> None:
        self._call, self._outputs, self._inputs = call, outputs, inputs
        self._draft, self._router, self._declaration = draft, router, declaration
        self._rank, self._size = declaration.rank, declaration.size
        #: The arguments that follow a Communicator method's tensors.
        self._options: list[Any] = [call.reduction.op] if call.reduction else []
        self._options += [] if call.root is None else [call.root]

    def barrier(self) -> object:
        self._router.find("barrier", torch.uint8, self._declaration.device)()
        self._draft.blocks_host = True
        return ()

    def all_reduce(self) -> object:
        return self._in_place("all_reduce", writes=True)

    def reduce(self) -> object:
        return self._in_place("reduce", writes=self._call.root == self._rank)

    def broadcast(self) -> object:
        return self._in_place("broadcast", writes=self._call.root != self._rank)

    def all_gather_into_tensor(self) -> object:
        (output,), (input,) = self._call.outputs, self._call.inputs
        expect_numel("the output", output, input.numel * self._size, f"the input's, for {self._size} ranks")
        return self._out_of_place("all_gather", input)

    def reduce_scatter_tensor(self) -> object:
        (output,), (input,) = self._call.outputs, self._call.inputs
        expect_numel("the input", input, output.numel * self._size, f"the output's, for {self._size} ranks")
        return self._out_of_place("reduce_scatter", output)

    def gather_into_tensor(self) -> object:
        (input,), size = self._call.inputs, self._size
        for output in self._call.outputs:
            expect_numel("gather_tensor", output, input.numel * size, f"the input's, for {size} ranks")
        return self._out_of_place("gather", input)

    def gather(self) -> object:
        expect_length("the input list", self._call.inputs, 1)
        self._check_root_list("gather_list", self._call.outputs, self._call.inputs[0])
        return self._out_of_place("gather", self._call.inputs[0])

    def scatter(self) -> object:
        expect_length("the output list", self._call.outputs, 1)
        self._check_root_list("scatter_list", self._call.inputs, self._call.outputs[0])
        return self._out_of_place("scatter", self._call.outputs[0])

    def all_gather(self) -> object:
        if self._is_even_list("tensor_list", self._call.outputs, self._call.inputs):
            return self._out_of_place("all_gather", self._call.inputs[0])
        self._draft.choose("a broadcast from each rank", "The ranks' parts differ in size.")
        self._draft.keep_apart(self._outputs, self._inputs)
        self._draft.copy(self._outputs[self._rank], self._inputs[0])
        for root, output in enumerate(self._outputs):
            if output.length:
                self._add("broadcast", output, root)
        return self._dtype(), [span.length for span in self._outputs]

    def reduce_scatter(self) -> object:
        if self._is_even_list("input_list", self._call.inputs, self._call.outputs):
            return self._out_of_place("reduce_scatter", self._call.outputs[0])
        self._draft.choose("a reduce to each rank", "The ranks' parts differ in size.")
        mine = self._draft.joined([self._inputs[self._rank]])
        for root, input in enumerate(self._inputs):
            if input.length:
                self._add("reduce", mine if root == self._rank else input, *self._options, root)
        self._draft.copy(self._outputs[0], mine)
        return self._dtype(), [span.length for span in self._inputs]

    def all_to_all_single(self) -> object:
        self._draft.counts = counts = all_to_all_counts(self._call, self._rank, self._size)
        self._draft.assumes_even &= len({*counts[0], *counts[1]}) == 1
        if self._draft.assumes_even:
            self._out_of_place("all_to_all", self._call.inputs[0])
        else:
            self._draft.keep_apart(self._outputs, self._inputs)
            self._add("all_to_all_v", *self._outputs, *self._inputs, *counts)
        return self._dtype()

    def all_to_all(self) -> object:
        self._draft.counts = all_to_all_counts(self._call, self._rank, self._size)
        self._draft.keep_apart(self._outputs, self._inputs)
        self._draft.assumes_even = False
        self._add("all_to_all_list", self._outputs, self._inputs)
        return self._dtype()

    def all_reduce_coalesced(self) -> object:
        if runs := self._runs(self._outputs):
            for run in runs:
                self._add("all_reduce", joined := self._draft.joined(self._outputs[run]), *self._options)
                self._draft.spread(self._outputs[run], joined)
                self._draft.reuse_scratch()
            return self._shared_by(self._outputs)
        return self._one_by_one("all_reduce", len(self._outputs), 1)

    def all_gather_coalesced(self) -> object:
        return self._one_by_one("all_gather", len(self._inputs), self._size)

    def all_gather_into_tensor_coalesced(self) -> object:
        if runs := self._runs(self._inputs, wholes=self._outputs):
            for run in runs:
                mine = self._draft.joined(self._inputs[run])
                self._add("all_gather", joined := self._draft.like(mine, mine.length * self._size), mine)
                self._draft.spread(self._by_rank(self._outputs[run]), joined)
                self._draft.reuse_scratch()
            return self._shared_by(self._inputs)
        return self._one_by_one("all_gather_into_tensor", len(self._inputs), 1)

    def reduce_scatter_tensor_coalesced(self) -> object:
        if runs := self._runs(self._outputs, wholes=self._inputs):
            for run in runs:
                joined = self._draft.joined(self._by_rank(self._inputs[run]))
                mine = self._draft.like(joined, joined.length // self._size)
                self._add("reduce_scatter", mine, joined, *self._options)
                self._draft.spread(self._outputs[run], mine)
                self._draft.reuse_scratch()
            return self._shared_by(self._outputs)
        return self._one_by_one("reduce_scatter_tensor", len(self._inputs), 1)

    def _runs(self, parts: Sequence[Span], wholes: Sequence[Span] | None = None) -> list[slice]:
        """Return the runs of a coalesced call's entries that each become one collective, or none at all."""
        lengths, room = [part.length for part in parts], SCRATCH_BYTES // self._size
        average = _FUSED_IN_PYTHON if self._declaration.plugin.compiled_sources is None else _FUSED_IN_C
        if not (
            len(parts) > 1
            and (
                wholes is None or [each.length for each in wholes] == [each * self._size for each in lengths]
            )
            and len({span.buffer.dtype for span in (*self._outputs, *self._inputs)}) == 1
            and self._declaration.device.type == "cpu"  # on a device each copy is a launch
            and 0 < sum(part.nbytes for part in parts) <= average * len(parts)
            and max(part.nbytes for part in parts) <= room
        ):
            return []
        self._draft.keep_apart(self._outputs, self._inputs)
        self._draft.choose("joined", "Its entries are so small that copying them costs less than a call.")
        starts, left = [0], room
        for index, part in enumerate(parts):
            if part.nbytes > left:
                starts, left = [*starts, index], room
            left -= part.nbytes
        return [slice(*bounds) for bounds in pairwise([*starts, len(parts)])]

    def _by_rank(self, wholes: Sequence[Span]) -> list[Span]:
        """Return rank 0's share of each, then rank 1's, and so on."""
        shares = [whole.equal_parts(self._size) for whole in wholes]
        return [each[rank] for rank in range(self._size) for each in shares]

    def _shared_by(self, parts: Sequence[Span]) -> object:
        return [(part.buffer.dtype, part.length) for part in parts]

    def _one_by_one(self, name: str, number: int, outputs_each: int) -> object:
        """Plan ``number`` calls. Call i has input i, and every ``number``-th output from output i on."""
        expect_length("the list of outputs", self._call.outputs, number * outputs_each)
        if number > 1:
            self._draft.keep_apart(self._outputs, self._inputs)
        shared = []
        for own in (slice(index, None, number) for index in range(number)):
            call = replace(self._call, outputs=self._call.outputs[own], inputs=self._call.inputs[own])
            form = _Form(
                call, self._outputs[own], self._inputs[own], self._draft, self._router, self._declaration
            )
            shared.append(getattr(form, name)())
            self._draft.reuse_scratch()
        return shared[0] if number == 1 else shared

    def _in_place(self, op: str, writes: bool) -> object:
        expect_length("the list of tensors", self._call.outputs, 1)
        if not writes:
            self._draft.writes = range(0)
        if self._outputs[0].length:
            self._add(op, *self._outputs, *self._options)
        return self._dtype(), self._outputs[0].length

    def _out_of_place(self, op: str, part: Spec) -> object:
        """Give the algorithm one output and one input. A list is joined, and an empty list is ``None``."""
        draft, outputs, inputs, dtype = self._draft, self._outputs, self._inputs, self._dtype()
        if part.numel:
            source = draft.joined(inputs) if len(inputs) > 1 else next(iter(inputs), None)
            if len(outputs) > 1:
                self._add(
                    op, joined := draft.like(outputs[0], part.numel * self._size), source, *self._options
                )
                draft.spread(outputs, joined)
            else:
                draft.keep_apart(outputs, inputs if len(inputs) == 1 else [])
                self._add(op, next(iter(outputs), None), source, *self._options)
        return dtype, part.numel

    def _add(self, op: str, *arguments: Any) -> None:
        device = (*self._call.outputs, *self._call.inputs)[0].device
        self._router.find(op, self._dtype(), device, self._call.reduction)(*arguments)

    def _dtype(self) -> torch.dtype:
        return one_dtype(*self._call.outputs, *self._call.inputs)

    def _is_even_list(self, name: str, parts: Sequence[Spec], own: Sequence[Spec]) -> bool:
        expect_length(name, parts, self._size)
        expect_length("the list of this rank's tensors", own, 1)
        expect_numel(f"{name}[{self._rank}]", parts[self._rank], own[0].numel, "it is this rank's own part")
        return all(part.numel == own[0].numel for part in parts)

    def _check_root_list(self, name: str, parts: Sequence[Spec], own: Spec) -> None:
        expect_length(name, parts, self._size if self._call.root == self._rank else 0)
        for index, part in enumerate(parts):
            expect_numel(f"{name}[{index}]", part, own.numel, "all ranks' parts are equal")


def plan_own_all_gather(nbytes: int, declaration: Declaration, on_fallback: bool) -> Route:
    """Return the route of the engine's own bytes. It is derived, so that no vendor's collective sees them."""
    output, input = (
        Spec(torch.Size([length]), torch.uint8, declaration.device, torch.strided)
        for length in (nbytes * declaration.size, nbytes)
    )
    draft = Draft(Call("all_gather_into_tensor", (output,), (input,)))
    Derived(draft, declaration, on_fallback).all_gather(*draft.outputs, *draft.inputs)
    return draft.route(shared=None)
