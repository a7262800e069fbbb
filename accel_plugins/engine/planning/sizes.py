"""Lets one route serve a class of calls: those that differ only in their sizes, by less than a factor of two.

A call's unit is the largest number that divides its tensors' lengths. Most routes are proportional to it. An
all-to-all in unequal parts is planned as one between lists, whose route never looks at a part's length.
``csrc/plan_cache.h`` finds the same units.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from accel_plugins.engine.call import Call, Sizes, Spec
from accel_plugins.engine.execution.route import Buffer, Copy, Exchange, Route, Span
from accel_plugins.engine.planning.arguments import all_to_all_counts


class SizeClass(NamedTuple):
    """The calls whose unit is from ``least`` to ``most``. For an all-to-all that is its largest part.

    :param lengths: Each tensor's, in units. It is empty if the parts may have any.
    """

    name: str
    options: tuple[object, ...]
    kinds: tuple[tuple[object, ...], ...]
    lengths: tuple[int, ...]
    least: int
    most: int


def classify(call: Call, rank: int, size: int, knows_parts: bool) -> tuple[SizeClass, int, Sizes]:
    """Return a call's class, its unit, and what the class's route is to be given.

    :param knows_parts: The ranks find out before an all-to-all if all their parts are equal.
    :raises ValueError: If an all-to-all's sizes don't go together.
    """
    specs = (*call.outputs, *call.inputs)
    numels = [spec.shape.numel() for spec in specs]
    sizes = Sizes(unit := math.gcd(*numels))
    if call.name.startswith("all_to_all"):
        expected, sent = all_to_all_counts(call, rank, size)
        sizes = Sizes(unit := max(counts := (*expected, *sent)))
        if call.name == "all_to_all" or not knows_parts or min(counts) < unit:
            sizes, numels = Sizes(1, counts), []
    most = 1 << (unit - 1).bit_length() if unit else 0
    lengths = tuple(numel // (unit or 1) for numel in numels)
    options, kinds = (call.reduction, call.root, len(call.outputs)), tuple(spec[1:] for spec in specs)
    return SizeClass(call.name, options, kinds, lengths, most and most // 2 + 1, most), unit, sizes


def route_for_class(call: Call, sizes: Sizes, its: SizeClass, plan: Callable[[Call], Route]) -> Route | None:
    """Return the route that all calls of this one's class have, if there is one."""
    if sizes.counts:
        return _for_any_parts(call, len(sizes.counts) // 2, its.most, plan) if its.most else None
    if its.least == its.most:
        return None
    # The choices are thresholds, so a route that suits both ends of a class suits all of it.
    routes = []
    for unit in (its.least, its.most):
        route = plan(call.with_shapes([torch.Size([length * unit]) for length in its.lengths], None))
        if route.is_for_one_size:
            return None
        try:
            steps = _in_units(route.steps, unit)
            shared, counts = _in_units((route.shared, route.counts), unit, is_length=True)
        except _NotProportional:
            return None
        routes.append(replace(route, steps=steps, shared=shared, counts=counts))
    return routes[0] if routes[0] == routes[1] else None


def _for_any_parts(call: Call, size: int, most: int, plan: Callable[[Call], Route]) -> Route | None:
    output, input = (Spec(torch.Size([most]), *side[0][1:]) for side in (call.outputs, call.inputs))
    route = plan(Call("all_to_all", (output,) * size, (input,) * size))
    for step in route.steps:
        if not isinstance(step, Copy | Exchange) or route.is_for_one_size:
            return None
        spans = step if isinstance(step, Copy) else [span for span, _ in (*step.sends, *step.recvs)]
        if any(span.length != most for span in spans):
            return None
    is_single = call.name != "all_to_all"
    return replace(route, reads=range(1, 2), writes=range(1), apart={0, 1}) if is_single else route


class _NotProportional(Exception):
    """Some length or offset is no multiple of the unit."""


def _in_units(value: Any, unit: int, is_length: bool = False) -> Any:
    match value:
        case int() if is_length:
            if value % unit:
                raise _NotProportional
            return value // unit
        case Buffer():
            return value._replace(length=_in_units(value.length, unit, True))
        case list() | tuple():
            items = [_in_units(item, unit, is_length or isinstance(value, Span)) for item in value]
            return getattr(value, "_make", type(value))(items)
    return value
