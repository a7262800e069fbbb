"""Plans each form of collective: checks its sizes, and maps the caller's tensors onto dense routes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from accel_plugins.engine.arguments import expect_length, expect_numel, one_dtype, split_counts
from accel_plugins.engine.call import Call, Spec
from accel_plugins.engine.device import flat_view, overlap
from accel_plugins.engine.native import Route
from accel_plugins.engine.routes import Router
from accel_plugins.engine.sparse import is_sparse_sum, sparse_sum

#: Carries out a planned call on its outputs and inputs.
Steps = Callable[[Sequence[Tensor], Sequence[Tensor]], None]


@dataclass(frozen=True, slots=True)
class Recipe:
    """How to run a call, and what the other ranks' calls must have in common with it.

    :param shared: The dtypes and sizes, which are the same on every rank.
    :param counts: For an all-to-all, the elements that this rank expects from and sends to each rank.
    :param uneven_steps: For an all-to-all in equal parts, what to run if another rank gave splits.
    """

    steps: Steps
    shared: object
    counts: tuple[Sequence[int], Sequence[int]] | None = None
    uneven_steps: Callable[[], Steps] | None = None


class Planner:
    """Has a method for each name that a ``Call`` can have."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._limits = router.link.limits
        self.rank, self.size = router.rank, router.size

    def plan(self, call: Call) -> Recipe:
        return getattr(self, call.name)(call)

    def barrier(self, call: Call) -> Recipe:
        route = self._router.find("barrier", torch.uint8, self._router.link.device)
        return Recipe(lambda outputs, inputs: route(), ())

    def all_reduce(self, call: Call) -> Recipe:
        if is_sparse_sum(call):
            (spec,) = call.outputs
            return Recipe(sparse_sum(self._router, spec), (spec.dtype, spec.shape, spec.layout))
        return self._in_place(call, "all_reduce", writes=True)

    def reduce(self, call: Call) -> Recipe:
        return self._in_place(call, "reduce", writes=call.root == self.rank)

    def broadcast(self, call: Call) -> Recipe:
        return self._in_place(call, "broadcast", writes=call.root != self.rank)

    def all_gather_into_tensor(self, call: Call) -> Recipe:
        (output,), (input,) = call.outputs, call.inputs
        expect_numel("the output", output, input.numel * self.size, f"the input's, for {self.size} ranks")
        return self._out_of_place(call, "all_gather", input)

    def reduce_scatter_tensor(self, call: Call) -> Recipe:
        (output,), (input,) = call.outputs, call.inputs
        expect_numel("the input", input, output.numel * self.size, f"the output's, for {self.size} ranks")
        return self._out_of_place(call, "reduce_scatter", output)

    def gather_into_tensor(self, call: Call) -> Recipe:
        (input,) = call.inputs
        for output in call.outputs:
            expect_numel(
                "gather_tensor", output, input.numel * self.size, f"the input's, for {self.size} ranks"
            )
        return self._out_of_place(call, "gather", input)

    def gather(self, call: Call) -> Recipe:
        expect_length("the input list", call.inputs, 1)
        self._check_root_list(call, "gather_list", call.outputs, call.inputs[0])
        return self._out_of_place(call, "gather", call.inputs[0])

    def scatter(self, call: Call) -> Recipe:
        expect_length("the output list", call.outputs, 1)
        self._check_root_list(call, "scatter_list", call.inputs, call.outputs[0])
        return self._out_of_place(call, "scatter", call.outputs[0])

    def all_gather(self, call: Call) -> Recipe:
        if self._is_even_list("tensor_list", call.outputs, call.inputs):
            return self._out_of_place(call, "all_gather", call.inputs[0])
        dtype = one_dtype(*call.outputs, *call.inputs)
        broadcast = self._router.find("broadcast", dtype, call.inputs[0].device)

        def steps(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
            for root, output in enumerate(outputs):
                values = (
                    self._limits.read(inputs[0]) if root == self.rank else output.new_empty(output.numel())
                )
                if values.numel():
                    broadcast(values, root)
                    self._limits.write(output, values)

        return Recipe(steps, (dtype, [spec.numel for spec in call.outputs]))

    def reduce_scatter(self, call: Call) -> Recipe:
        if self._is_even_list("input_list", call.inputs, call.outputs):
            return self._out_of_place(call, "reduce_scatter", call.outputs[0])
        dtype = one_dtype(*call.outputs, *call.inputs)
        reduce = self._router.find("reduce", dtype, call.outputs[0].device, call.reduction)
        options = _options(call)

        def steps(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
            mine = self._limits.join([inputs[self.rank]])
            for root, input in enumerate(inputs):
                if input.numel():
                    reduce(mine if root == self.rank else self._limits.read(input), *options, root)
            self._limits.write(outputs[0], mine)

        return Recipe(steps, (dtype, [spec.numel for spec in call.inputs]))

    def all_to_all_single(self, call: Call) -> Recipe:
        (output,), (input,) = call.outputs, call.inputs
        output_splits, input_splits = call.splits or ((), ())
        input_counts = split_counts("input", input, input_splits, self.size)
        counts = split_counts("output", output, output_splits, self.size), input_counts
        self._check_own_share(*counts)
        dtype = one_dtype(output, input)

        def uneven_steps() -> Steps:
            return self._dense_steps(self._router.find("all_to_all_v", dtype, input.device), counts)

        if call.splits:
            return Recipe(uneven_steps(), dtype, counts)
        return Recipe(self._out_of_place(call, "all_to_all", input).steps, dtype, counts, uneven_steps)

    def all_to_all(self, call: Call) -> Recipe:
        expect_length("output_tensor_list", call.outputs, self.size)
        expect_length("input_tensor_list", call.inputs, self.size)
        counts = [spec.numel for spec in call.outputs], [spec.numel for spec in call.inputs]
        self._check_own_share(*counts)
        dtype = one_dtype(*call.outputs, *call.inputs)
        route = self._router.find("all_to_all_list", dtype, call.inputs[0].device)

        def steps(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
            sources = [self._limits.read(input) for input in inputs]
            targets = [_target(output, sources) for output in outputs]
            route([target for target, _ in targets], sources)
            for output, (target, is_staged) in zip(outputs, targets, strict=True):
                if is_staged:
                    self._limits.write(output, target)

        return Recipe(steps, dtype, counts)

    def all_reduce_coalesced(self, call: Call) -> Recipe:
        return self._one_by_one(call, "all_reduce", len(call.outputs), 1)

    def all_gather_coalesced(self, call: Call) -> Recipe:
        return self._one_by_one(call, "all_gather", len(call.inputs), self.size)

    def all_gather_into_tensor_coalesced(self, call: Call) -> Recipe:
        return self._one_by_one(call, "all_gather_into_tensor", len(call.inputs), 1)

    def reduce_scatter_tensor_coalesced(self, call: Call) -> Recipe:
        return self._one_by_one(call, "reduce_scatter_tensor", len(call.inputs), 1)

    def _one_by_one(self, call: Call, name: str, number: int, outputs_each: int) -> Recipe:
        """Plan ``number`` calls. Call i has input i, and every ``number``-th output from output i on."""
        expect_length("the list of outputs", call.outputs, number * outputs_each)
        recipes = [
            self.plan(
                replace(call, name=name, outputs=call.outputs[i::number], inputs=call.inputs[i::number])
            )
            for i in range(number)
        ]

        def steps(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
            for index, recipe in enumerate(recipes):
                recipe.steps(outputs[index::number], inputs[index::number])

        return Recipe(steps, [recipe.shared for recipe in recipes])

    def _in_place(self, call: Call, op: str, writes: bool) -> Recipe:
        expect_length("the list of tensors", call.outputs, 1)
        (spec,) = call.outputs
        route = self._router.find(op, spec.dtype, spec.device, call.reduction)
        options, limits = _options(call), self._limits

        def steps(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
            if (view := flat_view(outputs[0])) is not None:
                route(view, *options)
                return
            route(values := limits.read(outputs[0]), *options)
            if writes:
                limits.write(outputs[0], values)

        return Recipe(steps if spec.numel else _nothing, (spec.dtype, spec.numel))

    def _out_of_place(self, call: Call, op: str, part: Spec) -> Recipe:
        dtype = one_dtype(*call.outputs, *call.inputs)
        route = self._router.find(op, dtype, part.device, call.reduction)
        return Recipe(
            self._dense_steps(route, _options(call)) if part.numel else _nothing, (dtype, part.numel)
        )

    def _dense_steps(self, route: Route, options: Sequence[Any]) -> Steps:
        """Give the route one output and one input. A list is joined, and an empty list is ``None``."""
        limits = self._limits

        def steps(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
            source = limits.read(inputs[0]) if len(inputs) == 1 else limits.join(inputs) if inputs else None
            target = flat_view(outputs[0]) if len(outputs) == 1 else None
            if target is not None and source is not None and overlap(target, source):
                # An in-place form. Copy whichever is smaller.
                source, target = (
                    (limits.join(inputs), target) if source.nbytes <= target.nbytes else (source, None)
                )
            if target is not None or not outputs:
                route(target, source, *options)
                return
            route(target := outputs[0].new_empty(sum(output.numel() for output in outputs)), source, *options)
            limits.spread(outputs, target)

        return steps

    def _is_even_list(self, name: str, parts: Sequence[Spec], own: Sequence[Spec]) -> bool:
        expect_length(name, parts, self.size)
        expect_length("the list of this rank's tensors", own, 1)
        expect_numel(f"{name}[{self.rank}]", parts[self.rank], own[0].numel, "it is this rank's own part")
        return all(part.numel == own[0].numel for part in parts)

    def _check_root_list(self, call: Call, name: str, parts: Sequence[Spec], own: Spec) -> None:
        expect_length(name, parts, self.size if call.root == self.rank else 0)
        for index, part in enumerate(parts):
            expect_numel(f"{name}[{index}]", part, own.numel, "all ranks' parts are equal")

    def _check_own_share(self, output_counts: Sequence[int], input_counts: Sequence[int]) -> None:
        if output_counts[self.rank] != input_counts[self.rank]:
            raise ValueError(
                f"the input has {input_counts[self.rank]} element(s) for this rank itself, but the output "
                f"has room for {output_counts[self.rank]}. Make the sizes or splits agree"
            )


def _options(call: Call) -> tuple[Any, ...]:
    """Return the arguments that follow a route's tensors."""
    return (*([call.reduction.op] if call.reduction else []), *([] if call.root is None else [call.root]))


def _target(output: Tensor, sources: Sequence[Tensor]) -> tuple[Tensor, bool]:
    """Return dense memory in which to receive ``output``, and whether that is a separate buffer."""
    view = flat_view(output)
    if view is None or any(overlap(view, source) for source in sources):
        return output.new_empty(output.numel()), True
    return view, False


def _nothing(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """The steps of a collective on empty tensors."""
