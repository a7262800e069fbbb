"""The compiled path's executor. ``csrc/work_queue.h`` runs the calls, and brings here all that is unusual.

A call that goes well makes no Python object. One that fails, or whose Work is asked for more than a wait, is
given the ``Operation`` and the ``Record`` that it would have had, and from then on the engine's rules apply.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, cast

from torch import Tensor

from accel_plugins.api.plugin import Plugin
from accel_plugins.engine.call import Call
from accel_plugins.engine.execution import callbacks
from accel_plugins.engine.execution.executor import Executor
from accel_plugins.engine.execution.launches import launch_order
from accel_plugins.engine.execution.lowering import Lowered
from accel_plugins.engine.execution.operation import Operation, Stamps
from accel_plugins.engine.execution.pins import pinned
from accel_plugins.engine.execution.streams import DeviceWork, Streams
from accel_plugins.engine.supervision.health import unraised
from accel_plugins.engine.supervision.recorder import History, Record
from accel_plugins.engine.threads import Worker
from accel_plugins.engine.transport import devices
from accel_plugins.engine.transport.transport import Transport
from accel_plugins.loading import compiler

#: Is given the record, the ranks' headers and the tensors. Returns whether the compiled route is to run.
#: Otherwise it has run another, or it raises.
Judge = Callable[[Record, bytes, Sequence[Tensor]], bool]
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
    module.start_stamps(Stamps.take() + 1000)  # other threads may take a few more before the next line
    Stamps.take = module.next_stamp
    return module


class Planned(NamedTuple):
    """What a program keeps of its plan. It refers to no Communicator, which it may outlive."""

    call: Call
    route: str


class CompiledRecord(Record):
    """Reads a call's times from C++, which alone writes them."""

    __slots__ = ("_entry",)

    def __init__(self, entry: Any) -> None:
        (call, self.route), tag, self.seq, self.timeout, self.created = entry.read()
        self.call, self._entry = replace(call, tag=tag) if tag != call.tag else call, entry

    is_awaited = property(lambda self: self._entry.is_awaited, lambda self, value: self._entry.note_wait())  # type: ignore[assignment]
    started = property(lambda self: self._entry.times()[0], lambda self, time: None)  # type: ignore[assignment]
    finished = property(lambda self: self._entry.times()[1], lambda self, time: None)  # type: ignore[assignment]

    def frozen(self) -> Record:
        """Return a copy that keeps nothing of C++ alive."""
        record = Record(self.call, self.route, self.seq, self.timeout)
        record.created, (record.started, record.finished) = self.created, self._entry.times()
        return record


class _CompiledDeviceWork(DeviceWork):
    """Takes over one of C++'s, which serves as its event."""

    __slots__ = ()

    def __init__(self, streams: Streams, operation: Operation, device_work: Any) -> None:
        self.streams, self.records, self.release = streams, operation.records, operation.release
        self.origin, self.is_captured, self.end = device_work.origin, False, device_work


class _CompiledStreams:
    """What ``Streams`` needs of a queue."""

    def __init__(self, native: Any) -> None:
        self.last, self.note_call_in_python = native.last_on_device, native.note_call_in_python
        self._sweep, self._unfinished, self.count_ended = native.sweep, native.on_device, native.count_ended

    def unfinished(self) -> list[Record]:
        return [*map(CompiledRecord, self._unfinished())]

    def oldest(self) -> Record | None:
        return CompiledRecord(entry) if (entry := self._sweep()) else None


