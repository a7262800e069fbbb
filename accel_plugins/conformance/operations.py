"""For each function of ``torch.distributed``: its tensors, what they must hold, and the call itself."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from typing import Any

from accel_plugins.conformance.calls import CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.operands import Operands

#: Makes the call, given ``async_op``. Returns what there is to wait for: nothing, a work, or a list of them.
Start = Callable[..., Any]


def case_for(call: CallSpec, ranks: tuple[int, ...] | None = None, **members: Any) -> Case:
    """Return the case that makes the call and checks its tensors."""
    defaults = {
        "op": call.op,
        "variant": call.variant,
        "needs": call.needs,
        "run": partial(perform, call=call),
    }
    return Case(ranks=ranks, **{**defaults, **members})


def special_case(word: str, run: Callable[..., object], call: CallSpec, **members: Any) -> Case:
    """Return a case that has its own way, ``run(context, call)``, to make or check the call."""
    return case_for(call, variant=f"{call.variant}-{word}", run=partial(run, call=call), **members)


def plain_call(case: Case) -> CallSpec | None:
    """Return the call of a case that does nothing but make it and check its tensors."""
    return case.run.keywords["call"] if isinstance(case.run, partial) and case.run.func is perform else None


def perform(context: Context, call: CallSpec, step: int = 0) -> None:
    operands = Operands(context, call, step)
    wait_for(start(operands))
    operands.check()


def start(operands: Operands) -> list[Any]:
    """Make the tensors and the call, and return the works."""
    return prepare(operands)()


def prepare(operands: Operands) -> Callable[[], list[Any]]:
    """Make the tensors, and return the function that makes the call."""
    call = operands.call
    begin = _in_manager(operands) if call.form.startswith("manager") else _OPERATIONS[call.op](operands)

    def make_call() -> list[Any]:
        started = begin(async_op=call.asynchronous)
        if started is None and call.asynchronous:
            operands.context.wrong("an asynchronous call returned no work")
        return started if isinstance(started, list) else [] if started is None else [started]

    return make_call


def wait_for(works: list[Any]) -> None:
    for work in works:
        work.wait()


def broadcast(o: Operands) -> Start:
    values = o.part(o.call.root)
    tensor = o.input("tensor", values) if o.is_root else o.output("tensor", values)
    return partial(o.dist.broadcast, tensor, o.global_root, o.group)


def all_reduce(o: Operands) -> Start:
    if o.call.entries:
        entries = enumerate(map(o.entry, range(o.call.entries)))
        tensors = [each.in_place(f"tensors[{i}]", each.part(o.rank), each.reduced()) for i, each in entries]
        return partial(o.dist.all_reduce_coalesced, tensors, o.reduce_op, o.group)
    if o.call.form == "coalesced":
        shapes = enumerate([o.call.shape, (2, *o.call.shape), o.call.shape])
        tensors = [o.in_place(f"tensors[{i}]", o.part(o.rank, i, s), o.reduced(i, s)) for i, s in shapes]
        return partial(o.dist.all_reduce_coalesced, tensors, o.reduce_op, o.group)
    return partial(o.dist.all_reduce, o.in_place("tensor", o.part(o.rank), o.reduced()), o.reduce_op, o.group)


def reduce(o: Operands) -> Start:
    mine = o.part(o.rank)
    if o.is_root:
        tensor = o.in_place("tensor", mine, o.reduced())
    else:
        tensor = o.in_place(
            "tensor", mine, mine, advice="reduce changes the tensor of a rank that is not the root"
        )
    return partial(o.dist.reduce, tensor, o.global_root, o.reduce_op, o.group)


def all_gather(o: Operands) -> Start:
    if o.call.form == "coalesced":
        inputs = [o.input(f"inputs[{i}]", o.part(o.rank, i)) for i in range(2)]
        lists = [[o.output(f"outputs[{p}][{i}]", o.part(p, i)) for i in range(2)] for p in o.peers]
        return partial(o.dist.all_gather_coalesced, lists, inputs, o.group)
    parts = [o.part(peer, 0, o.shape_between(peer, 0)) for peer in o.peers]
    tensor = o.input("tensor", parts[o.rank])
    outputs = [_output_or(o, tensor, f"tensor_list[{peer}]", parts[peer], peer) for peer in o.peers]
    return partial(o.dist.all_gather, outputs, tensor, o.group)


def all_gather_into_tensor(o: Operands) -> Start:
    function = getattr(o.dist, "all_gather_single" if o.call.form == "single" else "all_gather_into_tensor")
    everything = o.joined([o.part(peer) for peer in o.peers])
    if o.call.in_place:
        stale = o.joined([o.part(peer, 0 if peer == o.rank else 1) for peer in o.peers])
        output = o.in_place("output", stale, everything)
        return partial(function, output, _own_part(o, output), o.group)
    tensor = o.input("input", o.part(o.rank))
    return partial(function, o.output("output", everything), tensor, o.group)


def gather(o: Operands) -> Start:
    tensor = o.input("tensor", o.part(o.rank))
    if o.call.form == "single":
        output = o.output("output", o.joined([o.part(peer) for peer in o.peers])) if o.is_root else None
        return partial(o.dist.gather_single, tensor, output, o.global_root, o.group)
    outputs = None
    if o.is_root:
        outputs = [_output_or(o, tensor, f"gather_list[{peer}]", o.part(peer), peer) for peer in o.peers]
    return partial(o.dist.gather, tensor, outputs, o.global_root, o.group)


def scatter(o: Operands) -> Start:
    inputs = None
    if o.is_root:
        inputs = [o.input(f"scatter_list[{peer}]", o.part(o.rank, peer)) for peer in o.peers]
    expected = o.part(o.call.root, o.rank)
    tensor = inputs[o.rank] if inputs and o.call.in_place else o.output("tensor", expected)
    return partial(o.dist.scatter, tensor, inputs, o.global_root, o.group)


def reduce_scatter(o: Operands) -> Start:
    shapes = [o.shape_between(peer, 0) for peer in o.peers]
    inputs = [o.input(f"input_list[{peer}]", o.part(o.rank, peer, shapes[peer])) for peer in o.peers]
    output = o.output("output", o.reduced(o.rank, shapes[o.rank]))
    return partial(o.dist.reduce_scatter, output, inputs, o.reduce_op, o.group)


def reduce_scatter_tensor(o: Operands) -> Start:
    function = getattr(
        o.dist, "reduce_scatter_single" if o.call.form == "single" else "reduce_scatter_tensor"
    )
    parts = [o.part(o.rank, peer) for peer in o.peers]
    if o.call.in_place:
        after = [o.reduced(peer) if peer == o.rank else parts[peer] for peer in o.peers]
        tensor = o.in_place("input", o.joined(parts), o.joined(after))
        return partial(function, _own_part(o, tensor), tensor, o.reduce_op, o.group)
    tensor = o.input("input", o.joined(parts))
    return partial(function, o.output("output", o.reduced(o.rank)), tensor, o.reduce_op, o.group)


def all_to_all(o: Operands) -> Start:
    sent, received = _exchanged_parts(o)
    inputs = [o.input(f"input_tensor_list[{peer}]", sent[peer]) for peer in o.peers]
    outputs = [o.output(f"output_tensor_list[{peer}]", received[peer]) for peer in o.peers]
    return partial(o.dist.all_to_all, outputs, inputs, o.group)


def all_to_all_single(o: Operands) -> Start:
    sent, received = _exchanged_parts(o)
    if o.call.in_place:
        advice = "all_to_all_single can't use its input as its output"
        output = tensor = o.in_place("output", o.joined(sent), o.joined(received), advice)
    else:
        tensor = o.input("input", o.joined(sent))
        output = o.output("output", o.joined(received))
    has_splits = o.call.needs.op == "all_to_all_v"
    splits = [[len(part) for part in parts] if has_splits else None for parts in (received, sent)]
    return partial(o.dist.all_to_all_single, output, tensor, splits[0], splits[1], o.group)


def send(o: Operands) -> Start:
    """The root sends to every other rank, or a message goes round a ring.

    No two ranks send to each other at once, since blocking sends could then deadlock.
    """
    if o.call.form == "ring":
        steps = [_sending(o, (o.rank + 1) % o.size), _receiving(o, (o.rank - 1) % o.size)]
        steps = steps if o.is_root else steps[::-1]
    elif o.is_root:
        steps = [_sending(o, peer) for peer in o.peers if peer != o.rank]
    else:
        steps = [_receiving(o, o.call.root)]

    def begin(async_op: bool) -> list[Any]:
        names = {"isend": "isend", "irecv": "irecv"} if async_op else {"isend": "send", "irecv": "recv"}
        works = [getattr(o.dist, names[name])(tensor, peer, o.group) for name, tensor, peer in steps]
        return works if async_op else []

    return begin


def batch_isend_irecv(o: Operands) -> Start:
    """By default a ring in which every rank lists its send first."""
    form, after, before = o.call.form, (o.rank + 1) % o.size, (o.rank - 1) % o.size
    others = [peer for peer in o.peers if peer != o.rank]
    targets, sources = {
        "halo": ([after, before], [before, after]),
        "all_pairs": (others, others),
        "self_send": ([o.rank], [o.rank]),
        "self_and_others": (list(o.peers), list(o.peers)),
        "many_messages": ([after] * (o.call.entries or 9), [before] * (o.call.entries or 9)),
    }.get(form, ([after], [before]))
    sends = [_sending(o, peer, targets[:i].count(peer)) for i, peer in enumerate(targets)]
    receives = [_receiving(o, peer, sources[:i].count(peer)) for i, peer in enumerate(sources)]
    if form == "receives_first" or (form == "alternating" and o.rank % 2):
        batch = receives + sends
    else:
        batch = sends + receives
    if form == "all_pairs":
        random.Random(o.context.seed + o.rank).shuffle(batch)
    messages = [o.dist.P2POp(getattr(o.dist, name), tensor, peer, o.group) for name, tensor, peer in batch]

    def begin(async_op: bool) -> list[Any]:
        works = o.dist.batch_isend_irecv(messages)
        if async_op:
            return works
        wait_for(works)
        return []

    return begin


def _in_manager(o: Operands) -> Start:
    """Calls under ``_coalescing_manager``, which is what torch's own libraries use."""
    calls = [_OPERATIONS[o.call.op](o.entry(number)) for number in range(o.call.entries or 3)]
    device = o.context.device if o.call.form == "manager_on_device" else None

    def begin(async_op: bool) -> Any:
        with o.dist._coalescing_manager(o.group, device, async_ops=async_op) as manager:
            for call in calls:
                call()
        return manager if async_op else None

    return begin


