"""Runs the functions that users attach to futures: one at a time, in the order of their operations."""

from __future__ import annotations

import heapq
import os
import threading
import time
from collections.abc import Callable, Sequence

from accel_plugins.engine.execution.operation import Operation, Stamps
from accel_plugins.engine.finalizers import CALLBACKS
from accel_plugins.engine.supervision.health import Health
from accel_plugins.engine.supervision.recorder import Recorder
from accel_plugins.engine.threads import CountedDict, Latch, Worker, first, start_daemon


class Callback(Latch):
    """One function that waits for its turn.

    :param function: Is given ``None``, or the error for which the user's function must be left out.
    :param after: The callback whose result it takes.
    """

    __slots__ = ("after", "function", "operations", "root", "seen", "stamp", "started", "thread", "turns")

    def __init__(
        self,
        turns: Callbacks,
        operations: Sequence[Operation],
        function: Callable[[BaseException | None], None],
        after: Callback | None,
    ) -> None:
        super().__init__()
        self.turns, self.operations, self.after = turns, operations, after
        self.function: Callable[[BaseException | None], None] | None = function
        #: The callback that the program attached, if this one was attached from inside it.
        self.root: Callback | None = current()
        self.stamp = Stamps.take()
        #: Every operation with a lower stamp is known to come before whatever this callback starts.
        self.seen = self.stamp
        self.thread: int | None = None
        self.started = 0.0

    def is_ready(self) -> bool:
        return all(operation.done for operation in self.operations)


class _ThisThread(threading.local):
    """The outermost callback that a thread is running, and the last that a DDP hook attached on it."""

    callback: Callback | None = None
    hook_callback: Callback | None = None


this_thread = _ThisThread()
#: The callbacks of all groups that have not ended, in the order in which they were attached.
unfinished = CountedDict()
#: For each thread that is inside one callback and waits for another, that other.
_awaited: dict[int, Callback] = {}
_lock = threading.RLock()


def current() -> Callback | None:
    return this_thread.callback


def note_wait(operation: Operation) -> None:
    if (callback := this_thread.callback) is not None:
        callback.seen = max(callback.seen, operation.stamp)


