"""Checks a group's routes without running them, on symbols in place of data."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from fractions import Fraction

import torch

from accel_plugins.engine.call import Call, Reduction, Spec
from accel_plugins.engine.execution import route as steps
from route_checker.simulation import BadRoute, Group, Rank
from route_checker.symbols import FAMILIES, meaning

__all__ = ["BadRoute", "check_routes", "count", "make_call"]


@dataclass
class Counts:
    """What one rank does. ``depth`` is the longest chain of exchanges, on any ranks, that it waits for."""

    depth: int = 0
    steps: int = 0
    messages_sent: int = 0
    messages_received: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    most_peers: int = 0
    scratch_bytes: int = 0
    #: The bytes sent on the fallback, by peer.
    on_fallback: dict = field(default_factory=lambda: defaultdict(int))


def make_call(op, rank, size, length, dtype=torch.float32, reduce_op="sum", root=0, device="cpu"):
    """Return one rank's call of a Communicator's ``op``. ``length`` counts one rank's part."""
    part, whole = (
        (Spec(torch.Size([count]), dtype, torch.device(device), torch.strided),)
        for count in (length, length * size)
    )
    name, outputs, inputs = {
        "barrier": (op, (), ()),
        "all_gather": ("all_gather_into_tensor", whole, part),
        "gather": ("gather_into_tensor", whole * (rank == root), part),
        "scatter": (op, part, part * size * (rank == root)),
        "reduce_scatter": ("reduce_scatter_tensor", part, whole),
        "all_to_all": ("all_to_all_single", whole, whole),
    }.get(op, (op, part, ()))
    reduction = Reduction(reduce_op, 0.5 if reduce_op == "premul_sum" else None) if "reduce" in op else None
    return Call(
        name, outputs, inputs, reduction, root if op in ("broadcast", "reduce", "gather", "scatter") else None
    )


def count(route):
    """Count one route by itself, which leaves out ``depth``."""
    counts, scratch = Counts(), {}
    for step in route.steps:
        if isinstance(step, steps.Allocate):
            scratch[step.buffer.slot] = step.buffer.whole().nbytes
            counts.scratch_bytes = max(counts.scratch_bytes, sum(scratch.values()))
        elif isinstance(step, steps.Exchange | steps.Start):
            sends, recvs, on_fallback = getattr(step, "exchange", step)
            counts.steps += 1
            counts.messages_sent += len(sends)
            counts.messages_received += len(recvs)
            counts.bytes_sent += sum(span.nbytes for span, _ in sends)
            counts.bytes_received += sum(span.nbytes for span, _ in recvs)
            counts.most_peers = max(counts.most_peers, *(len({p for _, p in s}) for s in (sends, recvs)))
            for span, peer in sends if on_fallback else ():
                counts.on_fallback[peer] += span.nbytes
    return counts


def check_routes(routes, calls, *, islands=None, transfer="blocking", roundings=1):
    """Raise ``BadRoute`` unless the routes carry out the calls, one of each for each rank. Return ``Counts``.

    No message is buffered. Outputs must hold each contribution once, those of an all_reduce must be combined
    in one order on all ranks, and a tensor that a route doesn't write must stay as it is.

    :param islands: Lists of group ranks. The vendor's peers, roots and collectives count within the rank's
        own list, and the fallback's peers in the whole group.
    :param transfer: With ``"independent"``, a ``Start`` goes on beside later steps. With ``"batched"`` it
        ends at once. With ``"blocking"``, the strictest, a batch also goes one message at a time.
    :param roundings: How often a narrow float or an integer mean may be rounded.
    """
    ranks = [Rank(rank, *pair) for rank, pair in enumerate(zip(routes, calls, strict=True))]
    call, reduction = calls[0], calls[0].reduction
    op = FAMILIES.get(call.name, call.name)
    inputs = [
        rank.given(rank.inputs if op not in ("broadcast", "reduce", "all_reduce") else rank.outputs)
        for rank in ranks
    ]
    if reduction and reduction.factor is not None:
        inputs = [each.times(Fraction(reduction.factor)) for each in inputs]
    lengths = [sum(span.length for span in rank.outputs) for rank in ranks]
    sent = [route.counts and route.counts[1] for route in routes]
    expected = meaning(op, inputs, lengths, call.root, reduction and reduction.op, sent, None)

    Group(ranks, islands or [range(len(ranks))], transfer).run()

    first = ranks[0].given(ranks[0].outputs)
    for rank, wanted in zip(ranks, expected, strict=True):
        got = rank.given(rank.outputs)
        if op == "barrier" and rank.heard != (1 << len(ranks)) - 1:
            rank.fail("leaves the barrier before it has heard from every rank")
        if wanted is None or (op == "all_reduce" and rank.rank and got == first):
            continue
        if got != wanted and (place := got.difference(wanted, 2)) is not None:
            rank.fail(f"has a wrong element {place}: a contribution is missing, doubled or misplaced")
        if reduction and max((value[3] for value in got.values), default=0) > roundings:
            rank.fail("has a result that was rounded too often")
        if op == "all_reduce" and (place := got.difference(first, 3)) is not None:
            rank.fail(f"combines element {place} in another order than rank 0, so its bits may differ")
    return [replace(count(rank.route), depth=rank.depth) for rank in ranks]
