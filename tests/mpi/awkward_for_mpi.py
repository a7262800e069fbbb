"""Cases for ``--cases``, of calls that some MPI library gets wrong or can't take."""

import pytest
import torch
import torch.distributed as dist

from accel_plugins import Case


def cases(setting):
    yield Case(op="awkward_sums", run=wrap_round)
    yield Case(op="awkward_tags", run=refuse_tags)


def wrap_round(context):
    for dtype, value in ((torch.uint8, 200), (torch.int8, 100), (torch.int16, 30000)):
        for op, combine in ((dist.ReduceOp.SUM, torch.add), (dist.ReduceOp.PRODUCT, torch.mul)):
            mine = torch.full([4099], value, dtype=dtype)
            dist.all_reduce(result := mine.clone(), op)
            assert torch.equal(result, combine(mine, mine)), (dtype, op, result.unique())


def refuse_tags(context):
    largest, peer = context.setting.capabilities.max_tag(), 1 - dist.get_rank()
    for tag in (-1, *[largest + 1] * (largest < 2**31 - 1)):
        with pytest.raises(ValueError, match=f"tags go from 0 to {largest}"):
            dist.irecv(torch.zeros(1), peer, tag=tag)
    (dist.send if peer else dist.recv)(torch.ones(1), peer, tag=largest)
