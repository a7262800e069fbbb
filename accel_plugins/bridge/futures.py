"""Futures whose callbacks keep their group's order."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.futures import Future

from accel_plugins.bridge.callers import is_in_ddp_hook
from accel_plugins.engine.execution import callbacks
from accel_plugins.engine.execution.callbacks import Callback, Callbacks
from accel_plugins.engine.execution.operation import Operation
from accel_plugins.engine.supervision.health import Health, log, unraised
from accel_plugins.engine.transport.devices import make_current
from accel_plugins.support import torch_internals
from accel_plugins.support.synchronizing import has_streams

_backward_id = torch_internals.find("_C._current_graph_task_id")
_at_end_of_backward = torch_internals.find("autograd.Variable._execution_engine.queue_callback")


class OrderedFuture(Future):
    """The future of some operations, or of a callback that was attached to one.

    torch would run a callback on whichever thread completes the future, or on the caller's if it is late.
    This one gives it to the group's ``Callbacks`` instead.
    """

    def __init__(self, operations: Sequence[Operation], turns: Callbacks, devices: list[Any]) -> None:
        super().__init__(devices=devices)
        self._operations, self._turns, self._devices = operations, turns, devices
        self._device_works = [operation.device_work for operation in operations if operation.device_work]
        self._callback: Callback | None = None
        self._is_stacked = False

    @classmethod
    def of(cls, operations: Sequence[Operation], turns: Callbacks) -> OrderedFuture:
        devices = {operation.device_work.streams.device for operation in operations if operation.device_work}
        outputs = [output for operation in operations for output in operation.outputs]
        devices |= {output.device for output in outputs if not output.is_cpu and has_streams(output.device)}
        future = cls(operations, turns, list(devices))
        # An all_gather's value is its list on the CPU, as on gloo, and elsewhere one tensor, as on NCCL.
        future._is_stacked = (
            [each.records[0].call.name for each in operations] == ["all_gather"]
            and len({output.shape for output in outputs}) == 1
            and not outputs[0].is_cpu
        )
        if not future.done():
            for operation in operations:
                operation.when_done(lambda: turns.completer.submit(future.done))
        return future

    def done(self) -> bool:
        if self._callback is None and not super().done() and all(each.done for each in self._operations):
            self._complete()
        return super().done()

    def value(self) -> Any:
        self.done()
        return super().value()

    def wait(self) -> Any:
        """Wait in Python, where Ctrl-C is seen, and where a wait that can't end is found."""
        if self._callback is not None:
            self._turns.wait(self._callback)
        for operation in self._operations:
            operation.join()
            operation.note_wait()
            callbacks.note_wait(operation)
        self.done()
        return super().wait()

    def then(self, function: Callable[[Future], Any]) -> Future:
        child = OrderedFuture(self._operations, self._turns, self._devices)

        def run(error: BaseException | None) -> None:
            child._fail(error) if error is not None else self._pass_to(function, child)

        callback = child._callback = Callback(self._turns, self._operations, run, self._callback)
        self._turns.add(callback)
        if not callback.done and callbacks.current() is None and is_in_ddp_hook():
            callbacks.this_thread.hook_callback = callback
            wait_at_end_of_backward(child.wait)
        return child

    def add_done_callback(self, function: Callable[[Future], None]) -> None:
        def logging_errors(future: Future) -> None:
            try:
                function(future)
            except Exception:
                log.exception("a future's callback raised")

        self.then(logging_errors)

    def for_cpp(self) -> Future:
        """Return torch's own kind. DDP crashes on a future that was given an exception, not on such a one."""
        return super().then(lambda completed: completed.value())

    def _complete(self) -> None:
        try:
            if error := next(filter(None, (operation.error() for operation in self._operations)), None):
                self._fail(error)
                return
            # A future notes the current stream, and makes its users' streams wait for that.
            with (
                self._device_works[0].streams.behind(self._device_works)
                if self._device_works
                else contextlib.nullcontext()
            ):
                outputs = [output for operation in self._operations for output in operation.outputs]
                self.set_result([torch.stack(outputs)] if self._is_stacked else outputs)
        except RuntimeError as error:  # the device has failed, or another thread has completed this meanwhile
            self._fail(RuntimeError(str(error)))

    def _pass_to(self, function: Callable[[Future], Any], child: OrderedFuture) -> None:
        interruptions: list[BaseException] = []

        def call(_: object = None) -> None:
            try:
                child.set_result(function(self))
                for device_work in self._device_works[:1]:
                    # The callback's kernels are only queued, and what they read is in its closure.
                    device_work.streams.keep((function, self))
            except BaseException as error:
                child._fail(RuntimeError(f"a future's callback raised {type(error).__name__}: {error}"))
                interruptions.extend([] if isinstance(error, Exception) else [error])

        for device in self._devices:
            make_current(device)
        is_ready = self.done()
        # torch's method calls it at once, on a stream that waits for this future.
        super().add_done_callback(call) if self._devices else call()
        if is_ready and not Future.done(child):  # torch swallows a signal's exception at `call`'s start
            child._fail(RuntimeError("a future's callback was interrupted before it began"))
            interruptions.append(KeyboardInterrupt())
        if interruptions and threading.current_thread() is threading.main_thread():
            raise interruptions.pop()

    def _fail(self, error: BaseException) -> None:
        """As ``set_exception``, but each caller gets a copy, so that the future holds nobody's frames."""
        if not super().done():
            self._set_unwrap_func(functools.partial(_raise_copy, self._turns.health))
            with contextlib.suppress(RuntimeError):
                self.set_result(error)


class FinishedFuture(Future):
    """For a compiled call that had ended when it was asked for. Only a callback needs the ordered one."""

    def __init__(self, work: Any, outputs: list[torch.Tensor]) -> None:
        torch._C.Future.__init__(self, [])  # type: ignore[call-arg]
        self._work = work
        self.set_result(outputs)

    def wait(self) -> Any:
        return self._work.get_ordered_future().wait() if callbacks.current() else self.value()

    def then(self, function: Callable[[Future], Any]) -> Future:
        return self._work.get_ordered_future().then(function)

    def add_done_callback(self, function: Callable[[Future], None]) -> None:
        self._work.get_ordered_future().add_done_callback(function)


def wait_at_end_of_backward(wait: Callable[[], object]) -> None:
    """DDP waits for its futures in C++, where Ctrl-C is not seen. Have backward wait in Python first."""
    if _backward_id and _at_end_of_backward and _backward_id() != -1:
        _at_end_of_backward(wait)


def _raise_copy(health: Health, error: BaseException) -> None:
    health.note_report()
    raise unraised(error)


torch_internals.hide_from_dynamo(*vars(OrderedFuture).values(), *vars(FinishedFuture).values())
