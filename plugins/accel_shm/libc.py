"""Copies, and process-shared POSIX semaphores. Each post and wait orders memory, on ARM as on x86."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
import time

#: Room for any platform's sem_t, and a cache line to itself.
SEMAPHORE_BYTES = 128
Semaphore = ctypes.c_void_p

# Short calls keep the GIL: taking it back from a busy thread would cost milliseconds.
_keeping_gil = ctypes.PyDLL(None)
_releasing_gil = ctypes.CDLL(None, use_errno=True)

post = _keeping_gil.sem_post
#: Returns 0 if it took the semaphore.
try_take = _keeping_gil.sem_trywait
copy = _keeping_gil.memcpy
copy.argtypes, copy.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t], None

# The wall clock may be set back during a wait, but before glibc 2.30 there is no other.
if hasattr(_releasing_gil, "sem_clockwait"):
    _timed_wait, _CLOCK, _CLOCK_ARGUMENT = (
        _releasing_gil.sem_clockwait,
        time.CLOCK_MONOTONIC,
        [time.CLOCK_MONOTONIC],
    )
else:
    _timed_wait, _CLOCK, _CLOCK_ARGUMENT = _releasing_gil.sem_timedwait, time.CLOCK_REALTIME, []

# C's `struct iovec`.
_VECTOR = struct.Struct("PN")
_SHORT_READ_BYTES = 512 << 10
_short_read, _long_read = ctypes.PyDLL(None, use_errno=True).process_vm_readv, _releasing_gil.process_vm_readv
_short_read.restype = _long_read.restype = ctypes.c_ssize_t
_VECTORS = (ctypes.c_char_p, ctypes.c_ulong)
_short_read.argtypes = _long_read.argtypes = (ctypes.c_int, *_VECTORS, *_VECTORS, ctypes.c_ulong)

_SPINS = range(100)
_YIELD_SECONDS = 0.0002


class _Timespec(ctypes.Structure):
    """C's ``struct timespec``."""

    _fields_ = [("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long)]


def create(semaphore: Semaphore, value: int) -> None:
    if _releasing_gil.sem_init(semaphore, 1, value):
        raise _last_error()


def take(semaphore: Semaphore, timeout: float, spin: bool) -> bool:
    """Take the semaphore within ``timeout`` seconds. Spin first only if each rank has a core to itself."""
    if spin:
        for _ in _SPINS:
            if not try_take(semaphore):
                return True
            _keeping_gil.sched_yield()  # the scheduler may have put the peer on this core
    sleep_from = time.monotonic() + _YIELD_SECONDS
    while time.monotonic() < sleep_from:
        _releasing_gil.sched_yield()
        if not try_take(semaphore):
            return True
    deadline = _Timespec(*divmod(time.clock_gettime_ns(_CLOCK) + int(timeout * 1e9), 10**9))
    if not _timed_wait(semaphore, *_CLOCK_ARGUMENT, ctypes.byref(deadline)):
        return True
    if ctypes.get_errno() not in (errno.ETIMEDOUT, errno.EINTR):
        raise _last_error()
    return False


def read(pid: int, target: int, source: int, nbytes: int) -> int:
    """Copy from a process's memory. Return 0, or else the number of the error."""
    function = _short_read if nbytes <= _SHORT_READ_BYTES else _long_read
    count = function(pid, _VECTOR.pack(target, nbytes), 1, _VECTOR.pack(source, nbytes), 1, 0)
    if count == nbytes:
        return 0
    return ctypes.get_errno() if count < 0 else errno.EFAULT


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
