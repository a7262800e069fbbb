"""What a group's two channels have in common: checks of tensors, streams, and their end."""

from __future__ import annotations

import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from accel_plugins.api.plugin import Plugin
from accel_plugins.engine import switches
from accel_plugins.engine.call import Call
from accel_plugins.engine.execution.compiled_queue import CompiledQueue
from accel_plugins.engine.execution.operation import Operation
from accel_plugins.engine.execution.streams import Streams
from accel_plugins.engine.execution.work_queue import WorkQueue
from accel_plugins.engine.supervision.recorder import Record, Recorder
from accel_plugins.engine.supervision.tracing import Tracer
from accel_plugins.engine.threads import Abandoned, call_with_timeout
from accel_plugins.engine.transport import devices
from accel_plugins.engine.transport.tensors import has_storage
from accel_plugins.engine.transport.transport import Transport
from accel_plugins.support.synchronizing import has_streams

#: The smallest and the largest unit that a compiled program serves, and it, or ``None`` if only Python can.
Compiled = tuple[int, int, Any]
#: The most that the compiled path copies for a Communicator that can't abort.
PRIVATE_BYTES = 256 << 10
#: A channel's plans have at most this many tensors and steps in all, each of which takes up to 1 KiB. A plan
#: itself counts as several.
_MOST_WEIGHT, _WEIGHT_OF_PLAN = 16384, 8
#: How long an aborted call gets to return. One that nothing can abort gets the second.
GRACE_SECONDS, _HOPELESS_SECONDS = 5.0, 0.2
_warned_of_host: set[str] = set()


