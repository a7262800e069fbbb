"""Draws faults: a way to spoil a result, times an operation, times one or two conditions."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from accel_plugins.conformance.calls import OPS, UNEVEN
from accel_plugins.conformance.cases.collectives.combinations import groups_of, space_of
from accel_plugins.conformance.covering import Row
from accel_plugins.conformance.dimensions import group_kind
from power.spoils import SPOILS

#: Forms that differ only in what other ranks do, or in an order, so that no fault can depend on them.
_UNSEEN_FORMS = ("ring", "alternating", "halo", "all_pairs", "silent_rank")


@dataclass(frozen=True)
class Fault:
    """It fires in each call of ``op`` that meets all the conditions."""

    spoil: str
    op: str
    conditions: tuple[tuple[str, str], ...]

    def matches(self, op: str, row: Row) -> bool:
        return op == self.op and all(row.get(name) == value for name, value in self.conditions)

    def __str__(self) -> str:
        conditions = " and ".join(f"{name} is {value}" for name, value in self.conditions)
        return f"{self.op} {self.spoil} if {conditions}"


def draw(count: int, seed: int, world_size: int) -> tuple[list[Fault], int]:
    """Return that many different faults, and how many more were dropped because they can never fire."""
    chooser = random.Random(seed)
    kept: dict[Fault, None] = {}
    dropped = set()
    while len(kept) < count:
        op = chooser.choice(OPS)
        values = _values(op, world_size)
        names = sorted(chooser.sample(list(values), chooser.choice((1, 2))))
        conditions = tuple((name, chooser.choice(values[name])) for name in names)
        fault = Fault(chooser.choice(list(SPOILS)), op, conditions)
        if any(SPOILS[fault.spoil].can_change(op, row) for row in _calls_that_match(fault, world_size)):
            kept[fault] = None
        else:
            dropped.add(fault)
    return list(kept), len(dropped)


def _groups(world_size: int) -> dict[str, Row]:
    return {
        name: {"group": group_kind(ranks, world_size), "group_size": str(len(ranks or range(world_size)))}
        for name, ranks in groups_of(world_size).items()
    }


def _values(op: str, world_size: int) -> dict[str, list[str]]:
    values = {name: list(each) for name, each in space_of(op, world_size).dimensions.items()}
    values["form"] = [form for form in values["form"] if form not in _UNSEEN_FORMS]
    if op == "batch_isend_irecv":
        del values["mode"]  # a batch returns its works at once, whatever the caller does next
    for name in ("group", "group_size"):
        values[name] = sorted({group[name] for group in _groups(world_size).values()})
    return {name: each for name, each in values.items() if len(each) > 1}


def _calls_that_match(fault: Fault, world_size: int) -> Iterator[Row]:
    """Yield valid calls that meet the conditions, with every value of what a spoil depends on."""
    space, conditions = space_of(fault.op, world_size), dict(fault.conditions)
    fixed = {name: value for name, value in conditions.items() if not name.startswith("group")}
    free = [
        name for name in ("dtype", "size", "layout", "reduce_op") if name in space.dimensions.keys() - fixed
    ]
    for name, group in _groups(world_size).items():
        if group["group_size"] == "1" and conditions.get("form") in UNEVEN:
            continue  # one part is always even
        if all(conditions.get(key, value) == value for key, value in group.items()):
            for values in itertools.product(*(space.dimensions[each] for each in free)):
                if row := space.complete({**fixed, **dict(zip(free, values, strict=True)), "group": name}):
                    yield row | group
