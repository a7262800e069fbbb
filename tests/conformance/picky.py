"""gloo, but an all_reduce of strided float16 in a subgroup gives zeros."""

import torch
import torch.distributed as dist

dist.Backend.register_backend("picky", dist.ProcessGroupGloo, devices=["cpu"])
_all_reduce = dist.all_reduce


def all_reduce(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
    dense = tensor.contiguous()
    work = _all_reduce(dense, op, group, async_op=True)
    work.wait()
    is_hit = tensor.dtype == torch.float16 and not tensor.is_contiguous() and group is not dist.group.WORLD
    tensor.copy_(torch.zeros_like(dense) if is_hit else dense)
    return work if async_op else None


def cases(setting):
    from accel_plugins.conformance.calls import CallSpec
    from accel_plugins.conformance.operations import case_for

    for dtype in ("float16", "float64"):
        for layout in ("dense", "strided"):
            for ranks in (None, (1,), (1, 0)):
                for shape in ((5, 13), (40, 50)):
                    yield case_for(
                        CallSpec("all_reduce", dtype, shape, "max", layout=layout, asynchronous=True), ranks
                    )


dist.all_reduce = all_reduce
