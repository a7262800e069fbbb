"""A rank's messages to itself, which no Communicator sees."""

from __future__ import annotations

import contextlib
import threading
from collections import OrderedDict

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from accel_plugins.api.mailbox import Mailbox
from accel_plugins.engine.execution.operation import Operation
from accel_plugins.engine.transport.tensors import DeviceLimits

Half = tuple[Operation, Tensor]


class Loopback:
    """A send ends at once, leaving a copy for its receive."""

    def __init__(self, limits: DeviceLimits) -> None:
        self._limits = limits
        self._lock = threading.RLock()
        self._mailbox: Mailbox[Half, Half] = Mailbox()
        #: The receives that have no message yet, oldest first.
        self.pending: OrderedDict[Operation, None] = OrderedDict()

    def post(self, operation: Operation, tensor: Tensor) -> None:
        call = operation.records[0].call
        with self._lock:
            if call.outputs:
                self.pending[operation] = None
                receive: Half | None = (operation, tensor)
                send = self._mailbox.post(0, call.tag, (operation, tensor))
            else:
                with _on_its_stream(operation):
                    send = (operation, self._limits.copy(tensor))
                receive = self._mailbox.arrive(0, call.tag, send)
                operation.finish()
        if send and receive:
            self._deliver(*send, *receive)

    def _deliver(self, send: Operation, values: Tensor, receive: Operation, tensor: Tensor) -> None:
        if (values.dtype, values.numel()) == (tensor.dtype, tensor.numel()):
            with torch.inference_mode(tensor.is_inference()), _on_its_stream(receive):
                if send.device_work is not None:
                    send.device_work.order_caller()  # the receive may be on another device
                self._limits.write(tensor, values)
            receive.source = receive.records[0].call.peer
            receive.finish()
        else:
            calls = f"{send.records[0].call} and {receive.records[0].call}"
            receive.finish(
                DistBackendError(f"{send.owner.health.label}: the size or dtype of {calls} mismatch.")
            )
        self.pending.pop(receive, None)

    def fail_pending(self) -> None:
        with self._lock:
            self._mailbox = Mailbox()
            while self.pending:
                operation, _ = self.pending.popitem()
                operation.finish(operation.owner.health.error(operation.records[0]))


def _on_its_stream(operation: Operation) -> contextlib.AbstractContextManager[None]:
    device_work = operation.device_work
    return (
        contextlib.nullcontext() if device_work is None else device_work.streams.on_side_stream(device_work)
    )
