"""The ``WorkQueue`` of the compiled path. ``csrc/work_queue.h`` runs the jobs, and calls this for the rest.

A planned call that goes well makes no Python object. One that fails, or whose Work is asked for more than a
wait, is given the ``Operation`` that it would have had.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor

from accel_plugins.api.communicator import CompiledCalls, Handle, Message
from accel_plugins.api.plugin import Plugin
from accel_plugins.engine.execution import callbacks
from accel_plugins.engine.execution.lowering import Program
from accel_plugins.engine.execution.operation import Operation, Stamps
from accel_plugins.engine.execution.pins import pinned
from accel_plugins.engine.execution.streams import DeviceWork, Streams
from accel_plugins.engine.execution.work_queue import MAX_BACKLOG, WorkQueue
from accel_plugins.engine.supervision import tracing
from accel_plugins.engine.supervision.health import unraised
from accel_plugins.engine.supervision.recorder import History, Record
from accel_plugins.engine.transport import devices
from accel_plugins.engine.transport.transport import Transport, poll
from accel_plugins.loading import compiler
from accel_plugins.support import torch_internals

_HELP_SECONDS = 0.05
_loading = threading.Lock()


def compiled_module(plugin: Plugin) -> ModuleType | None:
    """Return the engine's C++, if the plugin is to take the compiled path. This may build it."""
    libraries = [build.optional() for build in compiler.builds_for(plugin)]
    if not (libraries and all(libraries)):
        return None
    with _loading:
        return _load(libraries[-1])


@functools.cache
def _load(library: Path) -> ModuleType:
    module = compiler.load_module(library)
    module.Record.is_owed, module.Record.__str__ = Record.is_owed, Record.__str__
    module.start_stamps(Stamps.take() + 1000)  # other threads may take a few more before the next line
    Stamps.take, tracing.Tracer.ParamComms = module.next_stamp, module.ParamComms
    return module


class _AdoptedWork(DeviceWork):
    """Takes over one of C++'s, which serves as its event."""

    __slots__ = ()

    def __init__(self, streams: Streams, operation: Operation, device_work: Any) -> None:
        self.streams, self.records, self.release = streams, operation.records, operation.release
        self.origin, self.is_captured, self.end = device_work.origin, False, device_work


