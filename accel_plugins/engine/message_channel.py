"""Checks, records and starts the user's sends and receives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed import DistBackendError, PrefixStore

from accel_plugins.engine import agreement, arguments, switches, tracing
from accel_plugins.engine.call import Call, Spec
from accel_plugins.engine.channel import MAX_PLANS, Channel
from accel_plugins.engine.connect import Connection
from accel_plugins.engine.lane import Lane
from accel_plugins.engine.operation import Operation
from accel_plugins.engine.p2p import Exchange, Loopback, Request
from accel_plugins.engine.progress import Batch, Progress
from accel_plugins.engine.recorder import Record, Recorder
from accel_plugins.engine.streams import Flight
from accel_plugins.engine.transfers import Transfers


class MessageChannel(Channel):
    def __init__(
        self,
        connection: Connection,
        recorder: Recorder,
        any_device: bool,
        warn_of_host: Callable[[str], None],
    ) -> None:
        super().__init__(connection, connection.p2p, recorder, any_device)
        capabilities, info = self.link.capabilities, self._info
        if capabilities.independent_p2p:
            ranks_on_host = 1 if capabilities.multi_host else info.size
            self.lane = Progress("p2p", info.device, self._health, capabilities.abort, ranks_on_host)
        else:
            self.lane = Lane("p2p", info.device, self._health, capabilities.abort)
        self._transfers = Transfers(self.link)
        self._limits = connection.collectives.limits
        self.loopback = Loopback(self._limits)
        self._warn_of_host = warn_of_host if connection.fallback else None
        self._calls: dict[tuple[Any, ...], Call] = {}
        self._agreement = None
        if not capabilities.checks_messages and (capabilities.always_check or switches.checks_calls()):
            self._agreement = agreement.MessageCheck(
                PrefixStore("check", info.store), info.rank, info.global_ranks
            )

    @property
    def checks_through_store(self) -> bool:
        return self._agreement is not None

    def running(self) -> list[Record]:
        return [*super().running(), *(operation.records[0] for operation in self.loopback.pending())]

    def request(self, name: str, tensor: Tensor, peer: int | None, tag: int) -> Request:
        """Check a ``send`` or a ``recv``. A ``peer`` of ``None`` is any source."""
        key = (name, peer, tag, tensor.shape, tensor.dtype, tensor.device, tensor.layout)
        try:
            call = self._calls.get(key) or self._describe(key)
            if name == "recv" and not tensor.is_contiguous():
                arguments.check_writable(tensor)
            if not tensor.data_ptr():
                arguments.check_has_memory(tensor)
        except (TypeError, ValueError) as error:
            raise self._refusal(name, error) from None
        return Request(call, tensor.data, -1 if peer is None else peer, name == "recv")

    def start(self, requests: Sequence[Request], is_batch: bool) -> list[Operation]:
        """Start requests together."""
        if self._health.failure is not None:
            raise self._health.error()
        if len({request.tensor.device for request in requests}) > 1:
            raise self._refusal("batch_isend_irecv", ValueError("its tensors must all be on one device"))
        operations, remote, remote_records, received = [], [], [], []
        first, is_traced = self._recorder.messages + 1, tracing.is_active()
        for request in requests:
            record = self._recorder.add_message(request.call, self.timeout)
            record.started = record.created
            if is_traced:
                alone = tracing.UNBATCHED if self.link.capabilities.supports_coalescing else None
                with tracing.operation(self._recorder, record, True, first if is_batch else alone):
                    pass
            if request.peer == self._info.rank:
                operations.append(self._operation([record], [request.tensor]))
                if order := self._order(request.tensor.device, to_self=True):
                    operations[-1].flight = Flight(order, [record], request.tensor)
                self.loopback.post(request, operations[-1], self._loopback_error)
            else:
                remote.append(request)
                remote_records.append(record)
                if request.is_receive:
                    received.append(request.tensor)
        if remote:
            operations.append(self._operation(remote_records, received))
            self._start_remote(remote, operations[-1])
        return operations

    def _start_remote(self, requests: Sequence[Request], operation: Operation) -> None:
        exchange = Exchange(self._transfers, self._limits, self._agreement, requests, operation)
        tensor = requests[0].tensor
        order = None if tensor.is_cpu else self._order(tensor.device)
        if isinstance(self.lane, Lane):
            only_queues = (
                self.link.capabilities.stream_ordered
                and not self._agreement
                and all(self._limits.computes(request.tensor.dtype) for request in requests)
            )
            self._start(self.lane, operation, exchange.run, order, only_queues)
        elif order is None:
            self.lane.submit(Batch(operation, exchange.start, exchange.conclude), may_start_here=True)
        else:
            flight = operation.flight = Flight(order, operation.records, exchange)
            start, conclude = (
                order.on_side_stream(flight)(step) for step in (exchange.start, exchange.conclude)
            )
            self.lane.submit(Batch(operation, start, conclude), may_start_here=False)

    def _loopback_error(self, problem: str) -> BaseException:
        return DistBackendError(f"{self._health.label}: {problem}.")

    def _describe(self, key: tuple[Any, ...]) -> Call:
        name, peer, tag, *fields = key
        capabilities, size, specs = self.link.capabilities, self._info.size, (Spec(*fields),)
        outputs, inputs = (specs, ()) if name == "recv" else ((), specs)
        call = Call(name, outputs, inputs, peer=-1 if peer is None else peer, tag=tag)
        self._check(call)
        if peer is None and not (capabilities.any_source and size > 1):
            raise ValueError("a receive from any source is not supported on this group. Pass `src`")
        if peer is not None and not 0 <= peer < size:
            raise ValueError(f"the peer (src or dst) is {peer}, but the group has the ranks 0 to {size - 1}")
        if tag and not capabilities.tags:
            raise ValueError(
                f"`tag` is {tag}, but tags are not supported: messages match in order. Leave it out"
            )
        if self._warn_of_host and peer != self._info.rank:
            self._warn_of_host(name)
        if len(self._calls) >= MAX_PLANS:
            self._calls.clear()
        self._calls[key] = call
        return call
