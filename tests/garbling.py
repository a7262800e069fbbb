"""A backend for sim that is right but for the user's messages."""

from accel_plugins import register
from accel_sim import Simccl
from accel_sim.simccl import StreamOrdered


class Garbling(StreamOrdered):
    def transfer(self, sends, recvs):
        super().transfer(sends, recvs)
        for message in recvs if self.group.channel == "p2p" else ():
            message.tensor.zero_()


@register
class Plugin(Simccl):
    name, communicator, default_for_device = "garbling", Garbling, False
    sharing_environment = {"GARBLING_HOST": "host-{rank}"}
