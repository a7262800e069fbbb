"""The memory that a group's ranks share, and what each knows of the others' fate.

The file has no name, so it vanishes with its last user however that ends. Peers open it through ``/proc``.
"""

from __future__ import annotations

import ctypes
import fcntl
import json
import mmap
import os
import socket
import struct
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from accel_plugins import GroupInfo, SetupError

FOLDER = "/dev/shm"
#: A rank that exits at once after its last call looks dead. Its peers get this long to finish that call.
_DEATH_GRACE_SECONDS = 0.3
#: A look at the peers takes two system calls for each, and a process may have hundreds of idle groups.
_LOOK_SECONDS = 0.2
# The segment starts with these words for each rank. The address is that of the rank's own mapping.
_WORDS = _STATE, _PID, _ADDRESS = range(3)
_WORD = struct.Struct("q")
_PRESENT, _FAILED, _LEFT = range(3)
_LINE_BYTES = 128
#: For the counters and flags of one rank, or of one ring.
_HEADERS_BYTES = 1792
_SPARE_BYTES = 128 << 10
# Linux's `struct flock`: the type of lock, whence, the first byte, the length and a process id.
_LOCK = struct.Struct("hhqqi4x")
#: The descriptors through which this process's ranks hold their locks.
_lock_holders: set[int] = set()


