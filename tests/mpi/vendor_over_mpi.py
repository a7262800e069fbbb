"""A vendor's plugin whose module starts MPI as it is imported, and cases that lose a rank."""

import ctypes
import os

from mpi4py import MPI

import accel_plugins
from accel_plugins import Case, Communicator, Plugin


class Blocking(Communicator):
    """Only ``transfer``, which returns when it has finished."""

    def __init__(self, group):
        super().__init__(group)
        self._comm = MPI.COMM_WORLD.Create_group(MPI.COMM_WORLD.group.Incl(group.global_ranks))

    def transfer(self, sends, recvs):
        requests = [self._comm.Irecv(each.tensor.numpy(), each.peer) for each in recvs]
        MPI.Request.Waitall(requests + [self._comm.Isend(each.tensor.numpy(), each.peer) for each in sends])


@accel_plugins.register
class Acme(Plugin):
    """The least that a vendor can write."""

    name = "acme"
    device_type = "cpu"
    default_for_device = False
    communicator = Blocking


def cases(setting):
    yield Case(op="ending", variant="crash", run=lambda context: context.rank or ctypes.string_at(0))
    # Through PyDLL the call keeps the GIL, so no Python in that rank can help.
    yield Case(op="ending", variant="hang", run=lambda context: context.rank and _stick())
    yield Case(op="ending", variant="exit", run=lambda context: context.rank or os._exit(3))
    yield Case(op="afterwards", run=lambda context: None)


def _stick():
    while True:
        ctypes.PyDLL(None).sleep(600)
