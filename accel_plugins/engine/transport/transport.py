"""The engine's hold on one Communicator."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel_plugins.api.communicator import (
    CallInfo,
    CompiledCalls,
    GroupInfo,
    Handle,
    Message,
    speaks_for,
    wants,
)
from accel_plugins.engine.supervision.health import Health, log
from accel_plugins.engine.supervision.recorder import Record
from accel_plugins.engine.threads import Abandoned, call_with_timeout, start_daemon
from accel_plugins.engine.transport import devices
from accel_plugins.engine.transport.buffers import Holds, Pool
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.engine.transport.fit import Epilogue, Fit, Role, roles, run_all
from accel_plugins.engine.transport.tensors import flat_view
from accel_plugins.support.synchronizing import has_streams

_POLL_SECONDS = 0.05
_CLOSE_SECONDS = 10
_SENT, _RECEIVED = Role(1, True, False), Role(1, False, True)


class Transport:
    """Makes a Communicator, calls it with tensors that it accepts, waits for its handles, and ends it."""

    def __init__(self, declaration: Declaration, info: GroupInfo, health: Health) -> None:
        self.declaration, self.capabilities = declaration, declaration.capabilities
        self.device, self._health = declaration.device, health
        self.is_on_host = self.device.type == "cpu"
        #: Returns the operation that the Communicator is being called for. Its channel sets this.
        self.current: Callable[[], Record | None] = lambda: None
        self._store = info.store  # C++ doesn't keep one alive that is written in Python
        self.communicator = declaration.communicator_class(info)
        self._drains_stream = has_streams(self.device) and not self.capabilities.stream_ordered
        self._pool = Pool(self.communicator, self.device, self._drains_stream)
        self._holds = Holds(self.communicator, self.device, self.capabilities.stream_ordered)
        self._wants_call: dict[str, bool] = {}
        #: The Communicator's own, for tensors of a dtype that ``carrier_of`` gives.
        self.transfer: Any = self._starter("transfer") if declaration.supports("transfer") else None
        #: For ``transfer``, by dtype.
        self._fit = functools.cache(functools.partial(_fit_for_transfer, declaration))
        self._checking = threading.Lock()
        self._is_closing = False
        self._aborting: threading.Thread | None = None
        self._abort_time = 0.0
        #: The global ranks that the Communicator had seen die when it was aborted.
        self.dead_ranks: list[int] = []
        #: Lets go of the memory of compiled calls that never ended.
        self.after_close: Epilogue = []

    @functools.cached_property
    def compiled_calls(self) -> CompiledCalls | None:
        """The Communicator's, unless the engine's Python has to take part in each of its calls."""
        capabilities = self.capabilities
        if capabilities.acquires or self.declaration.plugin.compiled_sources is None:
            return None
        if capabilities.stream_ordered and not has_streams(self.device):
            return None
        return self.communicator.compiled_calls()

    def compiled_code(self, method: str, dtype: torch.dtype, op: str | None) -> int | None:
        if self.compiled_calls is None or not speaks_for(type(self.communicator), "compiled_calls", method):
            return None
        return self.compiled_calls.code(method, dtype, op)

    def collective(self, op: str, fit: Fit | None, factor: float | None = None) -> Callable[..., None]:
        """Return a function that takes what the Communicator's ``op`` takes, and runs it to its end."""
        start = self._starter(op, factor)

        def run(*arguments: Any) -> None:
            if (handle := start(*arguments)) is not None:
                self.finish(handle)

        if fit is None or fit.is_direct:
            return run
        return self._with_counts(run, fit) if op == "all_to_all_v" else self._in_pieces(op, run, fit)

    def exchange(self, sends: Sequence[Message], recvs: Sequence[Message]) -> None:
        """Carry out one batch of sends and receives."""
        if not (sends or recvs):
            return
        epilogue: Epilogue = []
        if (handle := self.start_exchange(sends, recvs, epilogue)) is not None:
            self.finish(handle)
        run_all(epilogue)

    def overlapped_exchange(self, sends: Sequence[Message], recvs: Sequence[Message]) -> Callable[[], None]:
        """Start one batch, and return what finishes it. Without ``independent_p2p`` it ends at once."""
        if not self.capabilities.independent_p2p:
            self.exchange(sends, recvs)
            return lambda: None
        epilogue: Epilogue = []
        handle = self.start_exchange(sends, recvs, epilogue)

        def finish(in_use: object = (sends, recvs)) -> None:
            if handle is not None:
                self.finish(handle)
            run_all(epilogue)

        return finish

    def start_exchange(
        self, sends: Sequence[Message], recvs: Sequence[Message], epilogue: Epilogue
    ) -> Handle | None:
        """Start one batch. The caller keeps ``epilogue`` until the batch has ended, and then runs it."""
        sends, recvs = self._fitted(sends, _SENT, epilogue), self._fitted(recvs, _RECEIVED, epilogue)
        if not self.capabilities.blocking_only:
            return self.transfer(sends, recvs)
        # Every rank follows one order of the group's edges, so no two wait for each other.
        rank, last = self.declaration.rank, self.declaration.size
        turns: list[tuple[tuple[int, int, int], list[Message], list[Message]]]
        turns = [((rank, each.peer, each.tag), [each], []) for each in sends]
        turns += [((last if each.peer < 0 else each.peer, rank, each.tag), [], [each]) for each in recvs]
        for _, send, recv in sorted(turns, key=lambda turn: turn[0]):
            if (handle := self.transfer(send, recv)) is not None:
                self.finish(handle)
        return None

    def carrier_of(self, dtype: torch.dtype) -> torch.dtype | None:
        """Return the dtype as which ``transfer`` takes any batch of these with nothing else done, if any."""
        fit, is_view = self._fit(dtype)
        return fit.carrier if is_view and not self.capabilities.blocking_only else None

    def as_it_is(self, tensor: Tensor) -> Tensor | None:
        """Return a flat view that ``transfer`` takes with nothing done before or after, if there is one."""
        carrier = self.carrier_of(tensor.dtype)
        view = flat_view(tensor) if carrier and tensor.numel() and not tensor.is_inference() else None
        return view if view is None or carrier is None or carrier is tensor.dtype else view.view(carrier)

    def finish(self, handle: Handle) -> None:
        while not poll(handle, _POLL_SECONDS):
            if self._health.failure is not None:
                raise self._health.error()

    def check(self) -> None:
        devices.make_current(self.device)
        with self._checking:
            if self._health.failure is None and not self._is_closing:
                self._holds.release_passed()
                self.communicator.check()

    def abort(self) -> None:
        """Have the Communicator free its blocked calls, if it can."""
        if self.capabilities.abort:
            self._abort_time = time.monotonic()
            self._aborting = start_daemon("abort", lambda: self._on_device(self._abort))

    def wait_for_abort(self, patience: float) -> None:
        """Return once the Communicator's ``abort`` has, if it was called, or this long after that."""
        if self._aborting is not None:
            self._aborting.join(max(self._abort_time + patience - time.monotonic(), 0))

    def close(self, patience: float) -> None:
        """Close the Communicator. One that is stuck in ``abort``, ``check`` or ``close`` is left behind."""
        self._is_closing = True
        self.wait_for_abort(patience)
        if not (self._aborting and self._aborting.is_alive()) and self._checking.acquire(timeout=1):
            self._checking.release()
            try:
                call_with_timeout("close", lambda: self._on_device(self._close), _CLOSE_SECONDS)
            except Abandoned:
                log.warning(
                    f"{self._health.label}: close() has not returned in {_CLOSE_SECONDS} s, and is left "
                    "behind. NCCL's waits until every graph that captured it is freed, so delete those first."
                )

    def _abort(self) -> None:
        try:
            self.dead_ranks = [self.declaration.global_ranks[peer] for peer in self.communicator.dead_peers()]
        finally:
            self.communicator.abort()

    def _close(self) -> None:
        try:
            self._holds.release_all()
        finally:
            self._pool.clear()
            self.communicator.close()
            run_all(self.after_close)
            self.after_close, self.compiled_calls = [], None
            del self._store

    def _on_device(self, method: Callable[[], None]) -> None:
        try:
            devices.make_current(self.device)
        finally:
            method()

    def _starter(self, op: str, factor: float | None = None) -> Callable[..., Handle | None]:
        """Return the Communicator's method, safe to call on tensors that a stream is still writing."""
        method = getattr(self.communicator, op)
        if op not in self._wants_call:
            self._wants_call[op] = wants(method, "call")
        if factor is not None:
            method = functools.partial(method, factor=factor)
        if self.capabilities.acquires:
            method = self._holds.around(method)
        if not (self._drains_stream or self._wants_call[op]):
            return method

        def start(*arguments: Any) -> Handle | None:
            if self._drains_stream:
                torch.accelerator.current_stream(self.device).synchronize()
            if not self._wants_call[op]:
                return method(*arguments)
            record = self.current()
            assert record is not None
            call = CallInfo(name=record.call.name, sequence_number=record.seq, timeout=record.timeout)
            return method(*arguments, call=call)

        return start

    def _in_pieces(self, op: str, run: Callable[..., None], fit: Fit) -> Callable[..., None]:
        def run_in_pieces(*arguments: Any) -> None:
            fitted = list(arguments)
            conversions: Epilogue = []
            tensors = {
                index: (fit.convert(arguments[index], role.writes, conversions), role)
                for index, role in enumerate(
                    roles(op, self.declaration.rank, self.declaration.size, arguments)
                )
                if arguments[index] is not None
            }
            for cut in fit.cuts(min(tensor.numel() // role.rows for tensor, role in tensors.values())):
                copies: Epilogue = []
                for index, (tensor, role) in tensors.items():
                    fitted[index] = fit.piece(tensor, role, cut, self._pool, copies)
                run(*fitted)
                run_all(copies)
            run_all(conversions)

        return run_in_pieces

    def _with_counts(self, run: Callable[..., None], fit: Fit) -> Callable[..., None]:
        """For ``all_to_all_v``. No rank knows the others' counts, so nothing can be padded or cut."""
        unit = 1 if fit.carrier is fit.dtype else fit.dtype.itemsize

        def run_whole(output: Tensor, input: Tensor, *counts: Sequence[int]) -> None:
            conversions: Epilogue = []
            copies: Epilogue = []
            pieces = []
            for tensor, role in ((output, _RECEIVED), (input, _SENT)):
                whole = fit.convert(tensor, role.writes, conversions)
                pieces.append(fit.piece(whole, role, (0, whole.numel()), self._pool, copies))
            run(*pieces, *([count * unit for count in side] for side in counts))
            run_all(copies + conversions)

        return run_whole

    def _fitted(self, messages: Sequence[Message], role: Role, epilogue: Epilogue) -> list[Message]:
        fitted = []
        for message in messages:
            fit, is_view = self._fit(message.tensor.dtype)
            if is_view and fit.carrier is fit.dtype:
                fitted.append(message)
                continue
            if is_view and message.peer >= 0:
                fitted.append(Message(message.tensor.view(fit.carrier), message.peer, message.tag))
                continue
            conversions: Epilogue = []
            tensor = fit.convert(message.tensor, role.writes, conversions)
            cuts = fit.cuts(tensor.numel())
            if message.peer < 0 and len(cuts) > 1:
                raise ValueError("a receive from any source can't be larger than the backend's max_bytes")
            for cut in cuts:
                fitted.append(
                    piece := Message(
                        fit.piece(tensor, role, cut, self._pool, epilogue), message.peer, message.tag
                    )
                )
                # Tells the caller the source, and keeps a staged piece alive until the batch has ended.
                epilogue.append(lambda ours=message, theirs=piece: setattr(ours, "peer", theirs.peer))  # type: ignore[misc]
            epilogue += conversions
        return fitted


def _fit_for_transfer(declaration: Declaration, dtype: torch.dtype) -> tuple[Fit, bool]:
    if (fit := declaration.fit("transfer", dtype)) is None:
        raise TypeError(f"the plugin's `transfer` declares no dtype that can carry {dtype}")
    return fit, fit.is_view


def poll(handle: Handle, timeout: float) -> bool:
    if (ended := handle.wait(timeout)) is None:
        raise TypeError(f"{type(handle).__name__}.wait returned None. It must say whether the call has ended")
    return ended
