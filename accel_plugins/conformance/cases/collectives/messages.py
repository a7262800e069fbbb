"""How sends find their receives: by order, by tag, from any source, and beside collectives."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch.distributed as dist

from accel_plugins.conformance.buffers import first_difference
from accel_plugins.conformance.calls import CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.context import LATE_SECONDS, Context
from accel_plugins.conformance.inventory import supports_coalescing
from accel_plugins.conformance.operands import Operands
from accel_plugins.conformance.operations import case_for, perform, special_case, wait_for
from accel_plugins.conformance.setting import Setting

_SEND = CallSpec("send", shape=(128,))
_BATCH = CallSpec("batch_isend_irecv", shape=(128,))
_LENGTHS = (128, 65536, 256, 128)


def cases(setting: Setting) -> Iterator[Case]:
    if setting.world_size == 1:
        return
    yield special_case("in_order", _in_order, _SEND)
    yield special_case("in_order", _in_order, _BATCH)
    yield special_case("two_ranks_only", _two_ranks_only, _BATCH)
    yield special_case("early_receives", _early_receives, _SEND)
    tagged = replace(_BATCH.needs, flags=("tags",))
    yield special_case("tags", _tags_out_of_order, _BATCH, needs=tagged)
    yield special_case("tags", _tags_in_order, _SEND, needs=tagged)
    any_source = replace(_SEND.needs, flags=("any_source",))
    for ranks in (None, tuple(range(setting.world_size))[-2:])[: 1 + (setting.world_size > 2)]:
        run = partial(_any_source, call=_SEND)
        yield case_for(_SEND, ranks, variant=f"{_SEND.variant}-any_source", run=run, needs=any_source)
    independent = setting.strict or setting.has("independent_p2p")
    skip = "" if independent else "independent_p2p is not declared"
    if setting.has("ordered_launches"):
        skip = "with ordered_launches, all ranks must start their calls in one order"
    yield special_case("pending_receive", _pending_receive, _SEND, skip=skip)
    skip = "" if setting.has("independent_p2p") else "independent_p2p is not declared"
    yield special_case("facing", _facing_sends, replace(_SEND, shape=(2**20,)), skip=skip)
    if setting.capabilities is not None:
        yield Case(op="batch_isend_irecv", variant="supports_coalescing", run=_coalescing_flag)


def _in_order(context: Context, call: CallSpec) -> None:
    """Messages arrive in the order in which they were sent, whether their sizes differ or not."""
    o = Operands(context, call)
    first, last = 0, o.size - 1
    parts = [o.part(first, number, (length,)) for number, length in enumerate(_LENGTHS)]
    if call.op == "batch_isend_irecv":
        perform(context, call)
    if o.rank not in (first, last):
        return
    make, post, peer = (o.input, dist.isend, last) if o.rank == first else (o.output, dist.irecv, first)
    tensors = [make(f"message {number}", part) for number, part in enumerate(parts)]
    if call.op == "send":
        wait_for([post(tensor, peer) for tensor in tensors])
    else:
        wait_for(dist.batch_isend_irecv([dist.P2POp(post, tensor, peer) for tensor in tensors]))
    o.check()


def _two_ranks_only(context: Context, call: CallSpec) -> None:
    """torch lets a backend demand every rank for a group's first batch, but not for later ones."""
    perform(context, call)
    if pair := context.within(context.ranks[-2:], context.group):
        perform(pair, call, step=1)
    context.exchange()


def _tags(context: Context) -> tuple[int, ...]:
    max_tag = context.setting.capabilities.max_tag if context.setting.capabilities else None
    return 7, 3, max_tag() if max_tag else 2**20


def _tags_in_order(context: Context, call: CallSpec) -> None:
    o = Operands(context, call)
    for number, tag in enumerate(_tags(context)):
        if o.rank == 0:
            dist.send(o.input(f"tag {tag}", o.part(0, number)), 1, tag=tag)
        elif o.rank == 1:
            dist.recv(o.output(f"tag {tag}", o.part(0, number)), 0, tag=tag)
    o.check()


