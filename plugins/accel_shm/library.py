"""Calls the collectives and messages of ``csrc/shm.cpp``, and has the words for their failures."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import struct
import subprocess
import time
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import torch

import accel_plugins
from accel_plugins import Message, SetupError
from accel_shm import build, peer_memory
from accel_shm.segment import Layout, Segment

NOTE_BYTES = 16

# These four are in the order of the enums in csrc.
_METHODS = (
    "all_gather_bytes",
    "barrier",
    "broadcast",
    "all_gather",
    "gather",
    "scatter",
    "all_to_all",
    "all_reduce",
    "reduce",
    "reduce_scatter",
)
_OPS = ("sum", "product", "min", "max", "avg", "band", "bor", "bxor")
_KINDS = ("float16", "bfloat16", "float32", "float64", "uint8", "int8", "int16", "int32", "int64")
_ENDED, _PENDING, _ABORTED, _DEPARTED, _UNREADABLE, _MISMATCH, _UNMAPPABLE = range(7)

_DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
# `accel_collective`, `accel_message` and `Envelope`.
_COLLECTIVE, _MESSAGE, _ENVELOPE = struct.Struct("QPPQq"), struct.Struct("QPQqqq"), struct.Struct("qQQ")
_SLICE_SECONDS = 0.05
#: A peer that takes longer over a piece has been stopped, as by a debugger.
_PIECE_SECONDS = 0.5


class _Library:
    """Short calls keep the GIL: taking it back from a busy thread would cost milliseconds."""

    def __init__(self, path: Path) -> None:
        def bind(name: str, result: Any, *arguments: Any, keeps_gil: bool = True) -> Any:
            function = (ctypes.PyDLL if keeps_gil else ctypes.CDLL)(str(path))[f"shm_{name}"]
            function.restype, function.argtypes = result, (c_void_p, *arguments)
            return function

        self.open = bind(
            "open_calls", c_void_p, c_size_t, c_int, c_int, c_void_p, c_bool, c_bool, c_bool, c_size_t, c_bool
        )
        self.collective = bind("collective", c_int64, c_char_p, c_void_p)
        self.transfer = bind("transfer", c_int64, c_void_p, c_size_t, c_void_p, keeps_gil=False)
        self.wait = bind("wait", c_int64, c_uint64, c_double, keeps_gil=False)
        self.abort = bind("abort", None, keeps_gil=False)
        self.leave, self.free = bind("leave", None), bind("free", None)
        self.mismatch = bind("mismatch", c_void_p)
        self.is_writing, self.shut_out = bind("is_writing", c_bool, c_int), bind("shut_out", None, c_int)
        self.add_region = bind("add_region", c_int, c_int)
        self.map = bind("map", c_int, c_void_p, c_int64, c_uint64, c_uint64)
        self.remove_region, self.unmap = bind("remove_region", None), bind("unmap", None)


@functools.cache
def load() -> _Library:
    """An installed package has its library. A checkout whose C++ has changed builds it again."""
    include = Path(accel_plugins.__file__).with_name("include")
    try:
        if not (path := build.library_path(include)).exists():
            from filelock import FileLock

            with FileLock(path.with_name("libshm-build.lock")):
                path.exists() or build.build(build.system_compiler() or ["c++"], include)
        return _Library(path)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SetupError(
            f"shm's library can't be loaded or built: {error}. Install accel-plugins again, or use 'relay'."
        ) from error


@functools.cache
def code(method: str, dtype: torch.dtype, op: str | None) -> int:
    fields = (
        0 if method == "transfer" else _METHODS.index(method),
        _OPS.index(op) if op else 0,
        _KINDS.index(str(dtype).removeprefix("torch.")) if op else 0,
        dtype.itemsize,
        _DTYPES.index(dtype),
    )
    return sum(field << 8 * place for place, field in enumerate(fields))


class Calls:
    """The engine's ``CompiledCalls``, and the methods by which Python makes the same calls."""

    may_block = has_fixed_streams = False
    gathers_in_place = True
    stream: Callable[[], int | None] | None = None
    code = staticmethod(code)

    def __init__(self, segment: Segment, layout: Layout) -> None:
        self._library, self._segment = load(), segment
        size, one_copy = len(segment.pids), peer_memory.setting()
        pids = (c_int64 * size)(*segment.pids)
        is_reader = one_copy is not False and peer_memory.can_read_peers(segment)
        has_own_core = size <= len(os.sched_getaffinity(0))
        ways = is_reader, has_own_core, not one_copy, layout.slot_bytes, layout.has_spares
        self.address: int = self._library.open(*segment.body, segment.rank, size, pids, *ways)
        if not self.address:
            raise MemoryError(f"shm has no room for a group of {size} ranks")
        weakref.finalize(self, self._library.free, self.address).atexit = False
        #: The transfers that have not ended. Any wait may write to their tensors.
        self._pending: dict[int, object] = {}
        self._ticket = ctypes.byref(c_uint64())

    def error(self, status: int) -> Exception:
        problem, number, peer = status & 0xFF, status >> 8 & 0xFFFF, status >> 24
        if problem == _ABORTED:
            return ConnectionAbortedError("the group was aborted")
        if problem == _DEPARTED:
            return self._segment.departure(peer)
        if problem in (_UNREADABLE, _UNMAPPABLE) and number in (errno.ESRCH, errno.EFAULT, errno.ENOENT):
            return self._segment.departure(peer, "died or failed while its tensor was being read")
        if problem == _UNMAPPABLE:
            return self._segment.departure(peer, f"a pool that can't be mapped ({os.strerror(number)})")
        if problem == _UNREADABLE:
            how = f"memory that can no longer be read ({os.strerror(number)}). Set {peer_memory.VARIABLE}=0"
            return self._segment.departure(peer, how)
        if problem != _MISMATCH:
            return MemoryError("there is no memory for a message that came early, or for a reduction")
        both = _ENVELOPE.iter_unpack(
            ctypes.string_at(self._library.mismatch(self.address), 2 * _ENVELOPE.size)
        )
        sent, ours = (f"{_DTYPES[code >> 32]}[{count}]".removeprefix("torch.") for _, code, count in both)
        sender = self._segment.global_ranks[peer]
        return ValueError(
            f"size or dtype mismatch: rank {sender} sent {sent}, but the receive buffer is {ours}"
        )

    def start(self, sends: Sequence[Message], recvs: Sequence[Message]) -> _Transfer:
        listed = bytearray()
        for is_receive, messages in enumerate((sends, recvs)):
            for message in messages:
                tensor = message.tensor
                fields = code("transfer", tensor.dtype, None), tensor.data_ptr(), tensor.numel()
                listed += _MESSAGE.pack(*fields, message.tag, message.peer, is_receive)
        transfer = _Transfer(self, (ctypes.c_char * len(listed)).from_buffer(listed), len(sends), recvs)
        self._pending[id(transfer)] = transfer, [message.tensor for message in (*sends, *recvs)]
        count, ticket = len(sends) + len(recvs), ctypes.byref(transfer.ticket)
        self._note(transfer, self._library.transfer(self.address, transfer.listed, count, ticket))
        return transfer

    def wait_for(self, transfer: _Transfer, timeout: float) -> None:
        self._note(transfer, self._library.wait(self.address, transfer.ticket, timeout))

    def abort(self) -> None:
        """Return once no peer can write to the tensor of a call, which is then the program's again."""
        library, segment, deadline = self._library, self._segment, time.monotonic() + _PIECE_SECONDS
        library.abort(self.address)
        for peer in segment.peers:
            while library.is_writing(self.address, peer) and segment.is_alive(peer):
                if time.monotonic() > deadline:
                    library.shut_out(self.address, peer)
                    break
                time.sleep(0.001)

    def close(self) -> None:
        if not self._segment.is_aborted:
            self._library.leave(self.address)
        self._pending.clear()

    def run(self, code: int, output: int, input: int, count: int, root: int = 0) -> None:
        library = self._library
        status = library.collective(
            self.address, _COLLECTIVE.pack(code, output, input, count, root), self._ticket
        )
        while status == _PENDING:
            status = library.wait(self.address, 0, _SLICE_SECONDS)
        if status != _ENDED:
            raise self.error(status)

    def _note(self, transfer: _Transfer, status: int) -> None:
        if status == _ENDED:
            transfer.end()
            self._pending.pop(id(transfer), None)
        elif status != _PENDING:
            raise self.error(status)


class _Transfer:
    """The handle of one ``transfer``."""

    def __init__(self, calls: Calls, listed: Any, number_of_sends: int, recvs: Sequence[Message]) -> None:
        self.listed, self.ticket = listed, c_uint64()
        self._calls: Calls | None = calls
        self._from_anyone = [each for each in enumerate(recvs, number_of_sends) if each[1].peer < 0]

    def wait(self, timeout: float) -> bool:
        if self._calls is not None:
            self._calls.wait_for(self, timeout)
        return self._calls is None

    def end(self) -> None:
        self._calls = None
        for index, message in self._from_anyone:
            message.peer = _MESSAGE.unpack_from(self.listed, index * _MESSAGE.size)[4]
