"""gloo under other names, with refusals that are not what they seem."""

import torch
import torch.distributed as dist

import accel_plugins
from conformance.stand_ins import Alias


class Refusing(Alias):
    """Declares nothing. ``refusal`` returns the exception for a call, if there is to be one."""

    def bind(self, local_rank):
        for name in ("all_reduce", "broadcast"):
            setattr(dist, name, self._refusing(getattr(dist, name)))
        return super().bind(local_rank)

    def _refusing(self, function):
        def call(tensor, *arguments, **keywords):
            if error := self.refusal(tensor):
                raise error
            return function(tensor, *arguments, **keywords)

        return call


@accel_plugins.register
class Dead(Refusing):
    """No call works."""

    name = "dead"

    def refusal(self, tensor):
        return RuntimeError("DMA engine fault")


@accel_plugins.register
class TwoFaced(Refusing):
    """The ranks raise different errors."""

    name = "two_faced"

    def refusal(self, tensor):
        return (TypeError, MemoryError)[dist.get_rank()]("no") if tensor.dtype == torch.int32 else None


@accel_plugins.register
class OneSided(Refusing):
    """Rank 0 raises, and the other carries on."""

    name = "one_sided"

    def refusal(self, tensor):
        return TypeError("no") if tensor.numel() == 0 and dist.get_rank() == 0 else None

    def _refusing(self, function):
        return super()._refusing(
            lambda tensor, *a, **k: function(tensor, *a, **k) if tensor.numel() else None
        )


@accel_plugins.register
class Sulking(Refusing):
    """After one refusal no call works."""

    name = "sulking"
    has_refused = False

    def refusal(self, tensor):
        self.has_refused |= tensor.dtype == torch.int32
        return TypeError("no") if self.has_refused else None
