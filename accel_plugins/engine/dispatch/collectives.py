"""Plans each distinct collective call once, and then records and runs it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from accel_plugins.engine.call import Call, Reduction, Spec, Splits
from accel_plugins.engine.dispatch import agreement, headers, sparse
from accel_plugins.engine.dispatch.channel import Channel, is_plain
from accel_plugins.engine.execution import callbacks
from accel_plugins.engine.execution.executor import MAX_BACKLOG
from accel_plugins.engine.execution.interpreter import Program, interpret
from accel_plugins.engine.execution.lowering import lower
from accel_plugins.engine.execution.operation import Operation, Stamps
from accel_plugins.engine.execution.route import Route
from accel_plugins.engine.execution.sequential import SequentialExecutor
from accel_plugins.engine.execution.streams import DeviceWork, Streams
from accel_plugins.engine.execution.work_queue import Planned
from accel_plugins.engine.planning import arguments, forms
from accel_plugins.engine.planning.layout import Layout
from accel_plugins.engine.supervision import tracing
from accel_plugins.engine.supervision.recorder import Record
from accel_plugins.engine.threads import first


@dataclass(frozen=True, slots=True)
class Plan:
    """A call that has been checked, and its route made ready to run.

    :param route: The route's summary, for the recorder.
    :param reads: The slots of the tensors whose values it needs. ``writes`` are those that it changes.
    :param guard: If there is one, ``run`` is its own, and first compares the ranks' calls.
    :param only_queues: ``run`` only queues work on a stream, so an async call can make it on its own thread.
    :param steps: The route itself, where a queue may run it.
    :param logged: Its header, if the ranks compare their calls afterwards.
    """

    call: Call
    route: str
    run: Callable[..., Any]
    reads: range
    writes: range
    streams: Streams | None
    guard: agreement.Guard | None = None
    only_queues: bool = False
    steps: Route | None = None
    logged: bytes = b""


class CollectiveChannel(Channel):
    """A group's collectives, which run in the order of their calls."""

    executor: SequentialExecutor
    kind, _stream_priority = "collectives", -1
    #: The stamp of the last call that the program made while some callback had not ended.
    _last_overtaking_call = 0
    #: Until the first other collective, a barrier that leaves the ranks free to choose their devices.
    early_barrier: Callable[[], object] | None = None

    def __init__(self, layout: Layout, *parts: Any) -> None:
        super().__init__(*parts)
        self._layout = layout
        wire = layout.wire if len(layout.islands) > 1 else None
        self.compares_later = (
            layout.own.size > 1 and layout.own.compares_later and not (wire and wire.compares_first)
        )

    def find_program(
        self,
        name: str,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        reduction: Reduction | None,
        root: int | None,
        make_work: Callable[[Operation], object],
    ) -> Any:
        """Plan a call, and return its compiled program: False if it needs Python, or ``None`` for not now."""
        if self.health.failure is not None or self.early_barrier or not self.transports:
            return None
        if (queue := self._open_queue(self.recorder.collectives, self._judge)) is None:
            return False
        key = (name, reduction, root, None, len(outputs), *_specs([*outputs, *inputs]))
        plan: Plan = self._plans.get(key) or self._plan(key)
        if not (transports := self.transports):
            return None
        if any(tensor.device != transports[0].device for tensor in (*outputs, *inputs)):
            return False
        if plan.streams and name == "barrier":  # it holds back the host too
            return False
        header = plan.guard.header if plan.guard else None
        if plan.steps is None or (lowered := lower(plan.steps, transports[0], header)) is None:
            return False
        planned = Planned(plan.call, plan.route)
        return queue.program(planned, lowered._replace(logged=plan.logged), plan.streams, make_work)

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
    ) -> Operation | None:
        """Make a collective call. Return ``None`` if nothing is left to wait for."""
        executor = self.executor
        if self.health.failure is not None:
            raise self.health.error()
        if len(outputs) == 1 and not inputs:  # the commonest call, spelt out because it is a tenth quicker
            tensors, tensor = outputs, outputs[0]
            spec = (tensor.shape, tensor.dtype, tensor.device, tensor.layout)
            key: tuple[Any, ...] = (name, reduction, root, splits, 1, spec)
        else:
            tensors = (*outputs, *inputs)
            key = (name, reduction, root, splits, len(outputs), *_specs(tensors))
        plan: Plan = self._plans.get(key) or self._plan(key)
        run = plan.run
        for slot, tensor in enumerate(tensors):
            if plan.route is not sparse.SUMMARY and not is_plain(tensor):
                self._check_memory(name, tensor, slot in plan.writes)
            if tensor.is_inference() and run is plan.run:
                run = torch.inference_mode()(run)
        if plan.streams is not None and not plan.only_queues:
            self._refuse_capture(plan.call, plan.streams.device)
        if executor.thread_inside is not None:
            executor.refuse_reentry(plan.call)
        if callbacks.unfinished and (origin := self._origin(plan)):
            run = functools.partial(run, origin=origin)
        if len(executor.pending) >= MAX_BACKLOG and (oldest := first(executor.pending)):
            oldest.join()
        record = self.recorder.collectives.add(plan.call, plan.route, timeout or self.timeout)
        if plan.logged:
            self._note_for_later(plan.logged, record.seq)
        operation = Operation(executor, [record], outputs)
        if not tracing.is_active():
            return self._start(plan, operation, run, tensors, is_async)
        with tracing.operation(self.recorder, record, is_async):
            return self._start(plan, operation, run, tensors, is_async)

    def _start(
        self, plan: Plan, operation: Operation, run: Program, tensors: Sequence[Tensor], is_async: bool
    ) -> Operation | None:
        executor, (record,) = self.executor, operation.records
        runs_here = not is_async and executor.can_run_here()
        if runs_here and plan.only_queues:
            # `.data` is an alias outside autograd: changing it doesn't count against the caller's tensor.
            self._run_here(plan, record, functools.partial(run, [tensor.data for tensor in tensors]))
            return None
        try:
            if plan.route is not sparse.SUMMARY:  # whose entries are replaced, which an alias would hide
                tensors = [
                    operation.lend(each, slot in plan.reads, slot in plan.writes)
                    for slot, each in enumerate(tensors)
                ]
            job = functools.partial(run, tensors)
            self._run_here(plan, record, job) if runs_here else self._submit(plan, operation, job)
        except BaseException as error:
            if not (runs_here and isinstance(error, DistBackendError)):
                self.health.interrupt(record)  # the call must not run behind its caller's back
            operation.finish(self.health.error(record) if self.health.failure else error)
            raise
        if is_async:
            return operation
        if runs_here:
            operation.finish()
        try:
            operation.wait()
        except BaseException:
            executor.withdraw(operation)
            raise
        return None

    def _judge(self, record: Record, joined: bytes, tensors: Sequence[Tensor]) -> bool:
        call, detours = record.call, []
        key = (call.name, call.reduction, call.root, None, len(call.outputs), *call.outputs, *call.inputs)

        def settle() -> None:
            if detour := (self._plans.get(key) or self._plan(key)).guard.detour(joined):  # type: ignore[union-attr]
                detours.append(detour)
                detour(tensors)

        self.executor.run_in_turn(record, settle)
        return not detours

    def _run_here(self, plan: Plan, record: Record, job: Callable[[], None]) -> None:
        self.executor.run(record, plan.streams.on_caller_stream([record])(job) if plan.streams else job)

    def _submit(self, plan: Plan, operation: Operation, job: Callable[[], None]) -> None:
        if plan.streams is not None:
            operation.device_work = DeviceWork(plan.streams, operation.records, operation.release)
            operation.is_queued_at_once = self._capabilities.stream_ordered and plan.call.name != "barrier"
            job = plan.streams.on_side_stream(operation.device_work)(job)
        operation.job = job
        self.executor.submit(operation, may_start_here=plan.only_queues)
        if self.health.failure is not None:
            self.fail_pending()

    def _origin(self, plan: Plan) -> agreement.Origin | None:
        """Keep a call that races with callbacks from meeting a different call on another rank."""
        declaration, caller = self._layout.own, callbacks.current()
        if caller is None:
            # DDP's next bucket waits for the last one's callbacks, so that any hook keeps one order.
            while (ahead := callbacks.this_thread.hook_callback) is not None and not ahead.done:
                ahead.pause()
            self._last_overtaking_call = Stamps.take()
        if plan.guard is None:
            if caller and caller.seen < self._last_overtaking_call and declaration.size > 1:
                what = f"a future's callback started {plan.call} after a later call of the program"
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
        return agreement.CollectiveCheck(self.transports[0], next(iter(self.transports[1:]), None))

    def stop(self) -> list[Any]:
        vars(self).pop("_check", None)
        self.early_barrier = None
        return super().stop()

    def _plan(self, key: tuple[Any, ...]) -> Plan:
        name, reduction, root, splits, number_of_outputs, *fields = key
        distinct = {each: Spec(*each) for each in fields}
        specs = tuple(map(distinct.__getitem__, fields))
        call = Call(name, specs[:number_of_outputs], specs[number_of_outputs:], reduction, root, splits)
        declaration, route = self._layout.own, None
        if name == "barrier" and (meet := self.early_barrier):
            return Plan(call, "in the store.", lambda tensors: meet(), range(0), range(0), None)
        self.early_barrier = None
        self.settle_device(specs[0].device if specs else None)
        try:
            arguments.check_call(call, declaration.size, declaration.device, declaration.plugin.any_device)
            if not arguments.is_sparse_sum(call):
                route = self._route(call)
        except (TypeError, ValueError) as error:
            raise self.refusal(name, error) from None
        if not self.transports:
            self.connect_now()
        plan = self._made_ready(call, route, self.streams(specs[0].device if specs else declaration.device))
        self._remember((*key[:5], *specs), plan, call.weight + (len(route.steps) if route else 0))
        return plan

    def _made_ready(self, call: Call, route: Route | None, streams: Streams | None) -> Plan:
        """Bind a route to the transports, behind the comparison of the ranks' calls."""
        rank, size = self._layout.own.rank, self._layout.own.size
        run = self._program(route) if route else functools.partial(sparse.sparse_sum, self._all_gather, size)
        if call.name == "barrier" and streams is not None:
            run = _then_drain(run, streams.device)
        # An all-to-all's route may depend on the other ranks' calls, so none can go by its own.
        may_use_fallback = not route or route.uses_fallback or route.counts or len(self._layout.islands) > 1
        carriers, guard = self.transports if may_use_fallback else self.transports[:1], None
        if size > 1 and any(each.declaration.compares_first for each in carriers):
            uneven = functools.cache(lambda: self._program(self._route(call, is_uneven=True)))
            guard = self._check.guard(call, route, run, uneven)
        only_queues = self._capabilities.stream_ordered and not (guard or route is None or route.blocks_host)
        return Plan(
            call,
            route.summary() if route else sparse.SUMMARY,
            guard.run if guard else run,
            *((route.reads, route.writes) if route else (range(1), range(1))),
            streams,
            guard,
            only_queues and streams is not None,
            route if self.compiled else None,
            bytes(headers.Header.of(call, route, rank)) if self.compares_later else b"",
        )

    def _route(self, call: Call, is_uneven: bool = False) -> Route:
        route = forms.plan(call, self._layout.own, self._layout.wire, self._layout.islands, is_uneven)
        if route.derived and (route.uses_fallback or len(self._layout.islands) == 1):
            self._permit_derived(route.derived, route.uses_fallback)
        return route

    def _program(self, route: Route) -> Program:
        return interpret(route, self.transports[0], next(iter(self.transports[1:]), None))

    def _all_gather(self, output: Tensor, input: Tensor) -> None:
        """For use inside another operation."""
        call = Call("all_gather_into_tensor", (Spec.of(output),), (Spec.of(input),))
        self._program(self._route(call))([output, input])
        if self.health.failure is not None:  # a call that was abandoned must not go on to change its tensor
            raise self.health.error()


def _specs(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(tensor.shape, tensor.dtype, tensor.device, tensor.layout) for tensor in tensors]


def _then_drain(program: Program, device: torch.device) -> Program:
    """A barrier holds back the host, not only the stream."""

    def run(tensors: Sequence[Tensor]) -> None:
        program(tensors)
        torch.accelerator.current_stream(device).synchronize()

    return run
