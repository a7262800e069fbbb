"""What a Communicator that can't abort is given in place of memory that could not be left to it."""

from __future__ import annotations

import contextlib
import threading
from typing import Protocol

import torch
from torch import Tensor

from accel_plugins.engine.execution.streams import DeviceWork
from accel_plugins.engine.transport.tensors import DeviceLimits


class User(Protocol):
    """What a private copy needs of an operation."""

    device_work: DeviceWork | None

    def has_failed(self) -> bool: ...


class PrivateCopy:
    """Its values reach the program's tensor only if the operation succeeds."""

    def __init__(self, tensor: Tensor, reads: bool, writes: bool, limits: DeviceLimits) -> None:
        with torch.inference_mode(False):
            self.values = tensor.new_empty(tensor.numel())
        self._tensor: Tensor | None = tensor
        self._reads, self._writes, self._limits = reads, writes, limits
        # A failure that is reported meanwhile must wait for a copy to end.
        self._lock = threading.RLock()

    def fill(self, user: User) -> None:
        """Read the tensor when the operation's turn has come, since an earlier one may write it."""
        with self._lock:
            if self._reads and self._tensor is not None:
                with _on_its_stream(user):
                    self.values.copy_(self._limits.read(self._tensor))

    def allow_resizing(self) -> None:
        """The program's tensor has a pin of its own."""

    def release(self, user: User) -> None:
        with self._lock:
            tensor, self._tensor = self._tensor, None
            if self._writes and tensor is not None and not user.has_failed():
                with torch.inference_mode(tensor.is_inference()), _on_its_stream(user):
                    self._limits.write(tensor, self.values)


def _on_its_stream(user: User) -> contextlib.AbstractContextManager[None]:
    return (
        user.device_work.streams.on_side_stream(user.device_work)
        if user.device_work
        else contextlib.nullcontext()
    )
