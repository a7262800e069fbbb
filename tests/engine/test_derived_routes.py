"""The derived algorithms, checked as data. docs/algorithms.md states what is asserted here."""

import functools
import itertools
import math
import random
from dataclasses import replace

import pytest
import torch

from accel_plugins.api.capabilities import ALGORITHMS
from accel_plugins.engine.call import Call, Spec
from accel_plugins.engine.planning import forms
from accel_plugins.engine.planning.algorithms.links import PEERS_AT_ONCE
from accel_plugins.engine.planning.derived import SCRATCH_BYTES, SMALL_BYTES, Derived
from accel_plugins.engine.planning.draft import Draft
from accel_plugins.engine.transport.declaration import Declaration
from accel_relay import Relay
from route_checker import check_routes, count, make_call
from toy_backends import toy

IN_PLACE = ("broadcast", "all_reduce", "reduce")
#: One for each kind of partial result: as it is, widened, and none.
ARITHMETIC = [(torch.float32, "avg"), (torch.bfloat16, "sum"), (torch.int32, "avg")]
CASES = [(op, *each) for op in ALGORITHMS for each in ARITHMETIC[: 3 if "reduce" in op else 1]]
PLUGIN = toy()


@functools.lru_cache(maxsize=1)
def declarations(size):
    ranks = tuple(range(size))
    return [Declaration(PLUGIN, rank, ranks, size, torch.device("cpu")) for rank in ranks]


def plan(op, call, declaration, algorithm):
    """Plan as the router does, but with one buffer for the root's list of a scatter."""
    draft = Draft(call)
    spans = [] if op == "barrier" else [next(iter(side), None) for side in (draft.outputs, draft.inputs)]
    options = [call.reduction.op] if call.reduction else []
    options += [] if call.root is None else [call.root]
    if op in ("broadcast", "reduce") and (declaration.rank == call.root) == (op == "broadcast"):
        draft.writes = range(0)
    getattr(Derived(draft, declaration, False, algorithm), op)(*spans[: 1 if op in IN_PLACE else 2], *options)
    return draft.route(None)


def checked(op, size, nbytes, dtype=torch.float32, reduce_op="sum", algorithm=None):
    """Check a call whose largest buffer has about ``nbytes``. Return its size, the counts and a label."""
    length = max(nbytes // dtype.itemsize // (1 if op in IN_PLACE else size), 1)
    calls = [make_call(op, rank, size, length, dtype, reduce_op, size * 2 // 3) for rank in range(size)]
    if op == "scatter":
        whole = calls[0].outputs[0]._replace(shape=torch.Size([length * size]))
        calls = [replace(call, inputs=(whole,) if call.inputs else ()) for call in calls]
    routes = [plan(op, *each, algorithm) for each in zip(calls, declarations(size), strict=True)]
    what = f"{calls[0]} on {size} ranks by {routes[0].algorithm}"
    try:
        counts = check_routes(routes, calls)
    except AssertionError as error:
        raise AssertionError(f"{what}: {error}") from error
    assert len({route.algorithm for route in routes}) == 1, what
    assert algorithm in (None, *routes[0].chosen, *routes[0].passed_over), what
    assert max(each.most_peers for each in counts) <= PEERS_AT_ONCE, what
    assert max(each.scratch_bytes for each in counts) < 3 * SCRATCH_BYTES, what
    return length * dtype.itemsize * (1 if op in IN_PLACE else size), counts, what


def check_logarithmic(op, size, nbytes, dtype, reduce_op, phases):
    """Each phase takes a step for each binary digit, and one more message where a run wraps round."""
    _, counts, what = checked(op, size, nbytes, dtype, reduce_op)
    levels = math.ceil(math.log2(size))
    if size > 8:
        assert max(each.depth for each in counts) <= phases * levels + 1, what
        most = max(max(each.messages_sent, each.messages_received) for each in counts)
        assert most <= (levels + 1 if phases == 1 else 4 * levels), what


def check_small(op, size, dtype, reduce_op):
    check_logarithmic(op, size, 4096, dtype, reduce_op, phases=2 if dtype is torch.int32 else 1)


def check_medium(op, size, dtype, reduce_op):
    is_dealt = op == "all_to_all" or dtype is torch.int32
    nbytes = max(SMALL_BYTES + 8 * size + 12, 100 * size) if is_dealt else 2**20 // 3
    if is_dealt and nbytes > 1024 * size:
        checked(op, size, nbytes, dtype, reduce_op)
    else:
        check_logarithmic(op, size, nbytes, dtype, reduce_op, phases=2)


def check_large(op, size, dtype, reduce_op, share=SMALL_BYTES + 4096):
    nbytes, counts, what = checked(op, size, size * share + 12, dtype, reduce_op)
    others = nbytes * (size - 1) / size
    # The least that must be sent by all ranks together, and by the busiest.
    total, busiest = {
        "broadcast": (size * others, nbytes),
        "all_reduce": (2 * size * others, 2 * others),
        "reduce": (size * others + others, nbytes),  # the last term spreads the work of reducing
        "gather": (others, nbytes / size),
        "scatter": (others, others),
    }.get(op, (size * others, others))
    assert sum(each.bytes_sent for each in counts) <= total + dtype.itemsize, what
    assert max(each.bytes_sent for each in counts) <= busiest * 1.001, what


def check_group(size):
    assert all(each.steps == math.ceil(math.log2(size)) for each in checked("barrier", size, 0)[1])
    for op, *arithmetic in CASES:
        for check in (check_small, check_medium, check_large):
            check(op, size, *arithmetic)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8, 9, 13, 16])
def test_a_sample_of_groups(size):
    check_group(size)


@pytest.mark.slow
@pytest.mark.parametrize("size", range(1, 33))
def test_every_group_up_to_32(size):
    check_group(size)


@pytest.mark.heavy
@pytest.mark.parametrize("size", [*range(33, 65), 100])
def test_every_group_up_to_64_and_some_larger(size):
    check_group(size)


@pytest.mark.parametrize(
    "size",
    [
        129,
        pytest.param(1000, marks=pytest.mark.slow),
        *(pytest.param(n, marks=pytest.mark.heavy) for n in (1024, 2049, 4096)),
    ],
)
@pytest.mark.parametrize(
    "op", ["barrier", "broadcast", "all_reduce", "reduce", "all_gather", "gather", "scatter"]
)
def test_small_calls_of_large_groups(op, size):
    check_small(op, size, torch.bfloat16, "sum")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("check", "op", "size", "dtype", "reduce_op"),
    [
        *((check_medium, op, 4096, torch.bfloat16, "sum") for op in (*IN_PLACE, "gather", "scatter")),
        (check_medium, "all_gather", 4096, torch.float32, "sum"),
        (check_medium, "reduce_scatter", 2049, torch.bfloat16, "sum"),
        (check_large, "all_reduce", 1025, torch.float32, "avg"),
        (check_large, "gather", 4096, torch.float32, "sum"),
        (check_small, "all_to_all", 300, torch.float32, "sum"),
        (check_small, "all_reduce", 200, torch.int32, "avg"),
    ],
)
def test_other_calls_of_large_groups(check, op, size, dtype, reduce_op):
    check(op, size, dtype, reduce_op)


