"""The default level holds every valid pair of values, and the level ``triples`` every triple.

What is valid is written out here anew, and what a case holds is read from the call that it makes.
"""

import hashlib
import itertools

import pytest

from accel_plugins import DTYPES
from accel_plugins.conformance.calls import OPS, REDUCING, ROOTED, UNEVEN
from accel_plugins.conformance.cases.collectives import combinations
from accel_plugins.conformance.cases.collectives.forms import FORMS
from accel_plugins.conformance.cases.triples import triples
from accel_plugins.conformance.dimensions import describe
from accel_plugins.conformance.operations import plain_call
from accel_plugins.conformance.setting import Setting
from accel_plugins.support.exact_data import reduce_ops_for

LAYOUTS = ("dense", "offset", "strided", "transposed", "channels_last", "mixed")
GROUPS = {
    2: {"world": [2], "without_rank0": [1], "reordered": [2]},
    4: {"world": [4], "without_rank0": [1, 2, 3], "with_rank0": [2], "reordered": [2, 3]},
}
NEVER_IN_PLACE = {("all_gather", "coalesced"), ("gather", "single")}


def setting(world_size):
    return Setting(world_size=world_size, device_type="cpu", capabilities=None, strict=True, dtypes=DTYPES)


def independent_parts(op, world_size):
    """Return lists of partial rows. One from each list, in any combination, makes a valid call."""
    numbers = [{"dtype": dtype} for dtype in DTYPES]
    if op in REDUCING:
        numbers = [
            {"dtype": dtype, "reduce_op": each}
            for dtype in DTYPES
            for each in reduce_ops_for(dtype)
            if (op, dtype[:7], each) != ("all_reduce", "complex", "product")
        ]
    has_overlap = "in_place" in FORMS.get(op, ()) or op == "all_to_all_single"
    forms = [form for form in ("plain", *FORMS.get(op, ())) if form != "in_place"]
    rest = []
    for form, size, layout, overlap, kind in itertools.product(
        forms, ("empty", "small", "medium", "large"), LAYOUTS, ("apart", "in_place"), GROUPS[world_size]
    ):
        may_overlap = has_overlap and (op, form) not in NEVER_IN_PLACE
        if overlap == "in_place" and not (may_overlap and (op == "all_gather" or form not in UNEVEN)):
            continue
        if size == "empty" and (layout != "dense" or form in UNEVEN):
            continue
        for ranks in GROUPS[world_size][kind]:
            if ranks == 1 and op in ("send", "batch_isend_irecv") and form != "self_send":
                continue
            row = {"form": form, "size": size, "layout": layout, "overlap": overlap}
            row |= {"group": kind, "group_size": str(ranks)}
            roots = ("first", "last", "middle")[:ranks]
            rest += [row | {"root": root} for root in roots] if op in ROOTED else [row]
    return numbers, rest, [{"mode": "blocking"}, {"mode": "async"}]


def combinations_of(rows, count):
    return {frozenset(some) for row in rows for some in itertools.combinations(row.items(), count)}


def valid_combinations(op, world_size, strength):
    parts = [
        [combinations_of(rows, count) for count in range(strength + 1)]
        for rows in independent_parts(op, world_size)
    ]
    return {
        frozenset().union(*pieces)
        for counts in itertools.product(range(strength + 1), repeat=len(parts))
        if sum(counts) == strength
        for pieces in itertools.product(*(part[count] for part, count in zip(parts, counts, strict=True)))
    }


def missing(cases, world_size, strength):
    cases = list(cases)
    for op in OPS:
        rows = [describe(plain_call(case), case.ranks, world_size) for case in cases if case.op == op]
        with_data = [row for row in rows if row["size"] != "empty"]
        with_peers = [row for row in rows if row["group_size"] != "1"]
        held = {
            (False, False): combinations_of([row for row in with_data if row in with_peers], strength),
            (False, True): combinations_of(with_data, strength),
            (True, False): combinations_of(with_peers, strength),
            (True, True): combinations_of(rows, strength),
        }
        alone = {("group_size", "1"), *[("group", "without_rank0")] * (world_size == 2)}
        for wanted in valid_combinations(op, world_size, strength):
            # An empty tensor and a group of one test nothing but themselves.
            if wanted not in held[("size", "empty") in wanted, bool(alone & wanted)]:
                yield op, dict(wanted)


@pytest.mark.parametrize("world_size", GROUPS)
def test_the_default_level_holds_every_valid_pair(world_size):
    cases = list(combinations.cases(setting(world_size)))
    assert list(missing(cases, world_size, 2)) == []
    assert next(missing(cases[1:], world_size, 2))


@pytest.mark.slow
def test_the_level_of_triples_holds_every_valid_triple():
    assert list(missing(triples.cases(setting(4)), 4, 3)) == []


def test_the_ids_stay_what_stored_baselines_name():
    ids = "".join(case.id for case in combinations.cases(setting(4)))
    assert hashlib.sha256(ids.encode()).hexdigest()[:12] == "6544e0922923"
