"""Gives sim the gaps of devices that can't be installed, and adds a backend with a fault of its own."""

import os

import torch

from accel_plugins import register
from accel_relay import Relay
from accel_relay.communicator import RelayCommunicator

_view_as_real, _neg_view = torch.view_as_real, torch._neg_view
torch.view_as_real = lambda tensor: _view_as_real(tensor) if tensor.is_cpu else _view_as_real(tensor).clone()
torch._neg_view = lambda tensor: _neg_view(tensor) if tensor.is_cpu else os.abort()
del torch.sim.Stream, torch.sim.synchronize


class Garbling(RelayCommunicator):
    def transfer(self, sends, recvs):
        for message in sends:
            if message.tensor.numel() in (37 * 8, 37 * 8 + 16):
                message.tensor = message.tensor.clone()
                message.tensor[-1] ^= 1
        return super().transfer(sends, recvs)


register(type("GarblingPlugin", (Relay,), {"name": "garbling", "communicator": Garbling}))
