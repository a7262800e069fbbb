"""Small backends for testing the engine. ``shm`` moves their bytes."""

import os
from datetime import timedelta

import torch.distributed as dist

from accel_plugins import Capabilities, Communicator, Plugin
from accel_shm.communicator import ShmCommunicator


class TransferOnly(Communicator):
    """Has nothing but ``transfer``, and notes each batch as (bytes sent, bytes received)."""

    def __init__(self, group):
        super().__init__(group)
        self.inner = ShmCommunicator(group)
        self.batches = []

    def transfer(self, sends, recvs):
        self.batches.append(tuple([each.tensor.nbytes for each in side] for side in (sends, recvs)))
        return self.inner.transfer(sends, recvs)

    def close(self):
        self.inner.close()


def toy(communicator=TransferOnly, name="toy", **capabilities):
    members = {"communicator": communicator, "capabilities": Capabilities(**capabilities)}
    return type("Toy", (Plugin,), {"name": name, "device_type": "cpu", **members})


def init(backend, rank, size, seconds=60, **options):
    dist.init_process_group(
        backend, os.environ["INIT_METHOD"], timedelta(seconds=seconds), size, rank, **options
    )


def store():
    """A way for ranks to signal each other that doesn't use the backend."""
    return dist.FileStore(os.environ["INIT_METHOD"].removeprefix("file://") + ".signals")
