"""Carries the tensors of sends and receives to and from the vendor, or from a rank to itself."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from accel_plugins.communicator import Handle, Message
from accel_plugins.engine.agreement import MessageCheck
from accel_plugins.engine.call import Call
from accel_plugins.engine.device import DeviceLimits, flat_view
from accel_plugins.engine.operation import Operation
from accel_plugins.engine.routes import host_buffer
from accel_plugins.engine.streams import Flight
from accel_plugins.engine.transfers import Transfers
from accel_plugins.engine.wire import Epilogue, run_all


@dataclass(slots=True)
class Request:
    """A send or a receive that has been checked, and not yet started."""

    call: Call
    tensor: Tensor
    peer: int
    is_receive: bool


class Exchange:
    """One batch of requests to other ranks, from the caller's tensors to the vendor's and back."""

    def __init__(
        self,
        transfers: Transfers,
        limits: DeviceLimits,
        check: MessageCheck | None,
        requests: Sequence[Request],
        operation: Operation,
    ) -> None:
        self._transfers, self._limits, self._check = transfers, limits, check
        self._requests, self._operation = requests, operation
        self._recvs: list[Message] = []
        self._epilogue: Epilogue = []
        self._deliveries: Epilogue = []
        self._needs_inference_mode = False

    def start(self) -> Handle | None:
        for request in self._requests:
            self._needs_inference_mode |= request.tensor.is_inference()
        if not self._needs_inference_mode:
            return self._start()
        with torch.inference_mode():
            handle = self._start()
        return None if handle is None else _InInferenceMode(handle)

    def conclude(self) -> None:
        if self._epilogue or self._deliveries:
            with torch.inference_mode() if self._needs_inference_mode else contextlib.nullcontext():
                run_all([*self._epilogue, *self._deliveries])
        if self._recvs:
            self._operation.source = self._recvs[-1].peer

    def run(self) -> None:
        if (handle := self.start()) is not None:
            self._transfers.link.finish(handle)
        self.conclude()

    def _start(self) -> Handle | None:
        sends: list[Message] = []
        for request in self._requests:
            message = Message(request.tensor, request.peer, request.call.tag)
            if self._check is not None:
                self._compare(self._check, request, message)
            message.tensor = self._dense(request.tensor, request.is_receive)
            (self._recvs if request.is_receive else sends).append(message)
        return self._transfers.start(sends, self._recvs, self._epilogue)

    def _compare(self, check: MessageCheck, request: Request, message: Message) -> None:
        def compare() -> None:
            check.compare(request.tensor, message.peer, message.tag, request.is_receive)

        if message.peer >= 0:
            compare()
        else:
            self._deliveries.append(compare)

    def _dense(self, tensor: Tensor, receiving: bool) -> Tensor:
        link = self._transfers.link
        if not tensor.numel() and not link.capabilities.checks_messages:
            # An empty message still has to arrive, in its turn.
            return torch.empty(1, dtype=torch.uint8, device=link.device)
        through_host = not tensor.is_cpu and link.device.type == "cpu"
        if not receiving:
            dense = self._limits.read(tensor)
            return dense.cpu() if through_host else dense
        if not through_host and (view := flat_view(tensor)) is not None:
            return view
        buffer = host_buffer(tensor) if through_host else tensor.new_empty(tensor.numel())
        self._deliveries.append(lambda: self._limits.write(tensor, buffer))
        return buffer


class _InInferenceMode(NamedTuple):
    """A handle may write its receive buffers when it is polled, on any thread."""

    handle: Handle

    def wait(self, timeout: float) -> bool:
        with torch.inference_mode():
            return self.handle.wait(timeout)


class Loopback:
    """Matches a rank's messages to itself, in order for each tag."""

    def __init__(self, limits: DeviceLimits) -> None:
        self._limits = limits
        self._lock = threading.Lock()
        self._sent: defaultdict[int, deque[tuple[Call, Tensor, Flight | None]]] = defaultdict(deque)
        self._waiting: defaultdict[int, deque[tuple[Request, Operation]]] = defaultdict(deque)

    def post(self, request: Request, operation: Operation, fail: Callable[[str], BaseException]) -> None:
        tag = request.call.tag
        with self._lock:
            if request.is_receive:
                self._waiting[tag].append((request, operation))
            else:
                with _in_its_turn(operation.flight):
                    self._sent[tag].append(
                        (request.call, self._limits.join([request.tensor]), operation.flight)
                    )
            is_matched = bool(self._sent[tag] and self._waiting[tag])
            if is_matched:
                send, values, sending = self._sent[tag].popleft()
                recv, receiving = self._waiting[tag].popleft()
            if not (self._sent[tag] or self._waiting[tag]):
                del self._sent[tag], self._waiting[tag]
        if not request.is_receive:
            operation.finish()
        if not is_matched:
            return
        if (values.dtype, values.numel()) != (recv.tensor.dtype, recv.tensor.numel()):
            receiving.finish(fail(f"the size or dtype of {send} and {recv.call} mismatch"))
            return
        with torch.inference_mode(recv.tensor.is_inference()), _in_its_turn(receiving.flight):
            if sending is not None:
                sending.order_caller()  # the receive may be on another device
            self._limits.write(recv.tensor, values)
        receiving.source = recv.call.peer
        receiving.finish()

    def pending(self) -> list[Operation]:
        with self._lock:
            return [operation for waiting in self._waiting.values() for _, operation in waiting]


def _in_its_turn(flight: Flight | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if flight is None else flight.order.on_side_stream(flight)
