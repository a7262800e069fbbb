"""Checks, records and starts the user's sends and receives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed import DistBackendError

from accel_plugins.api.communicator import Message
from accel_plugins.api.plugin import Plugin
from accel_plugins.engine.call import Call, Spec
from accel_plugins.engine.dispatch.channel import PRIVATE_BYTES, Channel, Compiled, is_plain
from accel_plugins.engine.dispatch.delivery import Delivery
from accel_plugins.engine.dispatch.envelopes import Envelopes
from accel_plugins.engine.dispatch.headers import HeaderForm, MessageHeader, split
from accel_plugins.engine.dispatch.loopback import Loopback
from accel_plugins.engine.execution.compiled_queue import CompiledQueue
from accel_plugins.engine.execution.lowering import NOWHERE, Lowering, NeedsPython, Program
from accel_plugins.engine.execution.operation import Operation
from accel_plugins.engine.execution.pins import pinned
from accel_plugins.engine.execution.streams import DeviceWork
from accel_plugins.engine.execution.work_queue import MAX_BACKLOG
from accel_plugins.engine.planning import arguments
from accel_plugins.engine.planning.layout import Layout
from accel_plugins.engine.supervision import tracing
from accel_plugins.engine.supervision.recorder import Record
from accel_plugins.engine.threads import first
from accel_plugins.engine.transport.devices import is_capturing
from accel_plugins.engine.transport.transport import Transport

_COPIED_BYTES = 16 << 10
#: The group ranks that a message goes from and to.
Edge = tuple[int, int]


class MessageChannel(Channel):
    """A group's sends and receives.

    Its own ``declaration`` is that of the backend that carries them, for the ranks that this joins.

    :param edge: The only one that it serves, if it has one.
    """

    kind, _stream_priority = "p2p", -2
    #: If the group sets this, each edge has a channel of its own, and this one has no transport.
    make_edge: Callable[[Edge], MessageChannel] | None = None

    def __init__(self, layout: Layout, edge: Edge | None, *parts: Any) -> None:
        super().__init__(*parts)
        self.edge = edge
        carrier, own = self.declaration, layout.own
        self._own, self._loopback = own, Loopback(own.limits)
        self._lacks_transfer = not layout.island.supports("transfer")
        through_host = self._lacks_transfer or carrier.device.type != own.device.type
        self._route = f"transfer of {carrier.plugin.name}{', through the host' * through_host}."
        #: The group ranks that the Communicator joins, and the rank that each has there.
        whole = layout.neighbours if carrier is layout.island else range(own.size)
        self._members: Sequence[int] = sorted(edge) if edge else whole
        self._places = {-1: -1} | {rank: place for place, rank in enumerate(self._members)}
        self._envelopes: Envelopes | None = None
        # Afterwards, nothing would tell which send a receive from any source has taken.
        can_wait = carrier.compares_later and not carrier.capabilities.any_source and len(layout.islands) == 1
        is_compared = not carrier.capabilities.checks_messages and (
            carrier.compares_first or carrier.compares_later
        )
        self.compares_later, self.has_envelopes = is_compared and can_wait, is_compared and not can_wait
        self.runs_in_order = not self.queue.is_concurrent
        self._only_queues = (
            carrier.capabilities.stream_ordered and self.runs_in_order and not self.has_envelopes
        )

    def attach(self, transports: list[Transport]) -> None:
        self._envelopes = Envelopes(transports[0]) if self.has_envelopes else None
        super().attach(transports)

    def find_program(self, call: Call) -> Compiled | None:
        """Plan messages like this one for the compiled queue, unless that can't be done yet."""
        if self.health.failure is not None or not (transports := self.transports):
            return None
        (spec,) = call.outputs or call.inputs
        most = 1 << 62 if self._capabilities.abort else PRIVATE_BYTES // spec.dtype.itemsize
        if not 0 < spec.numel <= most:
            return (most + 1, 1 << 62, None) if spec.numel else (0, 0, None)
        try:
            program = self._lower(call, spec)
        except NeedsPython:
            return 1, most, None
        assert isinstance(self.queue, CompiledQueue)
        return 1, most, self.queue.compile(program, transports[0], self.streams(spec.device))

    def running(self) -> list[Record]:
        oldest = first(self._loopback.pending)
        return [*super().running(), *(oldest.records if oldest else ())]

    def check(self, plugin: Plugin) -> None:
        if plugin is self.declaration.plugin and (envelopes := self._envelopes):
            envelopes.check()
        super().check(plugin)

    def fail_pending(self) -> None:
        super().fail_pending()
        self._loopback.fail_pending()

    def pending_sends(self) -> list[Operation]:
        return [
            each for each in self.queue.unfinished() if any(record.call.inputs for record in each.records)
        ]

    def stop(self) -> list[Any]:
        self._envelopes = self.make_edge = None
        return super().stop()

    def describe(self, name: str, tensor: Tensor, peer: int | None, tag: int) -> Call:
        """Check a ``send`` or a ``recv``. A ``peer`` of ``None`` is any source."""
        # A program may give every message its own tag, and a backend that takes one takes them all.
        any_tag = 0 if self._capabilities.tags and not self._capabilities.max_tag else tag
        key = (name, peer, any_tag, tensor.dtype, tensor.device, tensor.layout)
        call: Call = self._plans.get(key) or self._plan(key, tensor)
        if call.tag != tag or (call.outputs or call.inputs)[0].shape != tensor.shape:
            self._plans[key] = call = call.with_shapes([tensor.shape], None, tag)
        if not is_plain(tensor):
            self._check_memory(name, tensor, is_written=name == "recv")
        return call

    def start(self, calls: Sequence[tuple[Call, Tensor]], batch: int | None) -> list[Operation]:
        """Start calls together.

        :param batch: The sequence number of the first message in their batch, if they are in one.
        """
        self._check_start(calls)
        operations: list[Operation] = []
        records, tensors = [], []
        try:
            for call, tensor in calls:
                is_to_self = call.peer == self._own.rank
                record = self.recorder.messages.add(
                    call, "copy." if is_to_self else self._route, self.timeout
                )
                record.started = record.created
                if tracing.is_active():
                    self.tracer.trace(record, ([tensor], ()), True, batch or 0)
                if is_to_self:
                    operations.append(Operation(self.queue, [record], [tensor.data]))
                    self._post_to_self(operations[-1], tensor)
                else:
                    if self.compares_later:
                        self.recorder.messages.log(bytes(MessageHeader.of(call)), call.tag)
                    records.append(record)
                    tensors.append(tensor)
            if records:
                received = [
                    tensor for record, tensor in zip(records, tensors, strict=True) if record.call.outputs
                ]
                operations.append(Operation(self.queue, records, received))
                self._submit(operations[-1], tensors)
        except BaseException:  # after a signal's exception, no message may go behind its caller's back
            self.health.interrupt(operations[-1].records[0] if operations else None)
            for operation in operations:
                operation.finish(self.health.error(operation.records[0]))
            self.queue.quieten()
            raise
        if self.health.failure is not None:
            self.fail_pending()
        return operations

    def _is_copied(self, call: Call, tensor: Tensor) -> bool:
        """A send that starts at once may as well start from a copy, which takes less time than a pin."""
        return (
            bool(call.inputs) and not self.runs_in_order and tensor.nbytes <= _COPIED_BYTES and tensor.is_cpu
        )

    def _check_start(self, calls: Sequence[tuple[Call, Tensor]]) -> None:
        if self.health.failure is not None:
            raise self.health.error()
        self.queue.refuse_reentry(calls[0][0])
        if not (self._only_queues or calls[0][1].is_cpu) and self.streams(calls[0][1].device):
            self._refuse_capture(calls[0][0], calls[0][1].device)
        if (
            self.edge
            and not self.transports
            and self.streams(device := calls[0][1].device)
            and is_capturing(device)
        ):
            self.connect_now()
        if self.queue.backlog() + len(self._loopback.pending) >= MAX_BACKLOG:
            raise DistBackendError(
                f"{self.health.label}: {calls[0][0]} was not started, since {MAX_BACKLOG:,} sends, "
                "receives and batches are pending, which is the limit. Wait for some of them first."
            )

    def _post_to_self(self, operation: Operation, tensor: Tensor) -> None:
        alias = pinned(tensor, operation, writes=bool(operation.records[0].call.outputs))
        if streams := self.streams(tensor.device, to_self=True):
            operation.device_work = DeviceWork(streams, operation.records, operation.release)
        self._loopback.post(operation, alias)

    def _submit(self, operation: Operation, tensors: Sequence[Tensor]) -> None:
        transport, device = next(iter(self.transports), None), tensors[0].device
        sends: list[Message] = []
        recvs: list[Message] = []
        plain = None if self.has_envelopes or not tensors[0].is_cpu else transport
        for record, tensor in zip(operation.records, tensors, strict=True):
            call = record.call
            if self._is_copied(call, tensor):
                alias = tensor.data.clone()
            else:
                alias = operation.lend(tensor, bool(call.inputs), bool(call.outputs))
            view = plain.as_it_is(alias) if plain and call.peer != -1 else None
            plain = None if view is None else plain
            assert call.peer is not None
            message = Message(alias if view is None else view, self._places[call.peer], call.tag)
            (recvs if call.outputs else sends).append(message)
        if plain is not None:
            operation.job = functools.partial(
                plain.exchange if self.runs_in_order else plain.transfer, sends, recvs
            )
            operation.source = self._members[recvs[-1].peer] if recvs else None
            self.queue.submit(operation, not self.runs_in_order and self.queue.can_run_here())
            return
        streams = None if tensors[0].is_cpu else self.streams(device)
        if streams is not None:
            operation.device_work = DeviceWork(streams, operation.records, operation.release)
        if not self.runs_in_order:
            operation.job = self._delivery(operation, sends, recvs).start
            self.queue.submit(operation, streams is None and self.queue.can_run_here())
            return

        def run() -> None:
            if transport is None:
                self.connect()
            self._delivery(operation, sends, recvs).run()

        operation.job = (
            streams.on_side_stream(operation.device_work)(run) if streams and operation.device_work else run
        )
        if (
            streams
            and transport
            and self._only_queues
            and self._capabilities.abort
            and not self.queue.backlog()
        ):
            operation.is_queued_at_once = all(self._own.limits.computes(tensor.dtype) for tensor in tensors)
        self.queue.submit(operation, operation.is_queued_at_once and self.queue.can_run_here())

    def _delivery(self, operation: Operation, sends: list[Message], recvs: list[Message]) -> Delivery:
        delivery = Delivery(
            operation, sends, recvs, self.transports[0], self._own.limits, self._envelopes, self._members
        )
        if (device_work := operation.device_work) and not self.runs_in_order:
            delivery.on_stream = functools.partial(device_work.streams.on_side_stream, device_work)
        return delivery

    def _lower(self, call: Call, spec: Spec) -> Program:
        transport, capabilities, receives = self.transports[0], self._capabilities, bool(call.outputs)
        if (
            call.peer in (self._own.rank, -1)
            or spec.device != transport.device
            or (call.tag and capabilities.max_tag)
        ):
            raise NeedsPython
        # A receive from any source would hold up those that follow it, until its header has come.
        if self.has_envelopes and (capabilities.any_source or not transport.is_on_host):
            raise NeedsPython
        lowering, peer = Lowering(transport, None, not self.runs_in_order), self._places[call.peer or 0]
        edges = [((0, 0, -1, spec.dtype), peer, receives), *[(NOWHERE, peer, receives)] * self.has_envelopes]
        transfer, (data, *header) = lowering.messages(edges)
        if header and receives and self.runs_in_order:  # the library then never sees a wrong receive
            lowering.steps += [
                ("batch", transfer, data, header[0], False),
                ("batch", transfer, data, None, True),
            ]
        else:
            lowering.steps.append(("batch", transfer, data, next(iter(header), None), True))
        if not (self.runs_in_order or transport.is_on_host):
            raise NeedsPython
        source, target = self.edge or (0, 0)
        return lowering.program(
            call,
            self._route,
            None,
            self.tracer,
            header=HeaderForm.of_message(call),
            is_logged=self.compares_later,
            judge=self._judge,
            copied_bytes=_COPIED_BYTES * (not (receives or self.runs_in_order)),
            order=source * self._own.size + target,
        )

    def _judge(self, records: Sequence[Record], headers: bytes, tensors: Sequence[Tensor]) -> bool:
        """One of the headers that have come doesn't fit its receive."""
        for record, header in zip(records, map(MessageHeader.read, split(headers)), strict=True):
            if record.call.outputs and header.is_whole:
                MessageHeader.of(record.call).compare(header, self._own.global_ranks[record.call.peer or 0])
        raise ValueError("a receive has ended without its header")

    def _plan(self, key: tuple[Any, ...], tensor: Tensor) -> Call:
        name, peer, tag, *_ = key
        declaration, specs = self._own, (Spec.of(tensor),)
        outputs, inputs = (specs, ()) if name == "recv" else ((), specs)
        call, size = Call(name, outputs, inputs, peer=-1 if peer is None else peer, tag=tag), declaration.size
        self.settle_device(specs[0].device)
        try:
            arguments.check_call(call, size, declaration.device, declaration.plugin.any_device)
            if peer is None and not (self._capabilities.any_source and size > 1):
                raise ValueError("a receive from any source is not supported on this group. Pass `src`")
            if peer is not None and not 0 <= peer < size:
                raise ValueError(
                    f"the peer (src or dst) is {peer}, but the group has the ranks 0 to {size - 1}"
                )
            if tag and not self._capabilities.tags:
                raise ValueError(
                    f"`tag` is {tag}, but tags are not supported: messages match in order. Leave it out"
                )
            if tag and (max_tag := self._capabilities.max_tag) and not 0 <= tag <= max_tag():
                raise ValueError(f"`tag` is {tag}, but this library's tags go from 0 to {max_tag()}")
        except (TypeError, ValueError) as error:
            raise self.refusal(name, error) from None
        if self._lacks_transfer and peer != declaration.rank:
            self._permit_derived(name, through_host=not tensor.is_cpu)
        self._remember(key, call)
        return call
