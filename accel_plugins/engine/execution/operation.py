"""An operation that was started and that its caller may wait for later."""

from __future__ import annotations

import contextlib
import enum
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor
from torch.distributed import DistBackendError

from accel_plugins.api.communicator import Handle
from accel_plugins.engine.execution.pins import Pin, can_abandon, pinned
from accel_plugins.engine.execution.private_copy import PrivateCopy
from accel_plugins.engine.execution.streams import DeviceWork
from accel_plugins.engine.supervision.health import Health, unraised
from accel_plugins.engine.supervision.recorder import Record
from accel_plugins.engine.threads import Abandoned, Latch, call_with_timeout
from accel_plugins.engine.transport.declaration import Declaration

#: Starts an operation's work, and returns a handle unless that has ended. It holds the tensors.
Job = Callable[[], Handle | None]


class Stamps:
    """Numbers the process's operations and callbacks in the order in which they were started or attached."""

    #: The compiled path puts its own counter here.
    take: Callable[[], int] = itertools.count(1).__next__


class Owner(Protocol):
    """What an operation needs of its queue."""

    health: Health
    declaration: Declaration

    def quieten(self) -> None:
        """Once the group has been stopped, return when its Communicator no longer touches any tensor."""

    def refuse_reentry(self, what: object) -> None: ...
    def help(self, operation: Operation) -> None: ...


class Status(enum.Enum):
    """An operation only ever moves down this list."""

    QUEUED = enum.auto()
    RUNNING = enum.auto()
    ON_STREAM = enum.auto()
    DONE = enum.auto()
    FAILED = enum.auto()


_QUEUED, _RUNNING, _ON_STREAM, _DONE, _FAILED = Status