def _own_part(o: Operands, joined: Any) -> Any:
    if o.call.form == "stacked" or not o.call.shape:
        return joined[o.rank]
    return joined.narrow(0, o.rank * o.call.shape[0], o.call.shape[0])


def _output_or(o: Operands, own: Any, name: str, expected: Any, peer: int) -> Any:
    return own if o.call.in_place and peer == o.rank else o.output(name, expected)


def _exchanged_parts(o: Operands) -> tuple[list[Any], list[Any]]:
    sent = [o.part(o.rank, peer, o.shape_between(o.rank, peer)) for peer in o.peers]
    return sent, [o.part(peer, o.rank, o.shape_between(peer, o.rank)) for peer in o.peers]


def _sending(o: Operands, peer: int, number: int = 0) -> tuple[str, Any, int]:
    o = o.entry(number) if o.call.entries else o
    tensor = o.input(f"message {number} to {peer}", o.part(o.rank, peer + number * o.size))
    return "isend", tensor, o.context.ranks[peer]


def _receiving(o: Operands, peer: int, number: int = 0) -> tuple[str, Any, int]:
    o = o.entry(number) if o.call.entries else o
    tensor = o.output(f"message {number} from {peer}", o.part(peer, o.rank + number * o.size))
    return "irecv", tensor, o.context.ranks[peer]


_OPERATIONS = {
    function.__name__: function
    for function in (
        broadcast,
        all_reduce,
        reduce,
        all_gather,
        all_gather_into_tensor,
        gather,
        scatter,
        reduce_scatter,
        reduce_scatter_tensor,
        all_to_all,
        all_to_all_single,
        send,
        batch_isend_irecv,
    )
}
