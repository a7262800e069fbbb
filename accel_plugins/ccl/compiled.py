"""A table's calls in C++, which makes them as ``CclCommunicator`` would."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accel_plugins.api.communicator import speaks_for
from accel_plugins.ccl.table import CALL_OF_METHOD, CclTable

if TYPE_CHECKING:
    import torch

SOURCE = Path(__file__).with_name("csrc") / "ccl_calls.cpp"
# These are in the order of the enums there.
_CALLS = (
    "GroupStart",
    "GroupEnd",
    "CommGetAsyncError",
    "Send",
    "Recv",
    "Broadcast",
    "AllGather",
    "AlltoAll",
    "Gather",
    "Scatter",
    "AllReduce",
    "ReduceScatter",
)
_ARGUMENTS = ("input", "output", "count", "dtype", "op", "root", "peer", "comm", "stream", "result_out")
_CLOSED = 2
_TABLE, _FUNCTION = struct.Struct("Pqqqq"), struct.Struct("P8s")
#: A result that no C ``int`` equals.
_NEVER = 1 << 40
#: An enum value fits in a code if it is below this.
_ENUM_LIMIT = 1 << 28


def can_compile(communicator: Any) -> bool:
    """Say whether a class's calls need no hook that it has overridden, other than ``stream``."""
    hooks = ("acquire", "release", "call", *(() if communicator.table.stream_ordered else ["synchronize"]))
    return all(speaks_for(communicator, "compiled_calls", hook) for hook in hooks)


@functools.cache
def _load(path: Path) -> Any:
    library = ctypes.CDLL(str(path))
    library.ccl_open.restype, library.ccl_try_enter.restype = ctypes.c_void_p, ctypes.c_bool
    return library


class CompiledTable:
    """The engine's ``CompiledCalls`` for one communicator.

    :param check: Is given a call's name and its result, which is ``None`` if it was not made, and raises.
    """

    def __init__(
        self,
        path: Path,
        table: CclTable,
        comm: int,
        size: int,
        is_nonblocking: bool,
        check: Callable[[str, int | None], None],
        stream: Callable[[], int | None] | None,
        has_fixed_streams: bool,
    ) -> None:
        self._library, self._table, self._check = _load(path), table, check
        self.may_block, self.has_fixed_streams = not is_nonblocking, has_fixed_streams
        # ctypes takes a handle in more forms than C++ does.
        self.stream = stream and (lambda: ctypes.cast(stream(), ctypes.c_void_p).value)  # type: ignore[arg-type]
        in_progress = _NEVER if table.in_progress is None else table.in_progress
        description = _TABLE.pack(comm, table.success, in_progress, is_nonblocking, size)
        for call in _CALLS:
            address, arguments = table.library.function(call)
            description += _FUNCTION.pack(address, bytes(map(_ARGUMENTS.index, arguments)))
        self.address: int = self._library.ccl_open(description)
        self._handle = ctypes.c_void_p(self.address)
        weakref.finalize(self, self._library.ccl_free, self._handle).atexit = False

    def code(self, method: str, dtype: torch.dtype, op: str | None) -> int | None:
        table, call = self._table, CALL_OF_METHOD.get(method)
        values = (
            table.dtypes.get(str(dtype).removeprefix("torch."), -1),
            table.reduce_ops.get(op, -1) if op else 0,
        )
        if call not in _CALLS or not all(0 <= value < _ENUM_LIMIT for value in values):
            return None
        if not all(
            map(table.library.has, ("GroupStart", "GroupEnd", "Send", "Recv") if call == "Send" else [call])
        ):
            return None
        counts_all = call == "AlltoAll" and table.all_to_all_counts_total
        return _CALLS.index(call) | counts_all << 7 | values[0] << 8 | values[1] << 36

    def error(self, status: int) -> Exception:
        try:
            self._check(_CALLS[status >> 8 & 0xFF], None if status == _CLOSED else status >> 16)
        except Exception as error:
            return error
        raise AssertionError(f"the status {status} is no failure")

    def close(self, entry_seconds: float) -> None:
        self._library.ccl_close(self._handle, ctypes.c_double(entry_seconds))

    @contextlib.contextmanager
    def if_idle(self) -> Iterator[bool]:
        """Keep C++ out of a nonblocking library, and say whether it was outside."""
        has_entered = not self.may_block and self._library.ccl_try_enter(self._handle)
        try:
            yield has_entered or self.may_block
        finally:
            if has_entered:
                self._library.ccl_leave(self._handle)
