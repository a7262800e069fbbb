"""Reads the peers' own memory, where the system allows it: Yama or a seccomp filter may not.

What was read counts only once its owner, told that the read is over, has answered from inside the same call.
That shows that the owner was alive under that process id, and had not given the tensor back to its user,
for as long as the read took. Both words go through semaphores, which order memory on ARM too.
"""

from __future__ import annotations

import ctypes
import errno
import os
import struct

from torch import Tensor

from accel_shm import libc
from accel_shm.segment import Segment

VARIABLE = "ACCEL_PLUGINS_SHM_ONE_COPY"
#: One read takes about a millisecond, so that an abort or a signal is soon seen.
READ_BYTES = 4 << 20


class PeerMemory:
    """Tries to read every peer, and tells them whether it could."""

    def __init__(self, segment: Segment) -> None:
        self._segment, self._word = segment, ctypes.create_string_buffer(8)
        setting = os.environ.get(VARIABLE, "").lower()
        is_wanted = setting not in ("0", "false", "off", "no")
        #: The user wants one copy even where two are faster.
        self.is_demanded = is_wanted and bool(setting)
        self.is_allowed = is_wanted and all(map(self._try, segment.peers))
        if self.is_allowed:
            segment.declare_reader()

    def address_to_lend(self, tensor: Tensor) -> int:
        """Return 0 if peers can't read the tensor, as when a device's driver has mapped it."""
        address, own = tensor.data_ptr(), self._segment.pids[self._segment.rank]
        return (
            address if self.is_allowed and not libc.read(own, ctypes.addressof(self._word), address, 1) else 0
        )

    def read(self, peer: int, target: int, source: int, nbytes: int) -> None:
        segment = self._segment
        for start in range(0, nbytes, READ_BYTES):
            segment.raise_if_aborted()
            length = min(READ_BYTES, nbytes - start)
            if error := libc.read(segment.pids[peer], target + start, source + start, length):
                raise self.explain(peer, error)

    def _try(self, peer: int) -> bool:
        pid = self._segment.pids[peer]
        error = libc.read(pid, ctypes.addressof(self._word), self._segment.address_of_pid(peer), 8)
        return not error and self._word.raw == struct.pack("q", pid)

    def explain(self, peer: int, error: int) -> ConnectionError:
        if error in (errno.ESRCH, errno.EFAULT):
            return self._segment.departure(peer, "died or failed while its tensor was being read")
        how = f"memory that can no longer be read ({os.strerror(error)}). Set {VARIABLE}=0"
        return self._segment.departure(peer, how)
