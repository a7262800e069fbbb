"""Follows a group's routes step by step, with no buffering."""

import functools
import random
from collections import defaultdict, deque
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

from accel_plugins.engine.execution import route as steps
from accel_plugins.engine.execution.arithmetic import accumulator
from accel_plugins.engine.planning.draft import Draft
from accel_plugins.engine.transport.fit import roles
from route_checker.symbols import FAMILIES, PRIME, Data, joined, meaning, reduced


class BadRoute(AssertionError):
    pass


@dataclass
class _Batch:
    """An exchange or a collective that a rank has started."""

    rank: "Rank"
    depth: int
    heard: int
    open: int = 0
    reached: int = 0
    learnt: int = 0

    def meet(self, depth, heard, ready):
        self.reached, self.learnt, self.open = max(self.reached, depth), self.learnt | heard, self.open - 1
        if not self.open and self.rank.awaited is self:
            self.rank.awaited = None
            ready.append(self.rank)


class Rank:
    def __init__(self, rank, route, call):
        self.rank, self.route, self.step, self.awaited = rank, route, None, None
        self.depth, self.heard, self.started, self.memory = 0, 1 << rank, deque(), {}
        #: For each batch of copies that is queued on the device, those copies.
        self.copying = deque()
        draft = Draft(call)
        self.outputs, self.inputs = draft.outputs, draft.inputs
        for span in (*self.outputs, *self.inputs):
            self.allocate(span.buffer)

    def fail(self, problem):
        raise BadRoute(f"rank {self.rank} {problem}" + ("" if self.step is None else f", at: {self.step}"))

    def allocate(self, buffer):
        value = (_random.randrange(PRIME), _random.randrange(PRIME), _random.randrange(PRIME), 0)
        self.memory[buffer.slot] = buffer, Data([0], [value], buffer.length)

    def given(self, spans):
        return joined(self.read(span) for span in spans)

    def read(self, span):
        return self.find(span, writes=False).cut(span.start, span.length)

    def write(self, span, data):
        if data.length != span.length:
            self.fail(f"writes {data.length} elements to {span}")
        if span.length:
            self.find(span, writes=True).write(span.start, data)

    def find(self, span, writes):
        buffer, data = self.memory.get(span.buffer.slot, (None, None))
        if buffer != span.buffer or not 0 <= span.start <= span.start + span.length <= buffer.length:
            self.fail(f"uses {span}, which is outside its memory")
        is_callers = buffer.slot < len(self.outputs) + len(self.inputs)
        if writes and is_callers and buffer.slot not in self.route.writes:
            self.fail(f"writes to {span}, which must stay as it is")
        for _, exchange in self.started:
            busy = (*exchange.sends, *exchange.recvs) if writes else exchange.recvs
            if any(_overlap(span, other) for other, _ in busy):
                self.fail(f"uses {span} while an exchange that it has started does")
        for copy in (copy for copies in self.copying for copy in copies):
            if any(_overlap(span, other) for other in (copy if writes else [copy.target])):
                self.fail(f"uses {span} while a copy that it has started does")
        return data

    def compute(self, step):
        match step:
            case steps.Allocate(buffer):
                busy = [span for _, each in self.started for span, _ in (*each.sends, *each.recvs)]
                if any(span.buffer.slot == buffer.slot for span in busy):
                    self.fail("replaces a buffer while an exchange that it has started uses it")
                self.allocate(buffer)
            case steps.Copy(target, source):
                self.expect_alike(target, [source])
                self.write(target, self.read(source))
            case steps.StartCopies(copies):
                earlier, self.copying = self.copying, deque()  # the stream keeps these behind those
                for copy in copies:
                    self.compute(copy)
                self.copying = deque([*earlier, copies])
            case steps.FinishCopies():
                self.copying.popleft()
            case steps.Reduce(target, parts, op):
                self.expect_alike(target, parts)
                self.write(target, reduced([self.read(part) for part in parts], op, target.buffer.dtype))
            case steps.Scale(target, source, factor):
                dtype = target.buffer.dtype
                rounds = accumulator(dtype) is not dtype
                self.write(target, self.read(source).times(Fraction(factor), rounds))
            case steps.Divide(target, divisor):
                dtype = target.buffer.dtype
                rounds = accumulator(dtype) is not dtype
                self.write(target, self.read(target).times(Fraction(1, divisor), rounds))
            case _:
                self.fail("takes a step that the checker doesn't know")

    def expect_alike(self, target, sources):
        for source in sources:
            if (source.length, source.buffer.dtype) != (target.length, target.buffer.dtype):
                self.fail(f"combines {source} with {target}, which has another length or dtype")
            if source != target and _overlap(source, target):
                self.fail(f"reads {source} while it writes {target}")

    def wait(self, batch):
        if batch.open:
            self.awaited = batch
            yield
        self.depth, self.heard = max(self.depth, batch.reached), self.heard | batch.learnt


_random = random.Random(0)


def _overlap(one, other):
    is_shared = one.buffer.slot == other.buffer.slot
    return is_shared and max(one.start, other.start) < min(one.start + one.length, other.start + other.length)


