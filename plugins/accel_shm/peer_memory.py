"""Finds out whether the system lets a rank read its peers' own memory: Yama or a seccomp filter may not."""

from __future__ import annotations

import ctypes
import os
import struct

from accel_shm.segment import Segment

VARIABLE = "ACCEL_PLUGINS_SHM_ONE_COPY"
# C's `struct iovec`.
_VECTOR = struct.Struct("PN")
_read = ctypes.PyDLL(None).process_vm_readv
_read.argtypes = (ctypes.c_int, *2 * (ctypes.c_char_p, ctypes.c_ulong), ctypes.c_ulong)


def setting() -> bool | None:
    """Say whether the user wants one copy even where two are faster, or never, or ``None`` for neither."""
    text = os.environ.get(VARIABLE, "").lower()
    return text not in ("0", "false", "off", "no") if text else None


def can_read_peers(segment: Segment) -> bool:
    pids = segment.pids
    return all(read_word(pids[peer], segment.address_of_pid(peer)) == pids[peer] for peer in segment.peers)


def read_word(pid: int, address: int) -> int | None:
    word = ctypes.c_int64()
    count = _read(pid, _VECTOR.pack(ctypes.addressof(word), 8), 1, _VECTOR.pack(address, 8), 1, 0)
    return word.value if count == 8 else None