class WorkQueue:
    """Takes a channel's planned calls for as long as its executor has none pending.

    :param judge: For a channel whose ranks compare their calls.
    """

    def __init__(
        self,
        module: ModuleType,
        executor: Executor,
        transport: Transport,
        history: History,
        judge: Judge | None,
    ) -> None:
        calls = transport.compiled_calls
        assert calls is not None
        self.executor, self.health, self.declaration = executor, executor.health, executor.declaration
        self._module, self._history, self._judge = module, history, judge
        self._transport: Transport | None = transport
        self._worker = Worker("compiled calls", executor.devices.make_current, self.health.fail_in_thread)
        self._taking_streams = threading.Lock()
        #: A weak reference, since a cycle through C++ would never be collected.
        self._streams: Callable[[], Streams | None] = lambda: None
        launches = launch_order(executor.declaration)
        self.native = module.WorkQueue(
            self,
            calls.address,
            executor.pending,
            launches.queued if launches else {},
            callbacks.unfinished,
            is_concurrent=executor.is_concurrent,
            may_block=calls.may_block,
            only_on_caller=bool(launches) or not transport.is_on_host,
            names_streams=calls.stream is not None,
            has_fixed_streams=calls.has_fixed_streams,
            history_length=history.length,
            history_weight=history.most_weight,
            nap_seconds=executor.nap_seconds,
        )
        native = self.native
        history.share(
            native.add_to_count, lambda: [CompiledRecord(each).frozen() for each in native.history()]
        )

    def program(
        self,
        planned: Planned,
        lowered: Lowered,
        streams: Streams | None,
        make_work: Callable[[Operation], object],
    ) -> Any:
        if streams is not None:
            self._use_streams(streams)
        return self._module.Program(self.native, planned, planned.call.weight, *lowered, make_work)

    def running(self) -> list[Record]:
        native = self.native
        return [CompiledRecord(job.entries()[0]) for job in native.running()] if native else []

    def unfinished(self) -> list[Operation]:
        native = self.native
        return [*map(native.adopt, native.unfinished())] if native else []

    def stop(self, timeout: float) -> bool:
        """End the queue once its executor has stopped. Return whether no call is still running."""
        native = self.native
        is_free = native.wait_until_quiet(timeout)
        self._worker.stop(timeout if is_free else 0)
        self._history.stop_sharing()
        assert self._transport is not None
        self._transport.after_close = [job.release for job in native.clear()]
        self.native = None
        if is_free:
            self._transport = self._judge = None
        return is_free

    def _use_streams(self, streams: Streams) -> None:
        with self._taking_streams:
            if self._streams() is None:
                takes_async = streams.is_ordered and devices.can_record_stream(streams.side)
                self.native.use_streams(streams.side, streams.is_ordered, takes_async)
                self._streams, streams.compiled = weakref.ref(streams), _CompiledStreams(self.native)

    # What an Operation needs of its owner.

    def quieten(self) -> None:
        self.executor.quieten()

    def refuse_reentry(self, what: object) -> None:
        self.executor.refuse_reentry(what)

    def help(self, operation: Operation) -> None:
        native, job = self.native, cast(Any, operation.handle)
        while native and job and not job.is_done() and native.help(job, _HELP_SECONDS):
            pass

    # What C++ calls.

    def start_server(self) -> None:
        if native := self.native:
            self._worker.submit(native.serve)

    def operation_for(self, job: Any) -> Operation:
        records = [*map(CompiledRecord, job.entries())]
        operation = Operation(self, records, job.outputs)
        operation.stamp, operation.handle = job.stamp, job
        sources = [record.call.peer for record in records if record.call.outputs]
        operation.source = sources[-1] if sources else None
        if job.device_work and job.has_succeeded() and (streams := self._streams()):
            operation.device_work = _CompiledDeviceWork(streams, operation, job.device_work)
            operation.is_queued_at_once, operation.handle = True, None
            if not job.check_for_lost_output() and self.health.failure is None:
                for output in operation.outputs:
                    pinned(output, operation, writes=True)
                streams.watch(operation.device_work)
            else:
                operation.release()
        return operation

    def report(self, job: Any) -> None:
        """Finish the operation of a job that has ended."""
        operation, has_succeeded, error = job.outcome()
        operation.has_lost_output = job.has_lost_output
        if not (has_succeeded or error or job.has_lost_output):
            error = self.health.error(operation.records[0])
        if not has_succeeded:
            job.forget_outputs()
        operation.finish(error)

    def prepare(self, job: Any, follows_python: bool) -> int:
        """Return the Communicator's handle for the current stream, which is the job's."""
        assert self._transport is not None and self._transport.compiled_calls is not None
        try:
            if follows_python and (streams := self._streams()):
                streams.follow_last()
            return (stream() or 0) if (stream := self._transport.compiled_calls.stream) else 0
        except Exception as error:
            self.health.fail_with(error, CompiledRecord(job.entries()[0]))
            return 0

    def fail(self, job: Any, problem: str) -> None:
        assert self._transport is not None and self._transport.compiled_calls is not None
        error = RuntimeError(problem) if problem else self._transport.compiled_calls.error(job.status)
        job.set_error(unraised(self.health.fail_with(error, CompiledRecord(job.entries()[0]))))
        if job.is_on_caller:
            self.health.note_report()

    def settle_dispute(self, job: Any) -> bool:
        """The ranks' headers are not the ones that they last agreed on."""
        assert self._judge is not None
        record = CompiledRecord(job.entries()[0])
        try:
            return self._judge(record, job.headers(), job.tensors())
        except Exception as error:
            job.set_error(unraised(error))
            return False

    def abandon(self, job: Any, error: BaseException | None = None) -> None:
        """Raise for a call that is left half way: by a signal's exception, or since the group has stopped."""
        record = CompiledRecord(job.entries()[0])
        try:
            if error is not None:
                raise self.health.fail_with(error, record)
            self.health.interrupt(record)  # returns once the thread that stops the group has aborted it
            raise self.health.error(record)
        finally:
            del error
            self.health.note_report()
            self.quieten()

    def note_interruption(self, job: Any) -> None:
        if native := self.native:
            native.adopt(job).note_interruption()
