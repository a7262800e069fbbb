"""Stream order and tensor lifetime, on torch's device-neutral stream and event API."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch

from accel_plugins.engine.supervision.health import Health
from accel_plugins.engine.supervision.recorder import Record
from accel_plugins.engine.transport import devices


class CompiledStreams(Protocol):
    """The calls that the compiled path has queued on a channel's streams."""

    def last_on_device(self) -> torch.Event | None:
        """Return what stands for the last one's event, unless Python has queued a call since."""

    def note_call_in_python(self) -> None: ...
    def sweep(self) -> Record | None: ...
    def on_device(self) -> list[Record]: ...
    def count_ended(self) -> int: ...


class DeviceWork:
    """The event that an operation follows on the device, and the one that ends it.

    :param release: Lets go of its tensors.
    """

    __slots__ = ("end", "is_captured", "origin", "ready", "records", "release", "streams")

    def __init__(
        self, streams: Streams, records: Sequence[Record], release: Callable[[], None] | None
    ) -> None:
        self.streams, self.records, self.release = streams, records, release
        self.origin = torch.accelerator.current_stream(streams.device)
        #: It runs only when its graph is replayed, so its events must not be queried.
        self.is_captured = devices.is_capturing(streams.device)
        self.ready = self.origin.record_event()
        #: Set once the operation is queued. It stays ``None`` if the host saw the operation to its end.
        self.end: torch.Event | None = None

    def has_ended(self) -> bool:
        return self.end is None or self.is_captured or self.end.query()

    def synchronize(self) -> None:
        devices.make_current(self.streams.device)
        if self.end is not None:
            self.end.synchronize()

    def order_caller(self) -> None:
        """Make the caller's current stream wait for the operation."""
        if self.end is not None:
            stream = torch.accelerator.current_stream(self.streams.device)
            self.end.wait(stream)
            if stream == self.origin:
                self.release_tensors()  # whatever reuses their memory is now queued behind the operation

    def release_tensors(self) -> None:
        release, self.release = self.release, None
        if release is not None:
            release()


