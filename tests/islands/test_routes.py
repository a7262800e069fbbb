"""Routes across islands, checked as data."""

import itertools
import random

import pytest
import torch

from accel_plugins.engine.planning import forms, leaders
from accel_plugins.engine.planning.layout import Layout
from accel_plugins.engine.transport.declaration import Declaration
from accel_shm import Shm
from route_checker import check_routes, count, make_call
from toy_backends import toy

OPS = ["barrier", "broadcast", "all_reduce", "reduce", "all_gather", "gather", "scatter"]
OPS += ["reduce_scatter", "all_to_all"]
CPU, MIB = torch.device("cpu"), 1 << 20
TRANSFER_ONLY = toy(multi_host=False)


def route_of(plugin, names, rank, call):
    layout = Layout(Declaration(plugin(), rank, tuple(range(len(names))), len(names), CPU), names)
    return forms.plan(call, layout.own, layout.wire, layout.islands), layout.islands


def checked(plugin, names, op, length, roundings=1, transfer="independent", **options):
    calls = [make_call(op, rank, len(names), length, **options) for rank in range(len(names))]
    routes, islands = zip(*(route_of(plugin, names, *each) for each in enumerate(calls)), strict=True)
    return check_routes(routes, calls, islands=islands[0], transfer=transfer, roundings=roundings)


def crossing(names, counts):
    sent = ((rank, *edge) for rank, each in enumerate(counts) for edge in each.on_fallback.items())
    return sum(nbytes for rank, peer, nbytes in sent if names[rank] != names[peer])


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(leaders, "_CHUNK_BYTES", 64)
    monkeypatch.setattr(leaders, "SMALL_BYTES", 16)


@pytest.mark.parametrize("op", OPS)
def test_any_layout_gives_every_rank_its_result(op, small_chunks):
    chance = random.Random(op)
    layouts = ["ab", "aab", "abab", "abc", "aaaabbbb", "abbbbbbbbbbc"]
    layouts += ["ab" + "".join(chance.choices("abcdefghijk", k=chance.randrange(16))) for _ in range(3)]
    for names, plugin in zip(layouts, itertools.cycle([Shm, TRANSFER_ONLY])):
        for length in (1, chance.randrange(2, 100)):
            device = chance.choice(["cpu", "meta"])  # any other device goes through the host
            checked(plugin, names, op, length, root=chance.randrange(len(names)), device=device)


@pytest.mark.parametrize("op", OPS)
def test_a_wire_that_finishes_each_batch_at_once_never_deadlocks(op, small_chunks, monkeypatch):
    from accel_plugins.engine.planning import layout

    monkeypatch.setattr(layout.registry, "plugins", lambda: [toy(name="plain")()])
    monkeypatch.setenv("ACCEL_PLUGINS_BETWEEN_ISLANDS", "plain")
    checked(TRANSFER_ONLY, "abaccabab", op, 100, transfer="blocking", root=4)


@pytest.mark.parametrize("op", ["all_reduce", "reduce", "reduce_scatter"])
@pytest.mark.parametrize(
    ("dtype", "reduce_op"),
    [(torch.float16, "sum"), (torch.float16, "avg"), (torch.bfloat16, "premul_sum"), (torch.int32, "avg")],
)
def test_what_the_vendor_does_not_add_up_is_rounded_once(op, dtype, reduce_op, small_chunks):
    checked(TRANSFER_ONLY, "aabcbaa", op, 70, dtype=dtype, reduce_op=reduce_op, root=3)


@pytest.mark.parametrize("names", ["aaaabbbb", "abababab", "abbbbb"])
def test_each_byte_crosses_once_and_twice_in_an_all_reduce(names):
    length, size = 3 * MIB + 5, len(names)
    least = {"all_reduce": 2, "broadcast": 1, "all_gather": size, "reduce_scatter": size}
    for op, parts in least.items():
        part = length // size if parts == size else length
        assert crossing(names, checked(Shm, names, op, part)) == parts * part * 4, op


@pytest.mark.parametrize("op", ["all_reduce", "broadcast", "all_gather", "reduce_scatter"])
def test_the_stages_of_a_gibibyte_overlap_in_little_memory(op):
    length = (1 << 28) // (8 if op in ("all_gather", "reduce_scatter") else 1)
    route, _ = route_of(Shm, "aaaabbbb", 5, make_call(op, 5, 8, length, device="meta"))
    assert count(route).scratch_bytes < 32 * MIB
    assert sum(type(step).__name__ == "Start" for step in route.steps) > 100


def test_a_small_all_reduce_among_many_islands_takes_few_steps():
    counts = checked(Shm, [rank // 4 for rank in range(256)], "all_reduce", 1024)
    assert max(each.messages_sent for each in counts) <= 6
