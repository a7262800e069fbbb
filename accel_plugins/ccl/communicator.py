"""The Communicator that turns the engine's calls into those of an NCCL-like library."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import math
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from accel_plugins.api.communicator import Communicator, CompiledCalls, GroupInfo, Message, speaks_for
from accel_plugins.ccl.compiled import SOURCE, CompiledTable, can_compile
from accel_plugins.ccl.library import NonblockingConfig
from accel_plugins.ccl.table import CclTable
from accel_plugins.loading.compiler import compiled_library

if TYPE_CHECKING:
    from torch import Tensor

# How long abort() lets a blocking call get from Python into the library, before its handle is freed.
_ENTRY_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 0.001
_ALWAYS = contextlib.nullcontext(True)
_ON_HOST = 1  # ncclScalarHostImmediate


class CclCommunicator(Communicator):
    """Drives the library that ``table`` describes. Set it, and override the hooks that your device needs.

    The hooks are ``connect``, ``stream``, ``synchronize``, ``scratch``, ``acquire`` and ``release``.
    """

    table: CclTable
    _acquires_itself = True  # so validation refuses a declaration that would have the engine do it too

    def __init_subclass__(cls) -> None:
        # Only where it is asked for, since a method that is written has to be declared.
        if "table" in vars(cls) and cls.table.all_to_all_v and "all_to_all_v" not in vars(cls):
            cls.all_to_all_v = cls._all_to_all_v  # type: ignore[method-assign, assignment]

    def __init__(self, group: GroupInfo) -> None:
        super().__init__(group)
        self._library = self.table.library
        self._running = threading.Lock()
        # Held while the handle is polled or taken away. A Condition, so that a poll's pause lets go of it.
        self._lifetime = threading.Condition()
        # Keeps abort() out of the library while a call is in it. That can't be done if calls block.
        self._inside: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        from accel_plugins.engine.transport.buffers import Holds  # it imports torch

        releases = type(self).release is not CclCommunicator.release
        self._holds = Holds(self, group.device, self.table.stream_ordered) if releases else None
        self._call = object()
        self._compiled: CompiledTable | None = None
        self._comm: int | None = None
        self._comm = self.connect()

    def connect(self) -> int:
        """Make the library's communicator and return its handle. Rank 0's id goes through the store."""
        group, library = self.group, self._library
        if group.rank == 0:
            unique_id = library.id_type()
            self.call("GetUniqueId", id_out=ctypes.byref(unique_id))
            group.store.set("unique_id", bytes(unique_id))  # type: ignore[arg-type]
        unique_id = library.id_type.from_buffer_copy(group.store.get("unique_id"))
        comm = ctypes.c_void_p()
        name = "CommInitRank"
        if self.table.nonblocking and library.has("CommInitRankConfig"):
            name = "CommInitRankConfig"
        config = ctypes.byref(NonblockingConfig())
        result = library.call(
            name, comm_out=ctypes.byref(comm), size=group.size, id=unique_id, rank=group.rank, config=config
        )
        self._comm = handle = comm.value or 0
        # NCCL_COMM_BLOCKING overrides the config, so only the result tells what was made.
        if name == "CommInitRankConfig" and result == self.table.in_progress:
            self._inside = self._lifetime
        try:
            self._settle(name, result, group.timeout.total_seconds() if self._is_nonblocking else math.inf)
        except BaseException:
            if self._is_nonblocking:
                self.abort()
            raise
        return handle

    def stream(self) -> int | None:
        """Return the native handle of the stream to run on: if ``stream_ordered``, torch's current one."""
        return None

    def synchronize(self) -> None:
        """Wait for ``stream``. Needed if calls return before they end, and are not ``stream_ordered``."""

    def scratch(self, like: Tensor) -> Tensor:
        """Return a buffer of this size that the library may overwrite, and that nobody will read."""
        return like.new_empty(like.shape)

    def acquire(self, tensor: Tensor) -> int:
        """Return the address at which the library finds the tensor, from now until ``release``."""
        return tensor.data_ptr()

    def release(self, tensor: Tensor, address: int) -> None:
        """Undo ``acquire``, once the call has ended or failed."""

    def call(self, name: str, **arguments: Any) -> None:
        """Make one of the table's calls on this communicator, and raise if it fails."""
        with self._inside:
            self._settle(name, self._library.call(name, comm=self._comm, **arguments))

    def transfer(self, sends: Sequence[Message], recvs: Sequence[Message]) -> None:
        with self._operation(), self._grouped():
            for message in sends:
                self._move("Send", message.tensor, None, message.tensor.numel(), peer=message.peer)
            for message in recvs:
                self._move("Recv", None, message.tensor, message.tensor.numel(), peer=message.peer)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        with self._operation():
            self._move("Broadcast", tensor, tensor, tensor.numel(), root=root)

    def all_reduce(self, tensor: Tensor, op: str, *, factor: float = 1.0) -> None:
        with self._operation(), self._reduce_op(op, factor, tensor) as code:
            self._move("AllReduce", tensor, tensor, tensor.numel(), op=code)

    def reduce(self, tensor: Tensor, op: str, root: int, *, factor: float = 1.0) -> None:
        # Off the root some libraries insist on an output, and leave partial results in it.
        output = tensor if root == self.group.rank else self.scratch(tensor)
        with self._operation(), self._reduce_op(op, factor, tensor) as code:
            self._move("Reduce", tensor, output, tensor.numel(), op=code, root=root)

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        with self._operation():
            self._move("AllGather", input, output, input.numel())

    def gather(self, output: Tensor | None, input: Tensor, root: int) -> None:
        with self._operation():
            self._move("Gather", input, output, input.numel(), root=root)

    def scatter(self, output: Tensor, input: Tensor | None, root: int) -> None:
        with self._operation():
            self._move("Scatter", input, output, output.numel(), root=root)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str, *, factor: float = 1.0) -> None:
        with self._operation(), self._reduce_op(op, factor, input) as code:
            self._move("ReduceScatter", input, output, output.numel(), op=code)

    def all_to_all(self, output: Tensor, input: Tensor) -> None:
        parts = 1 if self.table.all_to_all_counts_total else self.group.size
        with self._operation():
            self._move("AlltoAll", input, output, input.numel() // parts)

    def _all_to_all_v(
        self, output: Tensor, input: Tensor, output_counts: Sequence[int], input_counts: Sequence[int]
    ) -> None:
        arrays: dict[str, Any] = {}
        for side, counts in (("input", input_counts), ("output", output_counts)):
            for name, values in (
                ("counts", counts),
                ("offsets", itertools.accumulate(counts[:-1], initial=0)),
            ):
                arrays[f"{side}_{name}"] = (ctypes.c_size_t * self.group.size)(*values)
        with self._operation():
            self._move("AlltoAllv", input, output, 0, **arrays)

    def compiled_calls(self) -> CompiledCalls | None:
        if self._comm is None or not can_compile(type(self)):
            return None
        if self._compiled is None and (path := compiled_library(SOURCE)):
            size, check = self.group.size, self._check_compiled
            stream = None if type(self).stream is CclCommunicator.stream else self.stream
            self._compiled = CompiledTable(
                path,
                self.table,
                self._comm,
                size,
                self._is_nonblocking,
                check,
                stream,
                self.table.fixed_streams and speaks_for(type(self), "table", "stream"),
            )
        return self._compiled

    def check(self) -> None:
        with _if_free(self._running) as is_idle:
            if is_idle and self._holds:
                self._holds.release_passed()
        compiled = self._compiled
        with _if_free(self._lifetime) as is_free, compiled.if_idle() if compiled else _ALWAYS as is_idle:
            if is_free and is_idle and self._comm is not None and self._library.has("CommGetAsyncError"):
                state = self._state()
                if state != self.table.in_progress:
                    self._library.check("CommGetAsyncError", state, self._comm)

    def abort(self) -> None:
        if not self._library.has("CommAbort"):
            return
        # A call in progress raises only after this block, since until then the library may use its buffers.
        with self._inside:
            comm = self._take_comm()
            if not self._is_nonblocking and self._running.acquire(timeout=_ENTRY_SECONDS):
                self._running.release()
            self._end("CommAbort", comm)

    def close(self) -> None:
        comm = self._take_comm()
        try:
            self._end("CommDestroy", comm)
        finally:
            with self._running:
                if self._holds:
                    self._holds.release_all()
                self._holds = None

    @property
    def _is_nonblocking(self) -> bool:
        return self._inside is self._lifetime

    def _take_comm(self) -> int | None:
        """No call starts after this."""
        with self._lifetime:
            comm, self._comm = self._comm, None
        compiled, self._compiled = self._compiled, None
        if compiled is not None:
            compiled.close(_ENTRY_SECONDS)
        return comm

    def _check_compiled(self, name: str, result: int | None) -> None:
        with self._lifetime:
            if result is None or self._comm is None:
                raise RuntimeError("the library's communicator was aborted")
            self._library.check(name, result, self._comm)

    def _end(self, name: str, comm: int | None) -> None:
        # The handle is gone after this call, so one that is still in progress can't be polled.
        if comm is not None and (result := self._library.call(name, comm=comm)) != self.table.in_progress:
            self._library.check(name, result)

    @contextlib.contextmanager
    def _operation(self) -> Iterator[None]:
        with self._running:
            try:
                yield
                if not self.table.stream_ordered:
                    self.synchronize()
            except BaseException:
                self._abort_if_in_progress()
                raise
            finally:
                call, self._call = self._call, object()
                if self._holds:
                    self._holds.note_return(call)

    def _abort_if_in_progress(self) -> None:
        """After an exception such as a Ctrl-C, the caller may free the buffers that the library is using."""
        with self._inside:
            if self._is_nonblocking and self._comm is not None and self._state() == self.table.in_progress:
                self.abort()

    @contextlib.contextmanager
    def _reduce_op(self, op: str, factor: float, like: Tensor) -> Iterator[int]:
        """Give the op's enum value. After a failure, one made for a PREMUL_SUM goes with the communicator."""
        if op != "premul_sum":
            yield self.table.reduce_ops[op]
            return
        if like.itemsize < 4:
            raise TypeError(
                f"a table's PREMUL_SUM takes float32 and float64. Don't declare it for {like.dtype}"
            )
        made, scalar = ctypes.c_int(), (ctypes.c_float if like.itemsize == 4 else ctypes.c_double)(factor)
        pointers = {"op_out": ctypes.byref(made), "scalar": ctypes.byref(scalar)}
        self._call_if_open("RedOpCreatePreMulSum", dtype=self._dtype(like), residence=_ON_HOST, **pointers)
        yield made.value
        self._call_if_open("RedOpDestroy", op=made.value)

    @contextlib.contextmanager
    def _grouped(self) -> Iterator[None]:
        if not self._library.has("GroupStart"):
            yield
            return
        # An open group refers to the communicator, so it counts as being inside the library.
        with self._inside:
            self.call("GroupStart")
            try:
                yield
            except BaseException:
                # An open group would swallow every later call of this thread.
                self._library.call("GroupEnd")
                raise
            self.call("GroupEnd")

    def _move(self, name: str, input: Tensor | None, output: Tensor | None, count: int, **more: int) -> None:
        source = self._address(input)
        target = source if output is input else self._address(output)
        tensor = output if input is None else input
        assert tensor is not None
        dtype, stream = self._dtype(tensor), self.stream()
        self._call_if_open(name, input=source, output=target, count=count, dtype=dtype, stream=stream, **more)

    def _call_if_open(self, name: str, /, **arguments: Any) -> None:
        with self._inside:
            if (comm := self._comm) is None:
                raise RuntimeError(f"{self.table.symbol(name)} was not called: its communicator is closed")
            self._settle(name, self._library.call(name, comm=comm, **arguments))

    def _dtype(self, tensor: Tensor) -> int:
        return self.table.dtypes[str(tensor.dtype).removeprefix("torch.")]

    def _address(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        return self._holds.acquire(self._call, tensor) if self._holds else self.acquire(tensor)

    def _settle(self, name: str, result: int, patience: float = math.inf) -> None:
        """Poll a call until it is no longer in progress, and raise if it has failed."""
        if result == self.table.success:
            return
        start = time.monotonic()
        with self._lifetime:
            while result == self.table.in_progress:
                if (waited := time.monotonic() - start) > patience:
                    problem = f"did not end within the timeout of {patience:g} s. Did every rank start?"
                    raise TimeoutError(f"{self.table.symbol(name)} {problem}")
                self._lifetime.wait(min(waited / 4, _LONGEST_PAUSE_SECONDS))
                if self._comm is None:
                    raise RuntimeError(f"{self.table.symbol(name)} was aborted")
                result = self._state()
            self._library.check(name, result, self._comm)

    def _state(self) -> int:
        state = ctypes.c_int()
        result = self._library.call("CommGetAsyncError", comm=self._comm, result_out=ctypes.byref(state))
        return state.value if result == self.table.success else result


@contextlib.contextmanager
def _if_free(lock: threading.Lock | threading.Condition) -> Iterator[bool]:
    is_held = lock.acquire(blocking=False)
    try:
        yield is_held
    finally:
        if is_held:
            lock.release()