class Layout(NamedTuple):
    """How much memory a channel gets. C++ lays it out, and gives the rings all that the rest leaves."""

    nbytes: int
    #: 0 for a channel without collectives.
    slot_bytes: int
    #: Many ranks make for small rings, so each sender then has two large buffers for its user's messages.
    has_spares: bool

    @classmethod
    def of(cls, group: GroupInfo) -> Layout:
        size, has_collectives = group.size, group.channel == "collectives"
        has_spares = size > 4 and not has_collectives
        # Small enough to stay in a core's cache between its writer and its readers.
        slot_bytes = max((256 if size <= 4 else 128) << 10, 64 * size) * has_collectives
        budget = (512 if size <= 4 else 128 if has_spares else 256) << 10
        rings = (size - 1) * (max(budget // max(size - 1, 1), 2048) + _HEADERS_BYTES)
        spares = has_spares * 2 * _SPARE_BYTES
        each = _HEADERS_BYTES + 2 * slot_bytes + spares + rings
        return cls(size * each, slot_bytes, has_spares)


class Segment:
    """Each rank locks one byte of the file for as long as it lives, which is how its peers see its death."""

    def __init__(self, group: GroupInfo, layout: Layout) -> None:
        self.rank, self.global_ranks = group.rank, group.global_ranks
        self.peers = [(group.rank + step) % group.size for step in range(1, group.size)]
        self.is_aborted = False
        self._death: tuple[float, int] | None = None
        self._next_look = 0.0
        self._descriptor = self._lock_holder = -1
        self.address = 0
        head_bytes = -(-_offset(group.size, 0) // _LINE_BYTES) * _LINE_BYTES
        try:
            self._create(group, head_bytes + layout.nbytes) if group.rank == 0 else self._open(group)
            self._take_lock()
            self._set(_PID, os.getpid())
            self._set(_ADDRESS, self.address)
        except (SetupError, OSError) as error:
            problem = str(error) if isinstance(error, SetupError) else f"shm can't be set up: {error}."
            group.store.compare_set("problem", "", problem)  # the first is kept
            if group.rank == 0 and not group.store.check(["segment"]):
                group.store.set("segment", "null")
        try:
            if group.store.add("joined", 1) == group.size:
                group.store.set("all joined", "")
            _await_key(group, "all joined")
            if group.store.check(["problem"]):
                raise SetupError(group.store.get("problem").decode())
        except BaseException:
            self._close()
            raise
        os.close(self._descriptor)  # every rank has opened the file by now
        self._descriptor = -1
        self.pids = [self._get(rank, _PID) for rank in range(group.size)]
        self.body = self.address + head_bytes, layout.nbytes

    def address_of_pid(self, peer: int) -> int:
        """Return where the peer's own memory holds its process id."""
        return self._get(peer, _ADDRESS) + _offset(peer, _PID)

    def departure(self, peer: int, how: str = "destroyed the group") -> ConnectionError:
        return ConnectionError(f"rank {self.global_ranks[peer]} has {how}")

    def check(self) -> None:
        """Raise if a peer has died or failed."""
        if (now := time.monotonic()) > self._next_look and not self._death:
            self._next_look = now + _LOOK_SECONDS
            for peer in self.peers:
                # The lock first: a rank that leaves writes its state before it lets go.
                if (not self.is_alive(peer) and self._state(peer) != _LEFT) or self._state(peer) == _FAILED:
                    self._death = now, peer
        if self._death and now > self._death[0] + _DEATH_GRACE_SECONDS:
            dead = [peer for peer in self.peers if self._state(peer) == _PRESENT and not self.is_alive(peer)]
            raise self.departure(dead[0], "died") if dead else self.departure(self._death[1], "failed")

    def abort(self) -> None:
        self.is_aborted = True
        self._set(_STATE, _FAILED)

    def leave(self) -> None:
        """The memory is unmapped when nothing refers to it any more, so no address can dangle."""
        if not self.is_aborted:
            self._set(_STATE, _LEFT)
        self._close()

    def _take_lock(self) -> None:
        """The lock belongs to an open file, so that ranks may be threads. A mapping would keep that open."""
        self._lock_holder = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDWR)
        _lock_holders.add(self._lock_holder)
        fcntl.fcntl(
            self._lock_holder, fcntl.F_OFD_SETLK, _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, self.rank, 1, 0)
        )

    def _close(self) -> None:
        _lock_holders.discard(self._lock_holder)
        for descriptor in {self._descriptor, self._lock_holder} - {-1}:
            os.close(descriptor)

    def _create(self, group: GroupInfo, nbytes: int) -> None:
        try:
            self._map(new_file(nbytes))
        except OSError as error:
            raise SetupError(
                f"shm needs {nbytes >> 10} KiB of {FOLDER} for this group: {error.strerror}. "
                "Make room (in Docker, with --shm-size), destroy unused groups, or use the backend 'relay'."
            ) from error
        path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        group.store.set("segment", json.dumps([host(), path, _identity(self._descriptor)]))

    def _open(self, group: GroupInfo) -> None:
        _await_key(group, "segment")
        if (announced := json.loads(group.store.get("segment"))) is None:
            raise SetupError("")
        their_host, path, identity = announced
        ranks = f"ranks {group.global_ranks[0]} and {group.global_ranks[group.rank]}"
        if their_host != host():
            raise SetupError(
                f"shm needs an island's ranks on one host and in one container, but {ranks} are not: "
                f"{their_host[0]} and {host()[0]}. Give them different ACCEL_PLUGINS_ISLAND names, or none."
            )
        try:
            # Rank 0 may have died since, and its number or its descriptor's may be in use again.
            if _identity(path) != identity:
                raise OSError(f"{path} is no longer rank {group.global_ranks[0]}'s shared memory")
            self._map(os.open(path, os.O_RDWR))
        except OSError as error:
            raise SetupError(
                f"{ranks} can't share memory: {error}. Run them as one user, or use the backend 'relay'."
            ) from error

    def _map(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.memory = mmap.mmap(descriptor, 0)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def _state(self, rank: int) -> int:
        return self._get(rank, _STATE)

    def _get(self, rank: int, word: int) -> int:
        return _WORD.unpack_from(self.memory, _offset(rank, word))[0]

    def _set(self, word: int, value: int) -> None:
        _WORD.pack_into(self.memory, _offset(self.rank, word), value)

    def is_alive(self, rank: int) -> bool:
        found = fcntl.fcntl(
            self._lock_holder, fcntl.F_OFD_GETLK, _LOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, rank, 1, 0)
        )
        # A child that C code has forked still holds its dead parent's lock.
        return _LOCK.unpack(found)[0] != fcntl.F_UNLCK and os.access(f"/proc/{self.pids[rank]}", os.F_OK)


def new_file(nbytes: int) -> int:
    """Return the descriptor of shared memory that has no name, and that only this user may open."""
    with tempfile.TemporaryFile(dir=FOLDER) as file:
        # Claiming the pages now turns a later SIGBUS into an error here.
        os.posix_fallocate(file.fileno(), 0, nbytes)
        return os.dup(file.fileno())


def _offset(rank: int, word: int) -> int:
    return (rank * len(_WORDS) + word) * _WORD.size


def _await_key(group: GroupInfo, key: str) -> None:
    """The store's own wait would keep every other thread away from it."""
    pause, deadline = 0.0002, time.monotonic() + group.timeout.total_seconds()
    while not group.store.check([key]):
        if time.monotonic() > deadline:
            raise RuntimeError("a rank has not joined within the group's timeout")
        time.sleep(pause)
        pause = min(pause * 1.3, 0.05)


def _identity(file: int | str) -> list[int]:
    status = os.stat(file)
    return [status.st_dev, status.st_ino]


def host() -> list[str]:
    """Two processes with the same answer see the same ``/proc``."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return [socket.gethostname(), boot, os.readlink("/proc/self/ns/pid")]


def _let_go_in_child() -> None:
    """A forked child would hold its parent's locks, and so hide its death."""
    while _lock_holders:
        os.close(_lock_holders.pop())


os.register_at_fork(after_in_child=_let_go_in_child)