class CompiledQueue(WorkQueue):
    """Takes planned calls from the ``PlanCache``, and any other as a job whose one step is in Python."""

    def __init__(self, module: ModuleType, history: History, timeout: float, *parts: Any) -> None:
        super().__init__(*parts)
        self._module = module
        self.native = native = module.WorkQueue(
            history, callbacks.unfinished.size, self.is_concurrent, self._nap_seconds, MAX_BACKLOG
        )
        native.set_timeout(timeout)
        self._transport: Transport | None = None
        self._streams: Streams | None = None

    current = property(lambda self: self.native.current())  # type: ignore[assignment]
    thread_inside = property(lambda self: self.native.thread_inside() or None)  # type: ignore[assignment]

    def compile(self, program: Program, transport: Transport, streams: Streams | None) -> Any:
        with self.health.lock:
            if self.health.failure is not None:
                return None
            self._transport = transport
            if streams is not None and self._streams is None:
                takes_async = streams.is_ordered and devices.can_record_stream(streams.side)
                self.native.use_streams(streams.side, streams.is_ordered, takes_async)
                self._streams, streams.compiled = streams, self.native
        return self._module.Program(self.native, self, program)

    def help(self, operation: Operation) -> None:
        while (job := operation.native) and self.native.help(job, _HELP_SECONDS) and not job.is_done():
            pass

    def backlog(self) -> int:
        return self.native.backlog()

    def unfinished(self) -> list[Operation]:
        return [*map(self.native.adopt, self.native.unfinished())]

    def running(self) -> list[Record]:
        return self.native.running()

    def stop(self) -> None:
        self.native.stop()

    def close(self, timeout: float) -> bool:
        if is_free := super().close(timeout):
            jobs, transport, self._transport = self.native.clear(), self._transport, None
            if transport is not None:
                transport.after_close = [self.devices.make_current, *(job.release for job in jobs)]
        return is_free

    def _add(self, operation: Operation, here: bool) -> None:
        may_block = not (self.is_concurrent and self._capabilities.abort)
        self.native.add(self, operation, operation.records[0], here, may_block)

    def _fail_all(self) -> None:
        self.native.fail_pending()

    def _wait_until_quiet(self, timeout: float) -> bool:
        return self.native.wait_until_quiet(timeout)

    # The steps that C++ leaves to Python. They pass through here so that Dynamo leaves them alone.

    def start(self, operation: Operation) -> Handle | None:
        return super().start(operation)

    def transfer(
        self, function: Callable[..., Any], sends: list[Message], recvs: list[Message]
    ) -> Handle | None:
        return function(sends, recvs)

    def compute(self, function: Callable[..., Any], arguments: Sequence[Tensor | bytes | None]) -> Any:
        return function(*arguments)

    def poll(self, handle: Handle, timeout: float) -> bool:
        return poll(handle, timeout)

    def judge(self, job: Any) -> bool:
        """Some header is not what the job expected. Return whether it is to go on, or raise."""
        judge, headers, tensors = job.dispute()
        return judge(job.records(), headers, tensors)

    def stream(self) -> int:
        """Return the Communicator's handle for the current stream."""
        stream = self._calls.stream
        return (stream and stream()) or 0

    def follow_python(self) -> None:
        assert self._streams is not None
        self._streams.follow_last()

    # What else C++ calls.

    def start_server(self) -> None:
        self._worker.submit(self.native.serve)

    def operation_for(self, job: Any) -> Operation:
        operation = Operation(self, records := job.records(), job.outputs)
        operation.stamp, operation.native = job.stamp, job
        if job.outputs:
            operation.source = [record.call.peer for record in records if record.call.outputs][-1]
        if job.device_work and job.has_succeeded() and (streams := self._streams):
            operation.device_work = _AdoptedWork(streams, operation, job.device_work)
            operation.is_queued_at_once = True
            if not job.check_for_lost_output() and self.health.failure is None:
                for output in operation.outputs:
                    pinned(output, operation, writes=True)
                streams.watch(operation.device_work)
            else:
                operation.release()
        return operation

    def report(self, job: Any) -> None:
        """Finish the operation of a job that has ended."""
        operation, has_succeeded, has_lost_output, error = job.outcome()
        operation.has_lost_output |= has_lost_output
        if not (has_succeeded or error or has_lost_output):
            error = self.health.error(operation.records[0])
        if not has_succeeded:
            job.forget_outputs()
        operation.finish(error)

    def fail(self, job: Any, error: Exception | None) -> None:
        """A step has raised this error, or else C has given a status that means failure."""
        job.set_error(unraised(self._error_for(error or self._calls.error(job.status), job.records()[0])))
        if job.is_on_caller:
            self.health.note_report()

    def abandon(self, job: Any, error: BaseException | None) -> None:
        """Raise for a call that is left half way: by a signal's exception, or since the group has stopped."""
        record = job.records()[0]
        try:
            if error is not None:
                raise self.health.fail_with(error, record)
            self.health.interrupt(record)  # returns once the thread that stops the group has aborted it
            raise self.health.error(record)
        finally:
            del error
            self.health.note_report()
            self.quieten()

    def interrupt(self, job: Any) -> None:
        self.health.interrupt(job.records()[0])

    def note_interruption(self, job: Any) -> None:
        self.native.adopt(job).note_interruption()

    @property
    def _calls(self) -> CompiledCalls:
        assert self._transport is not None and self._transport.compiled_calls is not None
        return self._transport.compiled_calls


torch_internals.hide_from_dynamo(*vars(CompiledQueue).values())
