"""Plans each class of collective calls once, and then records and runs them."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from accel_plugins.engine.call import EXACT, Call, Reduction, Sizes, Spec, Splits
from accel_plugins.engine.dispatch import agreement, headers, sparse
from accel_plugins.engine.dispatch.channel import PRIVATE_BYTES, Channel, Compiled, is_plain
from accel_plugins.engine.execution import callbacks
from accel_plugins.engine.execution.compiled_queue import CompiledQueue
from accel_plugins.engine.execution.interpreter import Runner, interpret
from accel_plugins.engine.execution.lowering import Lowering, NeedsPython, Program
from accel_plugins.engine.execution.operation import Operation, Stamps
from accel_plugins.engine.execution.route import Route
from accel_plugins.engine.execution.streams import DeviceWork, Streams
from accel_plugins.engine.execution.work_queue import MAX_BACKLOG
from accel_plugins.engine.planning import arguments, forms
from accel_plugins.engine.planning.layout import Layout
from accel_plugins.engine.planning.sizes import SizeClass, classify, route_for_class
from accel_plugins.engine.supervision import tracing
from accel_plugins.engine.supervision.recorder import Record

#: So many calls, of up to so many tensors, are found again without working out their class.
_RECENT_CALLS, _RECENT_TENSORS = 256, 32


@dataclass(frozen=True, slots=True)
class Plan:
    """A route made ready to run.

    :param route: ``None`` for a call that has none, such as a sparse one.
    :param reads: The slots of the tensors whose values it needs. ``writes`` are those that it changes.
    :param serves: The class of calls, unless it is for one call's sizes.
    :param guard: If there is one, ``run`` is its own, and first compares the ranks' calls.
    :param only_queues: ``run`` only queues work on a stream, so an async call can make it on its own thread.
    """

    route: Route | None
    summary: str
    run: Runner
    reads: range
    writes: range
    header: headers.HeaderForm | None = None
    serves: SizeClass | None = None
    streams: Streams | None = None
    guard: agreement.Guard | None = None
    only_queues: bool = False


class CollectiveChannel(Channel):
    """A group's collectives, which run in the order of their calls."""

    kind, _stream_priority = "collectives", -1
    #: The stamp of the last call that the program made while some callback had not ended.
    _last_overtaking_call = 0
    #: Until the first other collective, a barrier that leaves the ranks free to choose their devices.
    early_barrier: Callable[[], object] | None = None

    def __init__(self, layout: Layout, *parts: Any) -> None:
        super().__init__(*parts)
        self._layout = layout
        self._recent: dict[tuple[Any, ...], tuple[Plan, Call, Sizes]] = {}
        wire = layout.wire if len(layout.islands) > 1 else None
        self.compares_later = (
            layout.own.size > 1 and layout.own.compares_later and not (wire and wire.compares_first)
        )

    def find_program(self, *given: Any) -> Compiled | None:
        """Plan a call for the compiled queue, unless that can't be done yet. It takes what ``_key`` takes."""
        if self.health.failure is not None or self.early_barrier or not (transports := self.transports):
            return None
        plan, call, sizes = self._find(_key(*given))
        its, unit, given_to_class = self._classify(call)
        least, most = (its.least, its.most) if plan.serves else (unit, unit)
        nbytes = sum(spec.numel * spec.dtype.itemsize for spec in (*call.outputs, *call.inputs))
        try:
            if given_to_class.counts and not plan.serves:  # other counts have the same unit
                return its.least, its.most, None
            if not self._capabilities.abort and nbytes * most > PRIVATE_BYTES * unit:
                raise NeedsPython
            program = self._lower(plan, call, sizes)
        except NeedsPython:
            return least, most, None
        assert isinstance(self.queue, CompiledQueue)
        return least, most, self.queue.compile(program, transports[0], plan.streams)

    def call(
        self,
        name: str,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        is_async: bool,
        timeout: float | None,
        reduction: Reduction | None,
        root: int | None,
        splits: Splits | None,
    ) -> Operation:
        """Make a collective call. One that is not asynchronous has been waited for."""
        queue, tensors = self.queue, (*outputs, *inputs)
        if self.health.failure is not None:
            raise self.health.error()
        key = _key(name, outputs, inputs, reduction, root, splits)
        plan, call, sizes = self._recent.get(key) or self._find(key)
        run = plan.run
        for slot, tensor in enumerate(tensors):
            if plan.route and not is_plain(tensor):
                self._check_memory(name, tensor, slot in plan.writes)
            if tensor.is_inference() and run is plan.run:
                run = torch.inference_mode()(run)
        if plan.streams is not None and not plan.only_queues:
            self._refuse_capture(call, plan.streams.device)
        queue.refuse_reentry(call)
        if callbacks.unfinished and (origin := self._origin(plan, call)):
            run = functools.partial(run, origin=origin)
        while queue.backlog() >= MAX_BACKLOG and self.health.failure is None:
            time.sleep(0.001)
        record = self.recorder.collectives.add(call, plan.summary, timeout or self.timeout)
        if self.compares_later and plan.header:
            self.recorder.collectives.log(plan.header.fill(sizes), record.seq)
        operation = Operation(queue, [record], outputs)
        if tracing.is_active():
            launch = functools.partial(self._start, plan, operation, run, tensors, sizes, is_async)
            self.tracer.trace(record, (outputs, inputs), is_async, launch=launch)
        else:
            self._start(plan, operation, run, tensors, sizes, is_async)
        return operation

    def _start(
        self,
        plan: Plan,
        operation: Operation,
        run: Runner,
        tensors: Sequence[Tensor],
        sizes: Sizes,
        is_async: bool,
    ) -> None:
        queue, streams, (record,) = self.queue, plan.streams, operation.records
        here = (plan.only_queues or not is_async) and queue.can_run_here()
        try:
            if here and plan.only_queues and not is_async:
                # `.data` is an alias outside autograd: changing it doesn't count against the caller's tensor.
                tensors = [tensor.data for tensor in tensors]
            elif plan.route:  # a sparse tensor's entries are replaced, which an alias would hide
                tensors = [
                    operation.lend(each, slot in plan.reads, slot in plan.writes)
                    for slot, each in enumerate(tensors)
                ]
            job: Callable[[], None] = functools.partial(run, tensors, sizes)
            if streams and here and not is_async:
                job = streams.on_caller_stream([record])(job)
            elif streams:
                operation.device_work = DeviceWork(streams, operation.records, operation.release)
                operation.is_queued_at_once = (
                    self._capabilities.stream_ordered and record.call.name != "barrier"
                )
                job = streams.on_side_stream(operation.device_work)(job)
            operation.job = job
            queue.submit(operation, here)
            if self.health.failure is not None:
                self.fail_pending()
        except BaseException as error:
            if not (here and isinstance(error, DistBackendError)):
                self.health.interrupt(record)  # the call must not run behind its caller's back
            operation.finish(self.health.error(record) if self.health.failure else error)
            raise
        if is_async:
            return
        try:
            operation.wait()
        except BaseException:
            queue.withdraw(operation)
            raise

    def _origin(self, plan: Plan, call: Call) -> agreement.Origin | None:
        """Keep a call that races with callbacks from meeting a different call on another rank."""
        declaration, caller = self._layout.own, callbacks.current()
        if caller is None:
            # DDP's next bucket waits for the last one's callbacks, so that any hook keeps one order.
            while (ahead := callbacks.this_thread.hook_callback) is not None and not ahead.done:
                ahead.pause()
            self._last_overtaking_call = Stamps.take()
        if plan.guard is None:
            if caller and caller.seen < self._last_overtaking_call and declaration.size > 1:
                what = f"a future's callback started {call} after a later call of the program"
                self.health.fail(f"{what}, {agreement.RACE}", None)
                raise self.health.error()
            return None
        if caller is None or not caller.operations:
            return agreement.Origin(overtakes=callbacks.has_earlier_unfinished(caller))
        record, source = caller.operations[0].records[0], caller.turns.recorder
        # The ranks can compare a group's name only if all of them are in it, and a message's number never.
        name = source.name if set(declaration.global_ranks) <= set(source.global_ranks) else ""
        key = headers.digest(f"{name} {0 if record.call.is_p2p else record.seq}", 3)
        return agreement.Origin(key, callbacks.has_earlier_unfinished(caller), f"a callback of {record}")

    @functools.cached_property
    def _check(self) -> agreement.CollectiveCheck:
        return agreement.CollectiveCheck(self.transports[0], self._fallback)

    @property
    def _fallback(self) -> Any:
        return next(iter(self.transports[1:]), None)

    def stop(self) -> list[Any]:
        vars(self).pop("_check", None)
        self.early_barrier, self._recent = None, {}
        return super().stop()

    def _find(self, key: tuple[Any, ...]) -> tuple[Plan, Call, Sizes]:
        name, reduction, root, splits, number_of_outputs, *fields = key
        distinct = {each: Spec(*each) for each in fields}
        specs = tuple(map(distinct.__getitem__, fields))
        call = Call(name, specs[:number_of_outputs], specs[number_of_outputs:], reduction, root, splits)
        if name == "barrier" and (meet := self.early_barrier):
            return Plan(None, "in the store.", lambda *_: meet(), range(0), range(0)), call, EXACT
        its, _, sizes = self._classify(call)
        plan: Plan = self._plans.get(its) or self._plans.get(call) or self._plan(call, its, sizes)
        found = plan, call, sizes if plan.serves else EXACT
        if len(specs) <= _RECENT_TENSORS:
            if len(self._recent) >= _RECENT_CALLS:
                self._recent = {}
            self._recent[key] = found
        return found

    def _classify(self, call: Call) -> tuple[SizeClass, int, Sizes]:
        own = self._layout.own
        try:
            return classify(call, own.rank, own.size, forms.compares_parts(own, self._layout.wire))
        except ValueError as error:
            raise self.refusal(call.name, error) from None

    def _plan(self, call: Call, its: SizeClass, sizes: Sizes) -> Plan:
        own, specs, route, general = self._layout.own, (*call.outputs, *call.inputs), None, None
        self.early_barrier = None
        self.settle_device(specs[0].device if specs else None)
        try:
            arguments.check_call(call, own.size, own.device, own.plugin.any_device)
            if not arguments.is_sparse_sum(call):
                route = self._route(call)  # first, so that an error has the call's own sizes
                is_open = not route.is_for_one_size and ("has no route", its) not in self._plans
                if is_open and not (general := route_for_class(call, sizes, its, self._route)):
                    self._remember(("has no route", its), None)
        except (TypeError, ValueError) as error:
            raise self.refusal(call.name, error) from None
        if not self.transports:
            self.connect_now()
        route, streams = general or route, self.streams(specs[0].device if specs else own.device)
        plan = self._made_ready(call, route, its if general else None, streams)
        self._remember(its if general else call, plan, call.weight + (len(route.steps) if route else 0))
        return plan

    def _made_ready(
        self, call: Call, route: Route | None, serves: SizeClass | None, streams: Streams | None
    ) -> Plan:
        """Bind a route to the transports, behind the comparison of the ranks' calls."""
        rank, size = self._layout.own.rank, self._layout.own.size
        run: Runner = lambda tensors, sizes: sparse.sparse_sum(self._all_gather, size, tensors)  # noqa: E731
        run = self._runner(route) if route else run
        if call.name == "barrier" and streams is not None:
            run = _then_drain(run, streams.device)
        takes_counts = serves is not None and not serves.lengths
        header, guard = headers.HeaderForm.of(call, route, rank, takes_counts), None
        # An all-to-all's route may depend on the other ranks' calls, so none can go by its own.
        may_use_fallback = not route or route.uses_fallback or route.counts or len(self._layout.islands) > 1
        carriers = self.transports if may_use_fallback else self.transports[:1]
        if size > 1 and any(each.declaration.compares_first for each in carriers):
            scale = serves.most if serves and not takes_counts else 1
            guard = agreement.Guard(
                self._check, header, route, scale, run, lambda call: self._runner(self._route(call, True))
            )
        only_queues = self._capabilities.stream_ordered and not (guard or route is None or route.blocks_host)
        return Plan(
            route,
            route.summary() if route else sparse.SUMMARY,
            guard.run if guard else run,
            *((route.reads, route.writes) if route else (range(1), range(1))),
            guard.form if guard else header,
            serves,
            streams,
            guard,
            only_queues and streams is not None,
        )

    def _lower(self, plan: Plan, call: Call, sizes: Sizes) -> Program:
        transport, guard = self.transports[0], plan.guard
        if any(spec.device != transport.device for spec in (*call.outputs, *call.inputs)):
            raise NeedsPython
        if plan.route is None or (plan.streams and call.name == "barrier"):  # that holds back the host too
            raise NeedsPython
        lowering = Lowering(transport, self._fallback)
        if guard:
            guard.lower(lowering)
        for step in () if guard else plan.route.steps:
            lowering.add(step)

        def judge(records: Sequence[Record], joined: bytes, tensors: Sequence[Tensor]) -> bool:
            assert guard is not None
            return guard.settle(joined, tensors, self._classify(records[0].call)[2] if plan.serves else EXACT)

        is_scaled = plan.serves is not None and not sizes.counts
        members = {"header": plan.header, "is_logged": self.compares_later, "is_scaled": is_scaled}
        return lowering.program(call, plan.summary, plan.route, self.tracer, judge=guard and judge, **members)

    def _route(self, call: Call, is_uneven: bool = False) -> Route:
        route = forms.plan(call, self._layout.own, self._layout.wire, self._layout.islands, is_uneven)
        if route.derived and (route.uses_fallback or len(self._layout.islands) == 1):
            self._permit_derived(route.derived, route.uses_fallback and self._layout.own.device.type != "cpu")
        return route

    def _runner(self, route: Route) -> Runner:
        return interpret(route, self.transports[0], self._fallback)

    def _all_gather(self, output: Tensor, input: Tensor) -> None:
        """For use inside another operation."""
        call = Call("all_gather_into_tensor", (Spec.of(output),), (Spec.of(input),))
        self._runner(self._route(call))([output, input])
        if self.health.failure is not None:  # a call that was abandoned must not go on to change its tensor
            raise self.health.error()


def _key(
    name: str,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    reduction: Reduction | None,
    root: int | None,
    splits: Splits | None,
) -> tuple[Any, ...]:
    specs = [(each.shape, each.dtype, each.device, each.layout) for each in (*outputs, *inputs)]
    return name, reduction, root, splits, len(outputs), *specs


def _then_drain(runner: Runner, device: torch.device) -> Runner:
    """A barrier holds back the host, not only the stream."""

    def run(tensors: Sequence[Tensor], sizes: Sizes) -> None:
        runner(tensors, sizes)
        torch.accelerator.current_stream(device).synchronize()

    return run
