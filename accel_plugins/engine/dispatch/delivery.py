"""Carries the tensors of one batch of sends and receives to the vendor and back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from accel_plugins.api.communicator import Handle, Message
from accel_plugins.engine.dispatch.envelopes import Envelopes
from accel_plugins.engine.dispatch.headers import MessageHeader
from accel_plugins.engine.execution.operation import Operation
from accel_plugins.engine.transport.devices import message_buffer
from accel_plugins.engine.transport.fit import Epilogue, run_all
from accel_plugins.engine.transport.tensors import DeviceLimits, flat_view
from accel_plugins.engine.transport.transport import Transport, poll


class Delivery:
    """For tensors that need staging, comparing or a stream. ``start`` is a job, and this object its handle.

    :param sends: With the caller's tensors, as are ``recvs``.
    :param limits: Those of the tensors' device, which need not be the transport's.
    :param members: The group rank of each of the transport's ranks.
    """

    def __init__(
        self,
        operation: Operation,
        sends: Sequence[Message],
        recvs: Sequence[Message],
        transport: Transport,
        limits: DeviceLimits,
        envelopes: Envelopes | None,
        members: Sequence[int],
    ) -> None:
        self._operation, self._sends, self._recvs = operation, sends, recvs
        self._transport, self._limits, self._envelopes, self._members = transport, limits, envelopes, members
        #: Makes the operation's stream current, where its queue leaves that to this object.
        self.on_stream: Callable[[bool], AbstractContextManager[None]] | None = None
        self._needs_inference_mode = False
        self._handle: Handle | None = None
        self._epilogue: Epilogue = []

    def run(self) -> None:
        """Start the batch and see it to its end."""
        self._transport.finish(self.start())

    def start(self) -> Handle:
        for message in (*self._sends, *self._recvs):
            self._needs_inference_mode |= message.tensor.is_inference()
        self._in_its_modes(self._start, is_last=False)
        return self

    def wait(self, timeout: float) -> bool:
        if self._handle is not None:
            # A handle may write its receive buffers when it is polled, and an envelope's uses the device.
            with (
                torch.inference_mode() if self._needs_inference_mode else _AS_IT_IS,
                self.on_stream(False) if self.on_stream and self._envelopes else _AS_IT_IS,
            ):
                if not poll(self._handle, timeout):
                    return False
            self._handle = None
        if self._epilogue or self.on_stream:
            self._in_its_modes(functools.partial(run_all, self._epilogue), is_last=True)
        if self._recvs:
            self._operation.source = self._members[self._recvs[-1].peer]
        return True

    def _in_its_modes(self, function: Callable[[], None], is_last: bool) -> None:
        if self._needs_inference_mode:
            function = torch.inference_mode()(function)
        with self.on_stream(is_last) if self.on_stream else _AS_IT_IS:
            function()

    def _start(self) -> None:
        afterwards: Epilogue = []
        for receiving, messages in ((False, self._sends), (True, self._recvs)):
            for message in messages:
                message.tensor = self._dense(message.tensor, receiving, afterwards)
        if self._envelopes is None:
            self._handle = self._transport.start_exchange(self._sends, self._recvs, self._epilogue)
        else:
            headers = [MessageHeader.of(record.call) for record in self._operation.records]
            self._handle = self._envelopes.start(
                [*zip(self._sends, (each for each in headers if not each.is_receive), strict=True)],
                [*zip(self._recvs, (each for each in headers if each.is_receive), strict=True)],
            )
        self._epilogue += afterwards

    def _dense(self, tensor: Tensor, receiving: bool, afterwards: Epilogue) -> Tensor:
        device = self._transport.device
        if not (self._transport.capabilities.checks_messages or tensor.numel()):
            # An empty message still has to arrive, in its turn.
            return torch.empty(1, dtype=torch.uint8, device=device)
        through_host = not tensor.is_cpu and device.type == "cpu"
        if not through_host and (view := flat_view(tensor)) is not None:
            return view
        if not (receiving or through_host):
            return self._limits.read(tensor)
        buffer = message_buffer(tensor, device)
        if not receiving:
            return buffer.copy_(self._limits.read(tensor))
        afterwards.append(functools.partial(self._limits.write, tensor, buffer))
        return buffer


_AS_IT_IS = contextlib.nullcontext()