@pytest.mark.parametrize("size", [1, 2, 5, 11])
def test_a_named_algorithm_serves_every_length_in_bounded_scratch(size):
    for (op, *arithmetic), nbytes in itertools.product(CASES, (12, 4100, SCRATCH_BYTES * (size + 1) + 12)):
        for algorithm in (None, *ALGORITHMS[op]):
            checked(op, size, nbytes, *arithmetic, algorithm)


def test_a_ring_talks_only_to_its_neighbours():
    for op in ("all_reduce", "all_gather", "reduce_scatter"):
        route = plan(op, make_call(op, 4, 12, 1000), declarations(12)[4], "ring")
        exchanges = [step for step in route.steps if hasattr(step, "sends")]
        assert {(step.sends[0][1], step.recvs[0][1]) for step in exchanges} == {(5, 3)}


@pytest.mark.parametrize("size", [2, 9, 21])
def test_uneven_forms(size):
    def specs(*lengths):
        return tuple(
            Spec(torch.Size([n]), torch.float32, torch.device("cpu"), torch.strided) for n in lengths
        )

    draw = random.Random(size)
    sent = [tuple(draw.choice([0, 0, 1, 50_000]) for _ in range(size)) for _ in range(size)]
    expected, parts, ranks = list(zip(*sent, strict=True)), (7, *sent[0][1:]), range(size)
    reduction = make_call("reduce", 0, size, 1).reduction
    for calls in (
        [Call("all_to_all", specs(*expected[r]), specs(*sent[r])) for r in ranks],
        [
            Call(
                "all_to_all_single",
                specs(sum(expected[r])),
                specs(sum(sent[r])),
                splits=(expected[r], sent[r]),
            )
            for r in ranks
        ],
        [Call("all_gather", specs(*parts), specs(parts[r])) for r in ranks],
        [Call("reduce_scatter", specs(parts[r]), specs(*parts), reduction) for r in ranks],
    ):
        check_routes([forms.plan(*each, None) for each in zip(calls, declarations(size), strict=True)], calls)


class BlockingRelay(Relay):
    capabilities = replace(Relay.capabilities, independent_p2p=False, blocking_only=True)


@pytest.mark.parametrize(("plugin", "transfer"), [(Relay, "independent"), (BlockingRelay, "blocking")])
@pytest.mark.parametrize("size", [2, 3, 11])
def test_they_stay_right_when_relay_cuts_a_call_into_chunks(size, plugin, transfer):
    ranks = tuple(range(size))
    relays = [Declaration(plugin, rank, ranks, size, torch.device("cpu")) for rank in ranks]
    for op, dtype, reduce_op in CASES:
        length = (9 << 20) // dtype.itemsize // (1 if op in IN_PLACE else size) + 1
        calls = [make_call(op, rank, size, length, dtype, reduce_op, size - 2) for rank in ranks]
        routes = [forms.plan(*each, None) for each in zip(calls, relays, strict=True)]
        check_routes(routes, calls, transfer=transfer)


def test_relay_starts_all_chunks_of_a_broadcast_together():
    relay = Declaration(Relay, 0, (0, 1), 2, torch.device("cpu"))
    counts = count(forms.plan(make_call("broadcast", 0, 2, 32 << 20, torch.uint8), relay, None))
    assert (counts.steps, counts.messages_sent) == (1, 4)
