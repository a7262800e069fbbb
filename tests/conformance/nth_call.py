"""A backend that is wrong only from the 40th time that it is given the same tensor."""

import torch.distributed as dist


def _tiring(real):
    def call(tensor, *arguments, **keywords):
        work = real(tensor, *arguments, **keywords)
        tensor.uses = getattr(tensor, "uses", 0) + 1
        if tensor.uses >= 40:
            work and work.wait()
            tensor.zero_()
        return work

    return call


for name in ("all_reduce", "broadcast", "reduce"):
    setattr(dist, name, _tiring(getattr(dist, name)))