class Channel:
    """One kind of a group's calls, with its own Communicator, so that it never waits for the other kind.

    Of its ``transports``, the one that it mainly uses comes first.
    """

    _stream_priority: int
    #: The ranks compare its calls after these have been queued.
    compares_later: bool
    kind: Literal["collectives", "p2p"]
    #: The group sets these. The first takes a call's device as this rank's, unless it has one. The second, on
    #: a channel that starts without its transports, returns once they are attached.
    settle_device: Callable[[torch.device | None], None]
    connect: Callable[[], None]

    def __init__(self, queue: WorkQueue, recorder: Recorder, tracer: Tracer, timeout: float) -> None:
        self.queue, self.health, self.declaration = queue, queue.health, queue.declaration
        self.recorder, self.tracer, self.timeout = recorder, tracer, timeout
        self.transports: list[Transport] = []
        self._capabilities = self.declaration.capabilities
        self._plans: dict[Any, Any] = {}
        self._weight = 0
        self.connecting = threading.Lock()
        self._streams: dict[tuple[torch.device, bool], Streams | None] = {}
        queue.wait_for_abort = self._wait_for_abort

    def attach(self, transports: list[Transport]) -> None:
        queue = self.queue
        for transport in transports:
            transport.current = lambda: queue.current
        self.transports = transports

    def connect_now(self) -> None:
        """Connect outside any call, on a thread that the group's timeout abandons."""
        try:
            call_with_timeout("connect", self.connect, self.timeout + 1)  # its own error names the absent
        except Abandoned:
            self.health.fail(f"connecting timed out after {self.timeout:g} s", None, "TIMEOUT")
        except BaseException as error:
            raise self.health.fail_with(error, None)  # noqa: B904 (the cause is the group's first)
        if self.health.failure is not None:
            raise self.health.error()

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        if isinstance(self.queue, CompiledQueue):
            self.queue.native.set_timeout(seconds)

    def running(self) -> list[Record]:
        """Return the operations whose time is running."""
        return [*filter(None, (streams.oldest() for streams in self._all_streams())), *self.queue.running()]

    def is_blocked(self) -> bool:
        """Say whether a call has not returned, or a stream waits for one."""
        return self.queue.is_blocked() or self.is_on_stream()

    def is_on_stream(self) -> bool:
        """Note which calls have left their streams, and say whether any has not."""
        return any([streams.oldest() for streams in self._all_streams()])  # noqa: C419 (each must be asked)

    def owes_results(self) -> bool:
        """Say whether a stream-ordered library has yet to finish a call that the program takes for made."""
        if not self._capabilities.stream_ordered:
            return False
        pending = [record for each in self.queue.unfinished() for record in each.records]
        queued = [record for streams in self.ordered_streams() for record in streams.unfinished()]
        return any(record.is_owed for record in (*pending, *queued))

    def ordered_streams(self) -> list[Streams]:
        """Return those on which the library's calls are queued."""
        keyed = list(self._streams.items())
        return [each for (_, to_self), each in keyed if each and each.is_ordered and not to_self]

    def check(self, plugin: Plugin) -> None:
        """Ask that plugin's Communicators for errors. A call that ended on its stream is good only then."""
        now, ended = (
            time.monotonic(),
            [(streams, streams.count_ended()) for streams in self.ordered_streams()],
        )
        for transport in self.transports:
            if transport.declaration.plugin is plugin:
                transport.check()
        if plugin is self.declaration.plugin and self.health.failure is None:
            for streams, count in ended:
                streams.confirmed, streams.confirmed_at = count, now

    def fail_pending(self) -> None:
        try:
            self.queue.devices.make_current()  # the operations' events may be dropped here
        finally:
            self.queue.fail_pending()

    def wait_for(self, operations: Iterable[Operation], patience: float) -> None:
        """Block the host until these operations and all that is on the device have ended, or have failed."""
        deadline = time.monotonic() + patience
        with contextlib.suppress(RuntimeError):  # a signal handler can't wait for the call beneath it
            for operation in operations:
                operation.join(deadline)
        if self.health.failure is None:
            busy = [streams for streams in self._all_streams() if streams.oldest()]
            _wait_for_device([streams.drain for streams in busy], min(patience, self.timeout))

    def stop(self) -> list[Transport]:
        """End the threads of a group that has stopped. Return the transports that no call is still using."""
        patience = GRACE_SECONDS if self._capabilities.abort else _HOPELESS_SECONDS
        timeout = patience if self.is_blocked() else GRACE_SECONDS
        is_free = self.queue.close(timeout)
        # Until an aborted call has left its stream it may use its tensors, and its Communicator.
        _wait_for_device([streams.retire for streams in self._all_streams()], patience)
        is_free &= all(streams.end_within(patience) for streams in self._all_streams())
        transports, self.transports, self._plans = self.transports, [], {}
        self.connect = lambda: None
        return transports if is_free else []

    def streams(self, device: torch.device, to_self: bool = False) -> Streams | None:
        """Messages to self have a stream of their own, where no peer can hold them up."""
        if (key := (device, to_self)) not in self._streams:
            if device != self.declaration.device and device not in self.queue.devices.others:
                self.queue.devices.others.append(device)
            is_ordered = to_self or (self._capabilities.stream_ordered and device == self.declaration.device)
            self._streams[key] = (
                Streams(device, is_ordered, self.health, self._stream_priority)
                if has_streams(device)
                else None
            )
        return self._streams[key]

    def _wait_for_abort(self) -> None:
        for transport in self.transports:
            transport.wait_for_abort(GRACE_SECONDS)

    def _all_streams(self) -> list[Streams]:
        return [streams for streams in list(self._streams.values()) if streams is not None]

    def _remember(self, key: Any, plan: Any, weight: int = 0) -> None:
        self._weight += _WEIGHT_OF_PLAN + weight
        if self._weight > _MOST_WEIGHT:
            self._plans.clear()
            self._weight = _WEIGHT_OF_PLAN + weight
        self._plans[key] = plan

    def refusal(self, name: str, error: Exception) -> Exception:
        return type(error)(f"{self.health.label}: {name}: {error}.")

    def _refuse_capture(self, call: Call, device: torch.device) -> None:
        if devices.is_capturing(device):
            raise RuntimeError(
                f"{self.health.label}: {call} can't be captured into a graph, since the host takes part "
                "in it. Make the call outside the capture. `accel-plugins explain` shows its route."
            )

    def _check_memory(self, name: str, tensor: Tensor, is_written: bool) -> None:
        """Check a tensor that isn't plainly dense and inside its storage."""
        steps = list(zip(tensor.stride(), tensor.shape, strict=True))
        last = int(tensor.storage_offset()) + sum(stride * (length - 1) for stride, length in steps)
        end = (last + 1) * tensor.itemsize
        if tensor.numel() and has_storage(tensor) and end > tensor.untyped_storage().nbytes():
            problem = (
                "the tensor's storage has been freed or shrunk, as by resize_(0). Allocate it again first"
            )
            raise self.refusal(name, ValueError(problem))
        if is_written and any(stride == 0 and length > 1 for stride, length in steps):
            problem = "the output tensor is expanded, so its elements share memory. Pass a clone() of it"
            raise self.refusal(name, ValueError(problem))

    def _permit_derived(self, what: str, through_host: bool) -> None:
        if switches.forbids_deriving():
            raise DistBackendError(
                f"{what} is not native to this backend, and ACCEL_PLUGINS_NATIVE_ONLY forbids deriving it. "
                "Implement and declare it, or unset the variable."
            )
        if through_host and (backend := self.recorder.backend) not in _warned_of_host:
            _warned_of_host.add(backend)
            warnings.warn(
                f"backend {backend!r} can't do {what} itself, so that and anything else that it lacks goes "
                "through host memory, which is slow.",
                stacklevel=2,
            )


def is_plain(tensor: Tensor) -> bool:
    """Say quickly whether a tensor is dense, and lies inside its storage."""
    offset = tensor.storage_offset()
    end = tensor.nbytes + offset * tensor.itemsize if offset else tensor.nbytes
    return has_storage(tensor) and end <= tensor.untyped_storage().nbytes() and tensor.is_contiguous()  # type: ignore[return-value]


def _wait_for_device(waits: Iterable[Callable[[], None]], patience: float) -> None:
    for wait in waits:
        with contextlib.suppress(Exception):  # the watchdog reports what went wrong
            call_with_timeout("drain", wait, patience)
