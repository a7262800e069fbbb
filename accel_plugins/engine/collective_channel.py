"""Plans each distinct collective call once, and then records and runs it."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from accel_plugins.engine import agreement, arguments, switches, tracing
from accel_plugins.engine.call import Call, Reduction, Spec, Splits
from accel_plugins.engine.channel import MAX_PLANS, Channel
from accel_plugins.engine.collectives import Planner, Steps
from accel_plugins.engine.connect import Connection
from accel_plugins.engine.lane import Action, Lane
from accel_plugins.engine.operation import Operation
from accel_plugins.engine.recorder import Recorder
from accel_plugins.engine.routes import Router
from accel_plugins.engine.streams import StreamOrder


@dataclass(frozen=True, slots=True)
class Plan:
    """:param only_queues: The steps only queue work on a stream, so an async call can run them itself."""

    call: Call
    steps: Steps
    order: StreamOrder | None
    only_queues: bool


class CollectiveChannel(Channel):
    lane: Lane

    def __init__(
        self,
        connection: Connection,
        recorder: Recorder,
        any_device: bool,
        warn_of_host: Callable[[str], None],
    ) -> None:
        super().__init__(connection, connection.collectives, recorder, any_device)
        capabilities = self.link.capabilities
        self.lane = Lane("collectives", self._info.device, self._health, capabilities.abort)
        self._router = Router(self.link, connection.fallback, warn_of_host)
        self._planner = Planner(self._router)
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._agreement = agreement.CollectiveCheck(self._router, self._info.global_ranks)
        self._checks_all = capabilities.always_check or switches.checks_calls()
        self._checks_on_host = bool(connection.fallback and connection.fallback.capabilities.always_check)

    def call(
        self,
        name: str,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        is_async: bool,
        timeout: float | None,
        reduction: Reduction | None = None,
        root: int | None = None,
        splits: Splits | None = None,
    ) -> Operation | None:
        """Make a collective call. Return ``None`` if nothing is left to wait for."""
        # `.data` is an alias outside autograd: changing it doesn't count against the caller's tensor.
        if len(outputs) == 1 and not inputs:  # the commonest call, spelt out because it is a tenth quicker
            tensors, tensor = outputs, outputs[0]
            spec = (tensor.shape, tensor.dtype, tensor.device, tensor.layout)
            key: tuple[Any, ...] = (name, reduction, root, splits, 1, spec)
            targets, sources, has_inference_tensor = [tensor.data], inputs, tensor.is_inference()
        else:
            tensors = (*outputs, *inputs)
            specs = [(tensor.shape, tensor.dtype, tensor.device, tensor.layout) for tensor in tensors]
            key = (name, reduction, root, splits, len(outputs), *specs)
            targets, sources = [tensor.data for tensor in outputs], [tensor.data for tensor in inputs]
            has_inference_tensor = any(map(Tensor.is_inference, tensors))
        plan = self._plans.get(key) or self._plan(key)
        if self._health.failure is not None:
            raise self._health.error()
        for tensor in tensors:
            if not (tensor.is_contiguous() and tensor.data_ptr()):
                if tensor.is_sparse:
                    targets = [tensor]  # its entries are replaced, which an alias would keep to itself
                else:
                    self._check_memory(plan.call, tensor, any(tensor is output for output in outputs))
        steps = torch.inference_mode()(plan.steps) if has_inference_tensor else plan.steps
        record = self._recorder.add_collective(plan.call, timeout or self.timeout)
        is_traced = tracing.is_active()
        if not (is_async or is_traced) and plan.order is None and self.lane.can_run_here():
            self.lane.run_steps(record, steps, targets, sources)
            record.finished = time.monotonic()
            return None
        operation = self._operation([record], outputs)
        action = functools.partial(steps, targets, sources)
        with tracing.operation(self._recorder, record, is_async) if is_traced else contextlib.nullcontext():
            if is_async:
                self._start(self.lane, operation, action, plan.order, plan.only_queues)
                operation.end_here_if_in_callback()
                return operation
            self._run_blocking(operation, action, plan)
        return None

    def _run_blocking(self, operation: Operation, action: Action, plan: Plan) -> None:
        if not self.lane.can_run_here():
            self._start(self.lane, operation, action, plan.order, only_queues=False)
            operation.wait()
            return
        if plan.order is not None:
            action = plan.order.on_caller_stream(operation.records)(action)
        self.lane.run(operation.records[0], action)
        if not plan.only_queues:
            operation.finish()

    def _check_memory(self, call: Call, tensor: Tensor, is_output: bool) -> None:
        only_reads = call.root is not None and (call.root == self._info.rank) == (call.name == "broadcast")
        try:
            arguments.check_has_memory(tensor)
            if is_output and (call.inputs or not only_reads):
                arguments.check_writable(tensor)
        except ValueError as error:
            raise self._refusal(call.name, error) from None

    def _plan(self, key: tuple[Any, ...]) -> Plan:
        name, reduction, root, splits, number_of_outputs, *fields = key
        specs = tuple(Spec(*each) for each in fields)
        call = Call(name, specs[:number_of_outputs], specs[number_of_outputs:], reduction, root, splits)
        host_routes = self._router.host_routes
        try:
            self._check(call)
            recipe = self._planner.plan(call)
        except (TypeError, ValueError) as error:
            raise self._refusal(name, error) from None
        uses_host = self._router.host_routes != host_routes
        is_checked = self._info.size > 1 and (self._checks_all or (uses_host and self._checks_on_host))
        steps = self._agreement.guard(call, recipe) if is_checked else recipe.steps
        order = self._order(specs[0].device if specs else self._info.device)
        if name == "barrier" and order is not None:
            steps = _then_drain(steps, order.device)
        waits_on_host = name == "barrier" or is_checked or uses_host
        only_queues = order is not None and self.link.capabilities.stream_ordered and not waits_on_host
        if len(self._plans) >= MAX_PLANS:
            self._plans.clear()
        plan = self._plans[key] = Plan(call, steps, order, only_queues)
        return plan


def _then_drain(steps: Steps, device: torch.device) -> Steps:
    """A barrier holds back the host, not only the stream."""

    def run(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        steps(outputs, inputs)
        torch.accelerator.current_stream(device).synchronize()

    return run
