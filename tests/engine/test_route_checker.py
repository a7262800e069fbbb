"""The checker accepts sound routes of every kind of step, and finds each way of spoiling them."""

from dataclasses import replace

import pytest
import torch

from accel_plugins.engine.execution.route import Copy, Exchange, Finish, Native, Reduce, Scale, Start
from accel_plugins.engine.planning import forms
from accel_plugins.engine.planning.draft import Draft
from accel_plugins.engine.transport.declaration import Declaration
from accel_shm import Shm
from route_checker import BadRoute, check_routes, make_call
from toy_backends import toy


def planned(plugin, op, size, *arguments):
    calls, ranks = [make_call(op, rank, size, *arguments) for rank in range(size)], tuple(range(size))
    declarations = [Declaration(plugin, rank, ranks, size, torch.device("cpu")) for rank in ranks]
    return [forms.plan(*each, None) for each in zip(calls, declarations, strict=True)], calls


def changed(kind, change):
    """Return a function that puts ``change(step)``, a list, in place of the first step of this kind."""

    def spoil(steps):
        index = next(index for index, step in enumerate(steps) if isinstance(step, kind))
        return [*steps[:index], *change(steps[index]), *steps[index + 1 :]]

    return spoil


def with_send(change):
    return changed(Exchange, lambda step: [step._replace(sends=[change(*step.sends[0])])])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (changed(Exchange, lambda step: []), "waits for ever"),
        (with_send(lambda span, peer: (span, peer + 1)), "waits for ever"),
        (with_send(lambda span, peer: (span, 0)), "for itself"),
        (with_send(lambda span, peer: (span.part(0, 7), peer)), "another length"),
        (with_send(lambda span, peer: (span._replace(start=1), peer)), "outside its memory"),
        (changed(Exchange, lambda step: [step._replace(on_fallback=True)]), "waits for ever"),
        (changed(Exchange, lambda step: [step._replace(recvs=step.sends)]), "the same exchange uses"),
        (
            changed(Exchange, lambda step: [step._replace(sends=[]), step._replace(recvs=[])]),
            "waits for ever",
        ),
        (changed(Exchange, lambda step: [Start(step)]), "while an exchange that it has started"),
        (changed(Exchange, lambda step: [step, Finish()]), "no exchange to finish"),
        (changed(Reduce, lambda step: []), "missing, doubled or misplaced"),
        (changed(Reduce, lambda step: [step, step]), "missing, doubled or misplaced"),
        (changed(Reduce, lambda step: [step._replace(parts=step.parts[::-1])]), "another order"),
        (
            changed(Reduce, lambda step: [step, Copy(step.target.part(0, 1), step.target.part(1, 2))]),
            "misplaced",
        ),
        (changed(Scale, lambda step: [step, Scale(step.source, step.target, 1), step]), "rounded too often"),
        (changed(Scale, lambda step: []), "missing, doubled or misplaced"),
    ],
)
def test_it_finds_a_spoilt_step(spoil, words):
    routes, calls = planned(toy(), "all_reduce", 16, 8, torch.bfloat16)
    assert [each.depth for each in check_routes(routes, calls)] == [4] * 16
    routes[0] = replace(routes[0], steps=spoil(routes[0].steps))
    with pytest.raises(BadRoute, match=words):
        check_routes(routes, calls)


def test_it_finds_a_changed_input_and_a_barrier_that_lets_ranks_through():
    routes, calls = planned(toy(), "reduce", 3, 100_000)
    tensor = Draft(calls[1]).outputs[0]
    routes[1] = replace(routes[1], steps=[*routes[1].steps, Scale(tensor, tensor, 2)])
    with pytest.raises(BadRoute, match="must stay as it is"):
        check_routes(routes, calls)
    routes, calls = planned(toy(), "barrier", 5, 0)
    with pytest.raises(BadRoute, match="heard from every rank"):
        check_routes([replace(route, steps=route.steps[:-1]) for route in routes], calls)


@pytest.mark.parametrize(
    "op",
    [
        "barrier",
        "broadcast",
        "all_reduce",
        "reduce",
        "all_gather",
        "gather",
        "scatter",
        "reduce_scatter",
        "all_to_all",
    ],
)
def test_it_knows_the_vendors_collectives(op):
    for reduce_op in ("avg", "premul_sum"):
        check_routes(*planned(Shm, op, 3, 5, torch.float32, reduce_op, 1))


def test_it_knows_the_vendors_factor():
    call = make_call("all_reduce", 0, 2, 5, reduce_op="premul_sum")
    draft = Draft(call)
    draft.steps.append(Native("all_reduce", [*draft.outputs, "premul_sum"], None, 0.5))
    check_routes([draft.route(None)] * 2, [call] * 2)
    draft.steps[0] = draft.steps[0]._replace(factor=None)
    with pytest.raises(BadRoute, match="wrong element"):
        check_routes([draft.route(None)] * 2, [call] * 2)


def test_it_finds_vendors_collectives_that_differ():
    routes, calls = planned(Shm, "broadcast", 3, 5)
    other_root = changed(Native, lambda step: [step._replace(arguments=[step.arguments[0], 2])])
    routes[1] = replace(routes[1], steps=other_root(routes[1].steps))
    with pytest.raises(BadRoute, match="doesn't fit"):
        check_routes(routes, calls)


def test_it_follows_islands_and_overlapped_exchanges():
    def route(rank, call):
        draft, twin = Draft(call), rank ^ 1
        (tensor,) = draft.outputs
        theirs = draft.like(tensor, tensor.length)
        draft.steps += [
            Native("all_reduce", [tensor, "sum"], None),
            Start(Exchange([(tensor, twin)], [], True)),
            Exchange([], [(theirs, twin)], True),
            Finish(),
            Reduce(tensor, [theirs, tensor] if rank % 2 else [tensor, theirs], "sum"),
        ]
        return draft.route(None)

    calls, islands = [make_call("all_reduce", rank, 4, 10) for rank in range(4)], [[0, 2], [1, 3]]
    routes = [route(*each) for each in enumerate(calls)]
    assert check_routes(routes, calls, islands=islands, transfer="independent")[2].on_fallback == {3: 40}
    with pytest.raises(BadRoute, match="waits for ever"):
        check_routes(routes, calls, islands=islands, transfer="batched")
    with pytest.raises(BadRoute, match="doubled"):
        check_routes(routes, calls, transfer="independent")
