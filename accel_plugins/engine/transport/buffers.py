"""A vendor's say over memory: buffers from its allocator, and tensors that it holds during a call."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from accel_plugins.api.communicator import Communicator, Handle, Message
from accel_plugins.engine.transport import devices
from accel_plugins.support.synchronizing import has_streams

_SMALLEST_BUFFER_BYTES = 4096


class Pool:
    """Keeps what the Communicator's ``allocate`` gave, since such memory is costly to make.

    :param drains_stream: The next call may be on another stream, which is not ordered behind this one's.
    """

    def __init__(self, communicator: Communicator, device: torch.device, drains_stream: bool) -> None:
        self._communicator, self._device, self._drains_stream = communicator, device, drains_stream
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def take(self, nbytes: int) -> Tensor:
        """Return at least this many bytes. Sizes are powers of two, so that few of them occur."""
        size = max(1 << (nbytes - 1).bit_length(), _SMALLEST_BUFFER_BYTES)
        if self._free[size]:
            return self._free[size].pop()
        with torch.inference_mode(False):  # later calls write to it outside that mode
            buffer = self._communicator.allocate(size)
        wanted = (torch.uint8, (size,), (1,), self._device.type)
        if not isinstance(buffer, Tensor) or wanted != (
            buffer.dtype,
            buffer.shape,
            buffer.stride(),
            buffer.device.type,
        ):
            raise TypeError(
                f"{type(self._communicator).__name__}.allocate({size}) must return a dense tensor of "
                f"{size} uint8 on {self._device}"
            )
        return buffer

    def give_back(self, buffer: Tensor) -> None:
        if self._drains_stream:
            torch.accelerator.current_stream(self._device).synchronize()
        self._free[buffer.numel()].append(buffer)

    def clear(self) -> None:
        self._free.clear()


class Holds:
    """Has the Communicator acquire each tensor of a call, and release it when the call no longer uses it."""

    def __init__(self, communicator: Communicator, device: torch.device, stream_ordered: bool) -> None:
        self._communicator, self._device = communicator, device
        self._is_on_stream = stream_ordered and has_streams(device)
        #: For each call, its tensors and their addresses. Those of a failed or captured call stay to the end.
        self._held: dict[object, list[tuple[Tensor, int]]] = {}
        self._queued: deque[tuple[torch.Event, object]] = deque()
        self._lock = threading.RLock()

    def acquire(self, call: object, tensor: Tensor) -> int:
        with self._lock:
            address = self._communicator.acquire(tensor)
            self._held.setdefault(call, []).append((tensor, address))
            return address

    def note_return(self, call: object) -> None:
        """The call has ended, or is queued on the current stream."""
        if not self._is_on_stream:
            self._release(call)
        elif not devices.is_capturing(self._device):
            self._queued.append((torch.accelerator.current_stream(self._device).record_event(), call))
            self.release_passed()

    def around(self, method: Callable[..., Handle | None]) -> Callable[..., Handle | None]:
        def holding(*arguments: Any, **options: Any) -> Handle | None:
            call = object()
            for tensor in {id(each): each for each in _tensors(arguments)}.values():
                self.acquire(call, tensor)
            if (handle := method(*arguments, **options)) is not None:
                return _Releasing(handle, lambda: self._release(call))
            self.note_return(call)
            return None

        return holding

    def release_passed(self) -> None:
        """Release the tensors of the calls that have left their stream."""
        with self._lock:
            while self._queued and self._queued[0][0].query():
                self._release(self._queued.popleft()[1])

    def release_all(self) -> None:
        while self._queued:
            self._queued.popleft()[0].synchronize()
        for call in list(self._held):
            self._release(call)

    def _release(self, call: object) -> None:
        with self._lock:
            for tensor, address in self._held.pop(call, ()):
                self._communicator.release(tensor, address)


class _Releasing:
    """A handle that releases its call's tensors once it has ended."""

    def __init__(self, handle: Handle, release: Callable[[], None]) -> None:
        self._handle, self._release = handle, release

    def wait(self, timeout: float) -> bool:
        if has_ended := self._handle.wait(timeout):
            self._release()
        return has_ended


def _tensors(arguments: Sequence[Any]) -> Iterator[Tensor]:
    for each in arguments:
        if isinstance(each, list | tuple):
            yield from _tensors(each)
        elif (
            isinstance(tensor := each.tensor if isinstance(each, Message) else each, Tensor)
            and tensor.numel()
        ):
            yield tensor