class Streams:
    """One channel's side stream on one device, and the operations that the device has yet to finish.

    :param priority: Streams come round robin from a small pool for each priority. With pools of their own,
        neither a pending receive nor the user's streams can be in the way of a collective.
    """

    def __init__(self, device: torch.device, stream_ordered: bool, health: Health, priority: int) -> None:
        self.device, self.is_ordered, self._health = device, stream_ordered, health
        self.compiled: CompiledStreams | None = None
        self.side = torch.Stream(device, priority=priority)
        self._last_in_python: torch.Event | None = None
        self._device_works: deque[DeviceWork] = deque()
        self._kept: deque[tuple[torch.Event, object]] = deque()
        self._sweeping = threading.RLock()
        #: How many calls had ended before the Communicator last said that all is well, and when that was.
        self.confirmed = self._ended = 0
        self.confirmed_at = 0.0
        self._has_captured = False

    @property
    def _last(self) -> torch.Event | None:
        return (self.compiled and self.compiled.last_on_device()) or self._last_in_python

    def follow_last(self) -> None:
        """Make the current stream wait for the channel's earlier calls."""
        if (last := self._last) is not None:
            last.wait(torch.accelerator.current_stream(self.device))

    def watch(self, device_work: DeviceWork) -> None:
        """Release its tensors once it has ended."""
        self._device_works.append(device_work)

    @contextlib.contextmanager
    def on_caller_stream(self, records: Sequence[Record]) -> Iterator[None]:
        """Run a blocking call where it was made, behind the channel's earlier calls."""
        # To a library, the default stream is that of the thread's current device.
        with torch.accelerator.device_index(self.device.index):
            yield from self._in_order(records) if self.is_ordered else [None]

    def _in_order(self, records: Sequence[Record]) -> Iterator[None]:
        device_work = DeviceWork(self, records, None)
        if device_work.is_captured:  # it may wait only for what is in the same capture
            with _current(self.side):
                is_side_captured = devices.is_capturing(self.device)
            if is_side_captured:
                device_work.origin.wait_stream(self.side)
        else:
            self.follow_last()
        yield
        for record in records:
            record.is_awaited = True
        self._queued(device_work, device_work.origin)

    @contextlib.contextmanager
    def on_side_stream(self, device_work: DeviceWork, is_last: bool = True) -> Iterator[None]:
        """Run a call behind whatever its caller had queued, and behind the channel's earlier calls.

        :param is_last: Nothing more of it will be queued. Until then it must not seem to have ended.
        """
        with _current(self.side):
            self.side.wait_event(device_work.ready)
            if not device_work.is_captured:
                self.follow_last()
            yield
            if not self.is_ordered:
                self.side.synchronize()
            elif is_last:
                self._queued(device_work, self.side)

    def behind(self, device_works: Sequence[DeviceWork]) -> contextlib.AbstractContextManager[None]:
        """Make a stream current that waits for these operations, and for no later one."""
        devices.make_current(self.device)
        ends = [device_work.end for device_work in device_works if device_work.end is not None]
        # A worker may be putting the next receive on the side stream just now, and that may never end.
        is_last = not device_works[0].records[0].call.is_p2p and all(end is self._last for end in ends)
        stream = self.side if device_works[0].is_captured or is_last else torch.Stream(self.device)
        for end in ends:
            end.wait(stream)
        return _current(stream)

    def keep(self, objects: object) -> None:
        """Keep these alive until the current stream has run all that is queued on it."""
        if not devices.is_capturing(self.device):  # a graph keeps its memory itself
            self._kept.append((torch.accelerator.current_stream(self.device).record_event(), objects))

    def oldest(self) -> Record | None:
        """Forget the operations that have ended, and return the first that has not."""
        devices.make_current(self.device)
        compiled = self.compiled.sweep() if self.compiled else None
        with self._sweeping:
            while self._kept and self._kept[0][0].query():
                self._kept.popleft()
            while self._device_works and self._device_works[0].has_ended():
                ended = self._device_works.popleft()
                self.note_ended(ended.records)
                ended.release_tensors()
                # An aborted kernel leaves its stream just as a successful one does.
                if self._health.failure is None:
                    for record in ended.records:
                        record.finished = time.monotonic()
            own = self._device_works[0].records[0] if self._device_works else None
        return compiled if own is None or (compiled and compiled.seq < own.seq) else own

    def unfinished(self) -> list[Record]:
        self.oldest()
        own = [record for device_work in self._device_works.copy() for record in device_work.records]
        return own + (self.compiled.on_device() if self.compiled else [])

    def note_ended(self, records: Sequence[Record]) -> None:
        self._ended += any(record.is_owed for record in records)

    def count_ended(self) -> int:
        return self._ended + (self.compiled.count_ended() if self.compiled else 0)

    def is_in_doubt(self) -> bool:
        """Say whether a failure now could have spoilt a call. A graph's may be running at any time."""
        try:
            is_owing = any(record.is_owed for record in self.unfinished())
            return is_owing or self._has_captured or self.count_ended() != self.confirmed
        except RuntimeError:  # the device itself has failed
            return True

    def drain(self) -> None:
        """Block the host until every queued operation has ended."""
        devices.make_current(self.device)
        if (last := self._last) is not None:
            last.synchronize()
        self.oldest()

    def retire(self) -> None:
        """Wait for the side stream, so that no failure is left on it for an unrelated call to find."""
        devices.make_current(self.device)
        self.side.synchronize()
        for event, _ in self._kept.copy():
            event.synchronize()
        self.oldest()

    def end_within(self, seconds: float) -> bool:
        """Return whether all has ended. It only polls, so a failure on a caller's stream is left for them."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(Exception):  # a device in an error state may still be running the call
            while self.oldest() and time.monotonic() < deadline:
                time.sleep(0.001)
            if self.oldest() is None:
                self._last_in_python = None  # the collector might destroy it on a thread of device 0
                return True
        return False

    def _queued(self, device_work: DeviceWork, stream: torch.Stream) -> None:
        device_work.end = stream.record_event()
        if device_work.is_captured:  # no timeout applies, since nobody knows when it will be replayed
            self._has_captured = True
            for record in device_work.records:
                record.finished = time.monotonic()
        else:
            self._last_in_python = device_work.end
            if self.compiled:
                self.compiled.note_call_in_python()
            self.oldest()
            self.watch(device_work)


@contextlib.contextmanager
def _current(stream: torch.Stream) -> Iterator[None]:
    devices.make_current(stream.device)
    device_index = torch.accelerator.current_device_index()
    previous = torch.accelerator.current_stream(stream.device)
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(previous)
        if device_index != stream.device.index:
            torch.accelerator.set_device_index(device_index)
