"""What ``malloc`` has handed out and not got back. Needs glibc 2.33."""

from __future__ import annotations

import ctypes


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        ("_of_free_chunks", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_unused", ctypes.c_size_t * 2),
        ("in_arenas", ctypes.c_size_t),
        ("_free", ctypes.c_size_t * 2),
    )


def bytes_in_use() -> int:
    """Unlike resident memory, this leaves out what each thread's arena keeps for reuse."""
    malloc_info = ctypes.CDLL(None).mallinfo2
    malloc_info.restype = _MallocInfo
    info = malloc_info()
    return int(info.in_arenas + info.mapped)
