"""What a group's two channels have in common: argument checks, and the choice of thread and stream."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from accel_plugins.engine import arguments, streams
from accel_plugins.engine.call import Call
from accel_plugins.engine.connect import Connection
from accel_plugins.engine.lane import Action, Lane
from accel_plugins.engine.link import Link
from accel_plugins.engine.operation import Operation
from accel_plugins.engine.progress import Progress
from accel_plugins.engine.recorder import Record, Recorder
from accel_plugins.engine.streams import Flight, StreamOrder

#: How many distinct calls a channel remembers. Sizes that depend on data never repeat.
MAX_PLANS = 1024


class Channel:
    lane: Lane | Progress

    def __init__(self, connection: Connection, link: Link, recorder: Recorder, any_device: bool) -> None:
        self.link = link
        self.timeout = connection.info.timeout.total_seconds()
        self._orders: dict[tuple[torch.device, bool], StreamOrder | None] = {}
        self._info, self._health = connection.info, connection.health
        self._callbacks = connection.callbacks
        self._recorder, self._any_device = recorder, any_device

    def orders(self) -> list[StreamOrder]:
        return [order for order in list(self._orders.values()) if order is not None]

    def is_blocked(self) -> bool:
        """Say whether a call has not returned, or a stream waits for one. A mere handle doesn't count."""
        on_device = any(order.oldest() for order in self.orders())
        return on_device or (isinstance(self.lane, Lane) and bool(self.lane.running() or self.lane.pending()))

    def running(self) -> list[Record]:
        """Return the operations whose time is running."""
        return [*filter(None, (order.oldest() for order in self.orders())), *self.lane.running()]

    def _operation(self, records: Sequence[Record], outputs: Sequence[Tensor]) -> Operation:
        return Operation(self._health, self._recorder, self._callbacks, records, outputs)

    def _check(self, call: Call) -> None:
        arguments.check_call(call, self._info.size, self._info.device, self._any_device)

    def _refusal(self, name: str, error: Exception) -> Exception:
        return type(error)(f"{self._health.label}: {name}: {error}.")

    def _order(self, device: torch.device, to_self: bool = False) -> StreamOrder | None:
        """Messages to self have a stream of their own, where no peer can hold them up."""
        if (key := (device, to_self)) not in self._orders:
            is_ordered = to_self or (self.link.capabilities.stream_ordered and device == self.link.device)
            self._orders[key] = (
                StreamOrder(device, is_ordered, self._health) if streams.has_streams(device) else None
            )
        return self._orders[key]

    def _start(
        self, lane: Lane, operation: Operation, action: Action, order: StreamOrder | None, only_queues: bool
    ) -> None:
        """Start an operation without blocking. ``action`` holds its tensors."""
        if order is None:
            lane.submit(operation, action)
            return
        flight = operation.flight = Flight(order, operation.records, action)
        action = order.on_side_stream(flight)(action)
        if only_queues and lane.can_run_here():
            lane.run(operation.records[0], action)
            operation.finish()
        else:
            lane.submit(operation, action)