class Group:
    """Runs each rank as a generator, which yields when it has to wait."""

    def __init__(self, ranks, islands, transfer):
        assert transfer in ("independent", "batched", "blocking")
        self.ranks, self.transfer, self.ready = ranks, transfer, deque(ranks)
        self.places = {rank: (island, place) for island in islands for place, rank in enumerate(island)}
        #: By carrier, source and target: the sends, or else the receives, that wait for their other ends.
        self.unmatched = {}
        self.gathering = defaultdict(dict)

    def run(self):
        running = {rank: self.follow(rank) for rank in self.ranks}
        while self.ready:
            if next(running[rank := self.ready.popleft()], "ended") == "ended":
                del running[rank]
        for rank in running:
            rank.fail(f"waits for ever, as {len(running)} rank(s) do")

    def follow(self, rank):
        for step in rank.route.steps:
            rank.step = step
            match step:
                case steps.Exchange():
                    yield from rank.wait((yield from self.start(rank, step)))
                case steps.Start(exchange):
                    batch = yield from self.start(rank, exchange)
                    if self.transfer != "independent":
                        yield from rank.wait(batch)
                    rank.started.append((batch, exchange))
                case steps.Finish():
                    if not rank.started:
                        rank.fail("has no exchange to finish")
                    yield from rank.wait(rank.started.popleft()[0])
                case steps.Native():
                    yield from rank.wait(self.join(rank))
                case _:
                    rank.compute(step)
        rank.step = None
        if rank.started or rank.copying:
            rank.fail("never finishes an exchange or a copy that it has started")

    def start(self, rank, exchange):
        members, place = (
            (range(len(self.ranks)), rank.rank) if exchange.on_fallback else self.places[rank.rank]
        )
        spans = sorted((span.buffer.slot, span.start, span.length) for span, _ in exchange.recvs)
        if any(a[0] == b[0] and a[1] + a[2] > b[1] for a, b in pairwise(spans)) or any(
            _overlap(sent, received) for sent, _ in exchange.sends for received, _ in exchange.recvs
        ):
            rank.fail("receives into memory that the same exchange uses")
        messages = [((place, peer), span, True) for span, peer in exchange.sends]
        messages += [((peer, place), span, False) for span, peer in exchange.recvs]
        batch = _Batch(rank, rank.depth, rank.heard)
        for (source, target), span, is_send in sorted(messages, key=lambda message: message[0]):
            if (
                source == target
                or not span.length
                or not 0 <= min(source, target) <= max(source, target) < len(members)
            ):
                rank.fail("has a message that is empty, or for itself, or for no rank")
            batch.open += 1
            data = rank.read(span) if is_send else rank.find(span, writes=True)
            self.post((exchange.on_fallback, members[source], members[target]), (is_send, batch, span, data))
            if self.transfer == "blocking" and batch.open:
                yield from rank.wait(batch)
        return batch

    def post(self, edge, message):
        waiting = self.unmatched.setdefault(edge, [])
        if not waiting or waiting[0][0] == message[0]:
            waiting.append(message)
            return
        other = waiting.pop(0)
        if not waiting:
            del self.unmatched[edge]
        (_, sender, sent, data), (_, receiver, room, memory) = (
            (message, other) if message[0] else (other, message)
        )
        if (sent.length, sent.buffer.dtype) != (room.length, room.buffer.dtype):
            receiver.rank.fail(
                f"receives rank {edge[1]}'s {sent} in {room}, which has another length or dtype"
            )
        memory.write(room.start, data)
        depth = max(sender.depth, receiver.depth) + 1
        sender.meet(depth, 0, self.ready)
        receiver.meet(depth, sender.heard, self.ready)

    def join(self, rank):
        """Start the vendor's collective. The last of an island's ranks to do so carries it out."""
        members, place = self.places[rank.rank]
        arrived = self.gathering[members[0]]
        arrived[place] = batch = _Batch(rank, rank.depth, rank.heard, open=1)
        if len(arrived) == len(members):
            del self.gathering[members[0]]
            _carry_out([self.ranks[member] for member in members])
            depth = max(each.depth for each in arrived.values()) + 1
            heard = functools.reduce(int.__or__, (each.heard for each in arrived.values()))
            for each in arrived.values():
                each.meet(depth, heard, self.ready)
        return batch


def _carry_out(ranks):
    op, outputs, inputs, sent, signatures = ranks[0].step.op, [], [], [], []
    for place, rank in enumerate(ranks):
        arguments, is_uneven = rank.step.arguments, rank.step.op == "all_to_all_v"
        uses = roles(rank.step.op, place, len(ranks), arguments)
        spans, options = arguments[: len(uses)], tuple(arguments[len(uses) :])
        outputs.append(spans[0] if uses and uses[0].writes else None)
        inputs.append(rank.read(spans[-1]) if uses and spans[-1] else None)
        if rank.step.factor is not None:
            inputs[-1] = inputs[-1].times(Fraction(rank.step.factor))
        sent.append(options[1] if is_uneven else None)
        parts = {
            (span.length / use.rows, span.buffer.dtype) for span, use in zip(spans, uses, strict=True) if span
        }
        signatures.append((rank.step.op, () if is_uneven else (parts, options)))
        if signatures[-1] != signatures[0] or (len(parts) > 1 and not is_uneven):
            rank.fail(f"calls the vendor in a way that doesn't fit rank {ranks[0].rank}'s {ranks[0].step}")
    options = signatures[0][1] and signatures[0][1][1]
    root = next((each for each in options if isinstance(each, int)), None)
    reduce_op = next((each for each in options if isinstance(each, str)), None)
    lengths = [span.length if span else 0 for span in outputs]
    dtype = next((span.buffer.dtype for span in outputs if span), None)
    results = meaning(FAMILIES.get(op, op), inputs, lengths, root, reduce_op, sent, dtype)
    for rank, output, result in zip(ranks, outputs, results, strict=True):
        if output:
            rank.write(output, result)
