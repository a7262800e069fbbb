"""Seeded random programs that mix collectives, batches and groups, with several calls in flight."""

from __future__ import annotations

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

from accel_plugins.api.capabilities import DTYPES
from accel_plugins.conformance.calls import OPS, ROOTED, CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.cases.collectives.groups import subgroups
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.operands import Operands
from accel_plugins.conformance.operations import case_for, start, wait_for
from accel_plugins.conformance.selection import select
from accel_plugins.conformance.setting import Needs, Setting
from accel_plugins.support.exact_data import reduce_ops_for

_PROGRAMS = 12
_STEPS = 25
_MOST_IN_FLIGHT = 4
_FORMS = {
    "all_gather": ("uneven", "in_place"),
    "all_to_all": ("zero_splits",),
    "all_to_all_single": ("uneven", "zero_splits"),
    "batch_isend_irecv": ("receives_first", "alternating", "halo", "all_pairs"),
}
Step = tuple[CallSpec, tuple[int, ...] | None]


def cases(setting: Setting) -> Iterator[Case]:
    for number in range(_PROGRAMS):
        # Without a plugin nothing is declared, so a refusal of any step is not a failure.
        needs = Needs() if setting.capabilities else Needs("all_reduce")
        yield Case(op="program", variant=f"random{number}", run=_run, needs=needs, patience=2)


def _run(context: Context) -> None:
    chooser = random.Random(context.seed)
    steps = _steps(chooser, context.setting)
    if not steps:
        context.skip("the backend declares too little for a program")
    members = {ranks: context.within(ranks) for _, ranks in steps}
    in_flight: list[tuple[str, Operands, list[Any]]] = []
    for number, (call, ranks) in enumerate(steps):
        if member := members[ranks]:
            operands = Operands(member, call, number)
            in_flight.append((f"step {number}, {case_for(call, ranks).id}", operands, start(operands)))
        # A rank outside the group draws too, so that all stay in step.
        keep = chooser.randrange(_MOST_IN_FLIGHT) if call.asynchronous else 0
        while len(in_flight) > keep:
            _finish(*in_flight.pop(0))
    for entry in in_flight:
        _finish(*entry)


def _finish(step: str, operands: Operands, works: list[Any]) -> None:
    wait_for(works)
    operands.check(where=f"{step}: ")


def _steps(chooser: random.Random, setting: Setting) -> list[Step]:
    """Draw calls that the backend declares, and that meet none of its known faults."""
    groups = [None, None, *(ranks for ranks in subgroups(setting.world_size) if list(ranks) == sorted(ranks))]
    drawn = [_draw(chooser, setting, chooser.choice(groups)) for _ in range(8 * _STEPS)]
    allowed = {
        case_for(call, ranks).id: (call, ranks)
        for call, ranks in drawn
        if call.possible(len(ranks) if ranks else setting.world_size)
        and call.dtype in setting.dtypes
        and (setting.capabilities is None or setting.declares(call.needs, ranks))
    }
    faulty = set().union(*map(partial(select, ids=allowed, partial_words=False), setting.known_faults))
    return [step for case_id, step in allowed.items() if case_id not in faulty][:_STEPS]


def _draw(chooser: random.Random, setting: Setting, ranks: tuple[int, ...] | None) -> Step:
    op, dtype = chooser.choice(OPS), chooser.choice(DTYPES)
    reduce_op, form = chooser.choice(reduce_ops_for(dtype)), chooser.choice(("", *_FORMS.get(op, ())))
    if setting.capabilities is None:
        dtype, reduce_op, form = "float32", "sum", ""
    length = chooser.choice((512, chooser.randrange(1, 70), int(2 ** chooser.uniform(6, 16))))
    root = chooser.randrange(len(ranks) if ranks else setting.world_size) if op in ROOTED else 0
    return CallSpec(
        op, dtype, (length,), reduce_op, root, form=form, asynchronous=chooser.random() < 0.6
    ), ranks