def _tags_out_of_order(context: Context, call: CallSpec) -> None:
    o, tags = Operands(context, call), _tags(context)
    after, before = (o.rank + 1) % o.size, (o.rank - 1) % o.size
    sent = {tag: o.input(f"tag {tag}", o.part(o.rank, number)) for number, tag in enumerate(tags)}
    received = {tag: o.output(f"tag {tag}", o.part(before, number)) for number, tag in enumerate(tags)}
    batch = [dist.P2POp(dist.isend, sent[tag], after, tag=tag) for tag in tags]
    batch += [dist.P2POp(dist.irecv, received[tag], before, tag=tag) for tag in reversed(tags)]
    wait_for(dist.batch_isend_irecv(batch))
    in_order = not any(
        first_difference("", received[tag].cpu(), o.part(before, number))
        for number, tag in enumerate(reversed(tags))
    )
    if in_order and not context.setting.has("tags"):
        context.advise("tags are ignored: messages arrive in the order they were sent")
    else:
        o.check()


def _any_source(context: Context, call: CallSpec) -> None:
    """Each rank in turn sends to rank 0, which must say who it was."""
    if not context.setting.has("any_source") and not _posts_open_receive(context):
        return
    for sender in reversed(range(1, context.size)):
        o = Operands(context, call, step=sender)
        if o.rank == 0:
            tensor = o.output("tensor", o.part(sender))
            context.expect_equal("the source", dist.recv(tensor, group=o.group), context.ranks[sender])
        elif o.rank == sender:
            dist.send(o.input("tensor", o.part(sender)), context.ranks[0], o.group)
        o.check()
        context.exchange()


def _posts_open_receive(context: Context) -> bool:
    """Find out if an undeclared any-source receive is refused before anything is sent to it."""
    o = Operands(context, _SEND)
    try:
        work = dist.irecv(o.output("tensor", o.part(1)), group=o.group) if o.rank == 0 else None
    except Exception:
        context.exchange("refused")
        raise
    if "refused" in context.exchange():
        return False
    if o.rank == 1:
        dist.send(o.input("tensor", o.part(1)), context.ranks[0], o.group)
    wait_for([work] if work else [])
    o.check()
    context.exchange()
    return True


def _pending_receive(context: Context, call: CallSpec) -> None:
    """A collective neither waits for a pending receive nor feeds it."""
    # In NCCL the first message in a direction blocks its caller, so rank 1 must have sent one before.
    perform(context, replace(call, root=1))
    o = Operands(context, call, step=1)
    works = [dist.irecv(o.output("tensor", o.part(1)), 1)] if o.rank == 0 else []
    for step, op in enumerate(("all_reduce", "all_gather"), start=2):
        perform(context, replace(call, op=op), step)
    if o.rank == 1:
        dist.send(o.input("tensor", o.part(1)), 0)
    wait_for(works)
    o.check()


def _early_receives(context: Context, call: CallSpec) -> None:
    """As a pipeline does: rank 0 posts receives from all peers, and they send in the opposite order."""
    o = Operands(context, call)
    is_independent = context.setting.has("independent_p2p")
    for peer in o.peers[1:]:  # in NCCL the first message in a direction blocks its caller
        perform(context, replace(call, root=peer), peer)
    parts = {peer: [o.part(peer, n, (length,)) for n, length in enumerate(_LENGTHS)] for peer in o.peers[1:]}
    posted = {
        peer: [
            dist.irecv(o.output(f"message {n} from {peer}", part), peer) for n, part in enumerate(parts[peer])
        ]
        for peer in (parts if o.rank == 0 else ())
    }
    for peer in reversed(parts):
        if is_independent:  # then no receive may wait for those from other peers
            context.exchange()
        elif o.rank == peer:
            time.sleep(LATE_SECONDS * (o.size - peer))
        if o.rank == peer:
            wait_for([dist.isend(o.input(f"message {n}", part), 0) for n, part in enumerate(parts[peer])])
        wait_for(posted.get(peer, []))
    o.check()


def _facing_sends(context: Context, call: CallSpec) -> None:
    """Every rank sends before it receives, outside a batch, and more than a transport can buffer."""
    o = Operands(context, call)
    after, before = (o.rank + 1) % o.size, (o.rank - 1) % o.size
    sent, received = o.input("sent", o.part(o.rank)), o.output("received", o.part(before))
    wait_for([dist.isend(sent, after), dist.irecv(received, before)])
    o.check()


def _coalescing_flag(context: Context) -> None:
    declared = context.setting.has("supports_coalescing")
    actual = supports_coalescing(context.group, context.device)
    if declared and not actual:
        context.wrong("supports_coalescing is declared, but the backend tells torch that it has none")
    elif actual and not declared:
        context.advise("the backend supports coalescing, which its plugin could declare", binds_sdk=False)
