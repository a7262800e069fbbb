"""Each operation is MPI's nonblocking call of the same name, so that the engine's timeouts can end a wait."""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Sequence
from typing import Any

from mpi4py import MPI
from torch import Tensor

from accel_plugins import Communicator, GroupInfo, Handle, Message, SetupError

_OPS = {
    "sum": MPI.SUM,
    "product": MPI.PROD,
    "min": MPI.MIN,
    "max": MPI.MAX,
    "band": MPI.BAND,
    "bor": MPI.BOR,
    "bxor": MPI.BXOR,
}
#: The largest tag that every MPI library takes.
_SAFE_TAG = 32767
#: A wait spins for this long, for a low latency, and then sleeps between polls.
_SPIN_SECONDS = 0.002
# MPI can't cancel a collective, and may still write to its buffers.
_never_finished: list[Requests] = []


class Requests:
    """MPI's requests for one call. They hold its buffers.

    :param recvs: The messages of the first requests.
    """

    def __init__(
        self, owner: MpiCommunicator, requests: list[MPI.Request], recvs: Sequence[Message] = ()
    ) -> None:
        self._owner, self._requests, self._recvs = owner, requests, recvs
        self._has_ended = False
        owner.pending.add(self)

    def wait(self, timeout: float) -> bool:
        started = time.monotonic()
        while not self._test():
            if (waited := time.monotonic() - started) >= timeout:
                return False
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(0.0001)
        return True

    def abandon(self) -> None:
        for request in filter(None, self._requests[: len(self._recvs)]):
            request.Cancel()
        if not self._test():
            _never_finished.append(self)

    def _test(self) -> bool:
        statuses = [MPI.Status() for _ in self._requests] if self._recvs else None
        if not self._has_ended and MPI.Request.Testall(self._requests, statuses):
            self._has_ended = True
            self._owner.pending.discard(self)
            for message, status in zip(self._recvs, statuses or (), strict=False):
                message.peer = status.source
        return self._has_ended


class MpiCommunicator(Communicator):
    """One MPI communicator, made of the group's processes in ``MPI_COMM_WORLD``."""

    def __init__(self, group: GroupInfo) -> None:
        super().__init__(group)
        _check_threads()
        ranks = _ranks_in_world(group)
        self.pending: set[Requests] = set()
        everyone = MPI.COMM_WORLD.Get_group()
        members = everyone.Incl(ranks)
        # Only the members make this call. The tag keeps apart groups that threads make at the same time.
        tag = zlib.crc32(f"{group.name}/{group.channel}".encode()) % _SAFE_TAG
        self._comm = MPI.COMM_WORLD.Create_group(members, tag)
        members.Free()
        everyone.Free()

    def transfer(self, sends: Sequence[Message], recvs: Sequence[Message]) -> Handle:
        requests = [
            self._comm.Irecv(_buffer(each.tensor), MPI.ANY_SOURCE if each.peer < 0 else each.peer, each.tag)
            for each in recvs
        ]
        requests += [self._comm.Isend(_buffer(each.tensor), each.peer, each.tag) for each in sends]
        return Requests(self, requests, recvs)

    def broadcast(self, tensor: Tensor, root: int) -> Handle:
        return Requests(self, [self._comm.Ibcast(_buffer(tensor), root)])

    def all_reduce(self, tensor: Tensor, op: str) -> Handle:
        return Requests(self, [self._comm.Iallreduce(MPI.IN_PLACE, _buffer(tensor), _OPS[op])])

    def reduce(self, tensor: Tensor, op: str, root: int) -> Handle:
        sent, result = (MPI.IN_PLACE, _buffer(tensor)) if self.group.rank == root else (_buffer(tensor), None)
        return Requests(self, [self._comm.Ireduce(sent, result, _OPS[op], root)])

    def all_gather(self, output: Tensor, input: Tensor) -> Handle:
        return Requests(self, [self._comm.Iallgather(_buffer(input), _buffer(output))])

    def gather(self, output: Tensor | None, input: Tensor, root: int) -> Handle:
        return Requests(self, [self._comm.Igather(_buffer(input), _buffer(output), root)])

    def scatter(self, output: Tensor, input: Tensor | None, root: int) -> Handle:
        return Requests(self, [self._comm.Iscatter(_buffer(input), _buffer(output), root)])

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str) -> Handle:
        return Requests(self, [self._comm.Ireduce_scatter_block(_buffer(input), _buffer(output), _OPS[op])])

    def all_to_all(self, output: Tensor, input: Tensor) -> Handle:
        return Requests(self, [self._comm.Ialltoall(_buffer(input), _buffer(output))])

    def barrier(self) -> Handle:
        return Requests(self, [self._comm.Ibarrier()])

    def close(self) -> None:
        if MPI.Is_finalized():
            return
        for requests in list(self.pending):
            requests.abandon()
        if not self.pending:
            self._comm.Free()


def _buffer(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.detach().numpy()


def _ranks_in_world(group: GroupInfo) -> list[int]:
    """They differ from the global ranks once the world has shrunk or been reconfigured."""
    rank, size = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
    group.store.set(f"rank/{group.rank}", str(rank))
    ranks = [int(each) for each in group.store.multi_get([f"rank/{each}" for each in range(group.size)])]
    if len(set(ranks)) < group.size or max(ranks) >= size:
        raise SetupError(
            f"to torch this is rank {group.rank} of {group.size}, "
            f"but to {MPI.get_vendor()[0]} rank {rank} of {size}. Start the job with that library's own "
            "mpiexec, or set MPI4PY_LIBMPI to the library of the mpiexec that you use."
        )
    return ranks


def _check_threads() -> None:
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise SetupError(
            "MPI was started without MPI_THREAD_MULTIPLE, and the engine calls it from several threads. "
            "Leave mpi4py.rc.thread_level at its default, and use a library that is built for threads."
        )
