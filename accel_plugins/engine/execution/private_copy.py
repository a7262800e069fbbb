"""What a Communicator that can't abort is given in place of memory that could not be left to it."""

from __future__ import annotations

import contextlib
import threading
from typing import Protocol

import torch
from torch import Tensor

from accel_plugins.engine.execution.streams import Flight
from accel_plugins.engine.transport.tensors import DeviceLimits


class User(Protocol):
    """What a private copy needs of an operation."""

    flight: Flight | None

    def has_failed(self) -> bool: ...


class PrivateCopy:
    """Its values reach the program's tensor only if the operation succeeds."""

    def __init__(self, tensor: Tensor, reads: bool, writes: bool, limits: DeviceLimits) -> None:
        with torch.inference_mode(False):
            self.values = limits.copy(tensor) if reads else tensor.new_empty(tensor.numel())
        self._target, self._limits = tensor if writes else None, limits
        # A failure that is reported meanwhile must wait for the copy to end.
        self._lock = threading.RLock()

    def allow_resizing(self) -> None:
        """The program's tensor has a pin of its own."""

    def release(self, user: User) -> None:
        with self._lock:
            target, self._target, flight = self._target, None, user.flight
            if target is not None and not user.has_failed():
                on_stream = flight.streams.on_side_stream(flight) if flight else contextlib.nullcontext()
                with torch.inference_mode(target.is_inference()), on_stream:
                    self._limits.write(target, self.values)