class Callbacks:
    """One group's callbacks. A message that is still pending holds back only those of later messages.

    They run on a thread of their own, so they may wait for any operation. One that is attached when its turn
    has come runs on the caller's thread, as torch's do.

    :param prepare: Is called on a thread before it takes up callbacks or futures.
    """

    def __init__(self, prepare: Callable[[], None], health: Health, recorder: Recorder) -> None:
        self.recorder = recorder
        #: Completes futures. It never waits for the callbacks, which may themselves wait for a future.
        self.completer = Worker("futures", prepare, health.fail_in_thread)
        self._worker = Worker(CALLBACKS, prepare, health.fail_in_thread)
        self._prepare, self.health = prepare, health
        #: Two heaps, of collectives' and of messages' callbacks, by the operation's stamp and then their own.
        self._queues: tuple[list[tuple[int, int, Callback]], ...] = ([], [])
        self._running: Callback | None = None

    def add(self, callback: Callback) -> None:
        operations = callback.operations
        queue = self._queues[bool(operations) and operations[0].records[0].call.is_p2p]
        is_in_program_order = not queue and all(operation.is_queued_at_once for operation in operations)
        for operation in operations if is_in_program_order else ():
            operation.join()
        with _lock:
            unfinished[callback] = None
            heapq.heappush(queue, (operations[0].stamp if operations else 0, callback.stamp, callback))
        if is_in_program_order and self._is_running_here():
            self._call(callback)
        elif not self._run_next(only=callback):
            for operation in operations:
                operation.when_done(self._wake)

    def wait(self, callback: Callback) -> None:
        """Block until a callback has run, or raise if that can never be."""
        if self.health.is_disowned and not callback.done:
            raise self.health.error()
        if current() is None:
            while not callback.done:
                callback.pause()
            return
        if self._is_running_here() and callback.root is current() and callback.thread is None:
            # The running callback attached this one and needs its result, so it is a part of that one.
            if callback.after is not None:
                self.wait(callback.after)
            for operation in callback.operations:
                operation.join()
            self._call(callback)
        try:
            _awaited[threading.get_ident()] = callback
            while not callback.done:
                self._refuse_circular_wait(callback)
                callback.pause(0.1)
        finally:
            _awaited.pop(threading.get_ident(), None)

    def expire(self, timeout: float) -> None:
        """Fail the group and the queued callbacks if one has kept them waiting for longer than this."""
        if (running := self._running) and time.monotonic() - running.started > timeout and any(self._queues):
            with _lock:
                stuck = [callback for queue in self._queues for *_, callback in queue if not callback.thread]
                for queue in self._queues:
                    queue.clear()
            if stuck:
                start_daemon("failure", lambda: self._give_up(stuck, timeout))

    def stop(self, timeout: float) -> None:
        """Run what is queued, and end the threads."""
        self.completer.stop(timeout)
        self._worker.stop(timeout)

    def _wake(self) -> None:
        self._worker.submit(self._run_all)

    def _run_all(self) -> None:
        while self._run_next():
            pass

    def _run_next(self, only: Callback | None = None) -> bool:
        """Run the callback whose turn has come, if there is one and no other is running."""
        has_turn = False
        try:
            with _lock:
                callback = None if self._running else self._next()
                if callback is None or only not in (None, callback):
                    return False
                callback.started, self._running, has_turn = time.monotonic(), callback, True
            self._call(callback)
            return True
        finally:
            if has_turn:
                self._running = None
                if only is not None and self._next():
                    self._wake()

    def _next(self) -> Callback | None:
        with _lock:
            for queue in self._queues:
                while queue and queue[0][2].thread is not None:
                    heapq.heappop(queue)
            collectives, messages = self._queues
            if messages and messages[0][2].is_ready() and not (collectives and collectives[0] < messages[0]):
                return messages[0][2]
            return collectives[0][2] if collectives and collectives[0][2].is_ready() else None

    def _call(self, callback: Callback, error: BaseException | None = None) -> None:
        outer, function = this_thread.callback, callback.function
        try:
            callback.thread = threading.get_ident()
            this_thread.callback = outer or callback
            self._next()  # takes it off its queue
            if function is not None:
                function(error)
        finally:
            this_thread.callback = outer
            callback.function = callback.after = callback.root = None
            callback.operations = ()
            callback.open()
            unfinished.pop(callback, None)

    def _is_running_here(self) -> bool:
        return (running := self._running) is not None and running.thread == threading.get_ident()

    def _refuse_circular_wait(self, callback: Callback | None) -> None:
        for _ in range(len(_awaited)):
            if callback is None or callback.done or (ahead := callback.turns._running) is None:
                return
            if ahead.thread == threading.get_ident():
                raise RuntimeError(
                    f"{self.health.label}: a callback waits for the result of another callback, which can "
                    "run only once the first has returned, since a group's callbacks run one at a time, in "
                    "order. Wait for the other operation's own future, or its Work, instead."
                )
            callback = _awaited.get(ahead.thread or 0)

    def _give_up(self, stuck: Sequence[Callback], timeout: float) -> None:
        what = (
            f"a future's callback has not returned after {timeout:g} s, and later ones can't run before it. "
            "It must not wait for them (raise the timeout if it only needs longer)"
        )
        self.health.fail(what, None, "TIMEOUT")
        self._prepare()
        for callback in stuck:
            self._call(callback, self.health.error())


def has_earlier_unfinished(callback: Callback | None) -> bool:
    """Say whether a call made now, in this callback or by the program, overtakes another callback."""
    oldest = first(unfinished)
    return oldest is not None and (callback is None or oldest.stamp < callback.stamp)


def _forget_the_parents() -> None:
    global _lock
    _lock = threading.RLock()
    unfinished.forget_parent()


os.register_at_fork(after_in_child=_forget_the_parents)
