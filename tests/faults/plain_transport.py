"""Registers ``plain``: the least that a vendor can write. Its calls block in C, and nothing frees them."""

from datetime import timedelta

import torch.distributed as dist

import accel_plugins


class PlainCommunicator(accel_plugins.Communicator):
    def __init__(self, group):
        super().__init__(group)
        self.gloo = dist.ProcessGroupGloo(group.store, group.rank, group.size, timedelta(hours=1))

    def transfer(self, sends, recvs):
        works = [self.gloo.send([message.tensor], message.peer, 0) for message in sends]
        works += [self.gloo.recv([message.tensor], message.peer, 0) for message in recvs]
        for work in works:
            work.wait()


@accel_plugins.register
class Plain(accel_plugins.Plugin):
    name = "plain"
    device_type = "cpu"
    communicator = PlainCommunicator
