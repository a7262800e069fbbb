"""Tensors in shared memory. The library knows where they are, and lets peers use them in place."""

from __future__ import annotations

import ctypes
import errno
import json
import os
import weakref
from collections.abc import Callable
from ctypes import byref, c_void_p

import torch
from torch import Tensor

from accel_shm import segment
from accel_shm.library import load

#: A /dev/shm without a limit would take all of the host's memory before it refused. C++ has 42 bits.
_MOST_BYTES = min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 1 << 42)


def allocate(nbytes: int) -> tuple[Tensor, bytes]:
    library, start = load(), c_void_p()
    try:
        if nbytes > _MOST_BYTES:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        descriptor = segment.new_file(nbytes)
        if number := library.add_region(byref(start), descriptor):
            os.close(descriptor)
            raise OSError(number, os.strerror(number))
    except OSError as error:
        raise torch.OutOfMemoryError(
            f"shm needs {nbytes >> 10} KiB of {segment.FOLDER} for a tensor that peers can map: "
            f"{error.strerror}. Make room (in Docker, with --shm-size), or use an ordinary tensor."
        ) from error
    handle = json.dumps([segment.host(), os.getpid(), descriptor, os.fstat(descriptor).st_ino])
    return _tensor(start, nbytes, library.remove_region, start), handle.encode()


def map_from_peer(nbytes: int, handle: bytes) -> Tensor:
    library, start, mapping = load(), c_void_p(), c_void_p()
    host, pid, descriptor, inode = json.loads(handle)
    if host != segment.host():
        raise OSError(f"the memory is on another host or in another container ({host[0]})")
    if number := library.map(byref(start), byref(mapping), pid, descriptor, inode):
        raise OSError(number, f"process {pid} doesn't share that memory: {os.strerror(number)}")
    return _tensor(start, nbytes, library.unmap, mapping)


def _tensor(start: c_void_p, nbytes: int, free: Callable[[c_void_p], None], what: c_void_p) -> Tensor:
    memory = (ctypes.c_char * nbytes).from_address(start.value or 0)
    weakref.finalize(memory, free, what).atexit = False
    return torch.frombuffer(memory, dtype=torch.uint8)
