"""Draws programs that a backend has declared it can run, and that meet none of its known faults."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import replace

from accel_plugins.api.capabilities import DTYPES
from accel_plugins.conformance.calls import (
    ONE_PART_PER_RANK,
    OPS,
    POINT_TO_POINT,
    REDUCING,
    ROOTED,
    CallSpec,
    item_size,
)
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.cases.collectives.forms import FORMS, obstacle
from accel_plugins.conformance.cases.collectives.groups import subgroups
from accel_plugins.conformance.program import Program, Step, Wait
from accel_plugins.conformance.setting import Setting
from accel_plugins.support.exact_data import reduce_ops_for
from accel_plugins.support.selection import select

_STEPS, _MOST_LAG, _MOST_ENTRIES, _MOST_REPEATS = 25, 4, 300, 400
_LAYOUTS = ("dense", "dense", "dense", "offset", "strided", "transposed")
_WAITS: tuple[Wait, ...] = ("blocking", "blocking", "wait", "wait", "wait_twice", "poll", "future")


def draw_program(seed: int, setting: Setting, most_bytes: int) -> Program:
    """``most_bytes`` bounds what one step moves on one rank, in all its entries and repeats."""
    chooser = random.Random(seed)
    groups = [None, None, *(ranks for ranks in subgroups(setting.world_size) if list(ranks) == sorted(ranks))]
    steps = (
        _draw(chooser, setting, chooser.choice(groups), number, most_bytes) for number in range(20 * _STEPS)
    )
    return tuple(itertools.islice((step for step in steps if is_allowed(step, setting)), _STEPS))


def is_allowed(step: Step, setting: Setting) -> bool:
    size = len(step.ranks) if step.ranks else setting.world_size
    calls = {step.call_of(rank) for rank in range(size)}
    if len({call.layout for call in calls} - {"offset"}) > 1 or {"offset", "transposed"} <= set(step.layouts):
        calls.add(replace(step.call, layout="mixed"))
    for call in calls:
        if not call.possible(size) or call.dtype not in setting.dtypes or obstacle(call, setting, step.ranks):
            return False
        if setting.capabilities and not setting.declares(call.needs, step.ranks):
            return False
    ids = [
        *(Case(op=call.op, variant=call.variant, ranks=step.ranks).id for call in calls),
        *_kindred_cases(step),
    ]
    return not any(select(fault, ids, partial_words=False) for fault in setting.known_faults)


def _kindred_cases(step: Step) -> Iterator[str]:
    """Yield the ids of the cases that try, each by itself, what this step does besides its call."""
    endings = {"late-poll": "poll" in step.waits, "wait_twice": "wait_twice" in step.waits}
    endings |= {"input_dropped": step.drops_inputs, "other_thread": bool(step.thread)}
    for ending in filter(endings.get, endings):
        call = CallSpec(step.call.op, shape=(4096 if ending == "input_dropped" else 128,), asynchronous=True)
        yield Case(op=call.op, variant=f"{call.variant}-{ending}").id


def _draw(
    chooser: random.Random, setting: Setting, ranks: tuple[int, ...] | None, number: int, most_bytes: int
) -> Step:
    size, is_described = len(ranks) if ranks else setting.world_size, setting.capabilities is not None
    call = (
        _draw_call(chooser, size, most_bytes) if is_described else _draw_plain_call(chooser, size, most_bytes)
    )
    step = Step(call, ranks, number, lag=chooser.randrange(_MOST_LAG))
    if not is_described:  # nothing says what else it takes
        return step

    def sometimes(chance: float) -> bool:
        return chooser.random() < chance

    waits = [each for each in _WAITS if _can_wait(each, call, setting)]
    most_repeats = min(_MOST_REPEATS // (call.entries or 1), most_bytes // max(call.nbytes * size, 1))
    # Calls that a library launches on streams must have one order.
    can_race = setting.strict and not (setting.has("ordered_launches") or setting.has("stream_ordered"))
    return replace(
        step,
        layouts=tuple(chooser.choices(_LAYOUTS, k=size)) if call.nbytes and sometimes(0.3) else (),
        waits=tuple(chooser.choices(waits, k=size)) if sometimes(0.5) else (),
        repeats=_log_uniform(chooser, most_repeats) if sometimes(0.1) else 1,
        drops_inputs=not call.in_place and sometimes(0.15),
        thread=("beside" if can_race else "joined") if sometimes(0.1) else "",
    )


def _can_wait(wait: Wait, call: CallSpec, setting: Setting) -> bool:
    if call.form.startswith(("manager", "coalesced")):  # these give no Work
        return wait in ("blocking", "wait")
    if setting.strict:
        return True
    return wait != "future" and not (wait == "wait_twice" and call.op in POINT_TO_POINT)


def _draw_plain_call(chooser: random.Random, size: int, most_bytes: int) -> CallSpec:
    op = chooser.choice(OPS)
    length = _length(chooser, most_bytes // 4 // (size if op in ONE_PART_PER_RANK else 1))
    root = chooser.randrange(size) if op in ROOTED else 0
    return CallSpec(op, shape=(length,), root=root, asynchronous=chooser.random() < 0.6)


def _draw_call(chooser: random.Random, size: int, most_bytes: int) -> CallSpec:
    call, dtype = _draw_plain_call(chooser, size, most_bytes), chooser.choice(DTYPES)
    form = chooser.choice(FORMS.get(call.op, ("",))) if chooser.random() < 0.5 else ""
    has_entries = form.startswith("manager") or (call.op, form) in (
        ("all_reduce", "coalesced"),
        ("batch_isend_irecv", "many_messages"),
    )
    entries = (
        _log_uniform(chooser, min(_MOST_ENTRIES, most_bytes >> 12))
        if has_entries and chooser.random() < 0.5
        else 0
    )
    length = _length(chooser, most_bytes // item_size(dtype) // size // (3 * entries or 1))
    columns = chooser.choice([each for each in range(1, 8) if length % each == 0])
    reduce_op = chooser.choice(reduce_ops_for(dtype))
    wraps = (
        call.op in REDUCING and "int" in dtype and reduce_op in ("sum", "product") and chooser.random() < 0.5
    )
    return replace(
        call,
        dtype=dtype,
        shape=(length // columns, columns) if columns > 1 else (length,),
        reduce_op=reduce_op,
        form=form,
        data="wraps" if wraps else "",
        entries=entries,
        mixes_dtypes=bool(entries) and call.op not in REDUCING and chooser.random() < 0.5,
    )


def _length(chooser: random.Random, most: int) -> int:
    """Any length can come up. Round ones, which libraries treat apart, come up often."""
    length = _log_uniform(chooser, most)
    unit = 1 << max(length.bit_length() - chooser.randint(1, 4), 0)
    return length // unit * unit if chooser.random() < 0.4 else length


def _log_uniform(chooser: random.Random, most: int) -> int:
    return int(2 ** chooser.uniform(0, math.log2(max(most, 1))))