class Operation(Latch):
    """The latch opens when the host's part is over: in one of the last three statuses."""

    __slots__ = (
        "_listeners",
        "_outcomes",
        "device_work",
        "has_lost_output",
        "is_queued_at_once",
        "job",
        "native",
        "outputs",
        "owner",
        "pins",
        "records",
        "source",
        "stamp",
        "status",
    )

    def __init__(self, owner: Owner, records: Sequence[Record], outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.owner, self.records, self.outputs, self.stamp = owner, records, outputs, Stamps.take()
        self.job: Job | None = None
        #: Its job in the compiled queue, until it is done.
        self.native: Any = None
        self.status = _QUEUED
        self.device_work: DeviceWork | None = None
        self.pins: list[Pin | PrivateCopy] = []
        self.has_lost_output = False
        #: A stream-ordered library only queues it, so its callbacks need not wait for the data.
        self.is_queued_at_once = False
        #: For a receive, the rank that it came from.
        self.source: int | None = None
        self._outcomes: list[BaseException | None] = []
        self._listeners: list[Callable[[], None]] = []

    def lend(self, tensor: Tensor, reads: bool, writes: bool) -> Tensor:
        """Return what the job is to use for a tensor. Nothing reaches the tensor once this has ended."""
        alias, declaration = pinned(tensor, self, writes), self.owner.declaration
        if declaration.can_be_stopped or can_abandon(tensor):
            return alias
        # Before the tensor's pin, which it still needs when it is released.
        self.pins.insert(0, copy := PrivateCopy(alias, reads, writes, declaration.limits))
        return copy.values

    def start(self) -> Handle | None:
        """Run the job, unless the operation has been given up."""
        self.status = _RUNNING if self.status is _QUEUED else self.status
        for pin in self.pins:
            if isinstance(pin, PrivateCopy):
                pin.fill(self)
        return job() if (job := self.job) else None

    def finish(self, error: BaseException | None = None) -> None:
        """Wake the waiters and tell the listeners. The first outcome counts.

        It takes no lock, and a second call does whatever a Ctrl-C kept the first from doing.
        """
        owner, outcomes = self.owner, self._outcomes
        outcomes.append(None if error is None else unraised(error))
        is_on_stream = self.device_work is not None and self.device_work.end is not None
        self.status = _FAILED if outcomes[0] is not None else _ON_STREAM if is_on_stream else _DONE
        in_use = self.job, self.native, self.pins, self.outputs
        if not is_on_stream:
            self.release()
        elif self.device_work.is_captured:  # type: ignore[union-attr]
            self._unpin()  # nothing would tell when to
        if outcomes[0] is None and self.has_lost_output:
            outcomes[0] = DistBackendError(
                f"{owner.health.label}: the result of {self.records[0]} is lost, since its output's "
                "storage was resized while it ran. Wait for an operation before you resize its output."
            )
        if outcomes[0] is not None:
            self.status, self.outputs = _FAILED, ()
        elif not is_on_stream:
            for record in self.records:
                if not (record.is_awaited or record.finished):  # the first ends on its caller's stream
                    record.finished = time.monotonic()
        self.done, self.native = True, None
        del in_use  # only now, since a tensor's finalizer may wait for this operation
        self.open()
        if self._listeners:
            self._tell_listeners()

    def has_failed(self) -> bool:
        return self.status is _FAILED

    @property
    def is_abandoned(self) -> bool:
        """It has failed, and its Communicator may go on using its memory."""
        owner = self.owner
        return self.status is _FAILED and bool(owner.health.failure) and not owner.declaration.can_be_stopped

    def raise_error(self) -> None:
        if self.status is _FAILED:
            raise unraised(self._outcomes[0])  # type: ignore[arg-type]

    def release(self) -> None:
        """Let go of the inputs, and of every storage."""
        self.job = None
        if self.pins:
            self._unpin()
        if self.device_work is not None:
            self.device_work.release = None

    def error(self) -> BaseException | None:
        """Return a new exception if the operation has failed."""
        return unraised(error) if self.done and (error := self._outcomes[0]) is not None else None

    def when_done(self, listener: Callable[[], None]) -> None:
        """Have a function called by whichever thread finishes the operation. It must not block."""
        self._listeners.append(listener)
        if self.done:
            self._tell_listeners()

    def is_completed(self) -> bool:
        if self.status is _ON_STREAM and self.device_work and self.device_work.has_ended():
            return self.done
        return self.done and self.status is not _ON_STREAM

    def join(self, deadline: float | None = None) -> None:
        """Block until the operation is done, however it ends, or until the deadline."""
        if not self.done:
            if self.owner.health.is_disowned:
                raise self.owner.health.error()
            self.owner.refuse_reentry("a wait")
        try:
            if deadline is None:
                self.owner.help(self)
            while not self.done and (deadline is None or time.monotonic() < deadline):
                self.pause(1.0 if deadline is None else min(deadline - time.monotonic(), 1.0))
        except BaseException:
            self.note_interruption()
            raise

    def note_interruption(self) -> None:
        """A signal's exception has ended a wait."""
        # torch's blocking send and recv are a start and a wait, and must not happen after a Ctrl-C.
        if not self.done and self.records[0].call.is_p2p:
            self.owner.health.interrupt(self.records[0])
        if self.owner.health.failure is not None:
            self.owner.quieten()

    def wait(self, timeout: float | None = None) -> None:
        """Return when the result can be used on the current stream, or raise the operation's error.

        Running out of ``timeout`` raises too, but leaves the operation running and the group usable.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        if not self.done:
            self.join(deadline)
        if not self.done:
            raise self._expired(timeout)
        self.raise_error()
        if self.status is _ON_STREAM and (device_work := self.device_work):
            if deadline is not None and not device_work.has_ended():
                with contextlib.suppress(Abandoned):
                    call_with_timeout("wait", device_work.synchronize, max(deadline - time.monotonic(), 0))
                if not device_work.has_ended():
                    raise self._expired(timeout)
            if self.owner.health.failure is not None and not self._is_known_good(device_work):
                raise self.owner.health.error(self.records[0])
            device_work.order_caller()
            self.note_wait()

    def note_wait(self) -> None:
        """The program has waited for it, though it may still be on its stream."""
        for record in self.records:
            was_owed, record.is_awaited = record.is_owed, True
            if self.device_work is not None and record.finished and not was_owed:
                self.device_work.streams.note_ended([record])
        for pin in self.pins:
            pin.allow_resizing()

    def _is_known_good(self, device_work: DeviceWork) -> bool:
        """A failed kernel leaves its stream too. Of any but a receive, the group answers for that."""
        record, health = self.records[0], self.owner.health
        is_unconfirmed = record.finished > device_work.streams.confirmed_at and health.kind != "SUCCESS"
        return bool(record.finished) and (record.is_owed or health.is_reported or not is_unconfirmed)

    def _unpin(self) -> None:
        for pin in self.pins:
            try:
                pin.release(self)
            except RuntimeError as error:  # the device has failed, or there is no memory for a copy
                self.status, self._outcomes[0] = (
                    _FAILED,
                    DistBackendError(f"{self.owner.health.label}: {self.records[0]} failed with {error!r}"),
                )
        self.pins = []

    def _tell_listeners(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._listeners.pop(0)()

    def _expired(self, timeout: float | None) -> DistBackendError:
        record, health = self.records[0], self.owner.health
        return DistBackendError(
            f"{health.label}: wait() timed out after {timeout:g} s on {record}."
            f"{health.absentees(record)} It is still running, and may be waited for again."
        )
