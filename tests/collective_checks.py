"""One quick pass over the collectives, for tests that can't afford the conformance suite."""

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

REDUCTIONS = {
    ReduceOp.SUM: lambda rows: rows.sum(0),
    ReduceOp.PRODUCT: lambda rows: rows.prod(0),
    ReduceOp.MIN: lambda rows: rows.amin(0),
    ReduceOp.MAX: lambda rows: rows.amax(0),
}


def assert_equal(got, expected):
    assert got.tolist() == expected.tolist(), f"{got} is not {expected}"


def check_collectives(rank, size):
    generator = torch.Generator().manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16, torch.int32, torch.int8):
        everyone = torch.randint(-4, 5, (size, size, 7), generator=generator).to(dtype)
        _check_movement(rank, size, everyone)
        for op, reduction in REDUCTIONS.items():
            _check_reduction(rank, size, everyone, op, reduction(everyone).to(dtype))
    _check_what_libraries_lack(rank, size)


def _check_movement(rank, size, everyone):
    mine, root = everyone[rank], size - 1
    output = mine.clone()
    dist.broadcast(output, root)
    assert_equal(output, everyone[root])
    dist.all_to_all_single(output, mine)
    assert_equal(output, everyone[:, rank])
    dist.all_gather(list(output), mine[0])
    assert_equal(output, everyone[:, 0])
    dist.gather(mine[-1], list(output) if rank == root else None, root)
    assert_equal(output, everyone[:, -1 if rank == root else 0])
    dist.scatter(output[0], list(mine) if rank == root else None, root)
    assert_equal(output[0], everyone[root, rank])
    ring = [
        dist.P2POp(dist.irecv, output, (rank - 1) % size),
        dist.P2POp(dist.isend, mine, (rank + 1) % size),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert_equal(output, everyone[rank - 1])


def _check_reduction(rank, size, everyone, op, expected):
    output = everyone[rank].clone()
    dist.reduce(output, size - 1, op)
    assert_equal(output, expected if rank == size - 1 else everyone[rank])
    dist.reduce_scatter(output[0], list(everyone[rank]), op)
    assert_equal(output[0], expected[rank])
    output = everyone[rank].clone()
    dist.all_reduce(output, op)
    assert_equal(output, expected)


def _check_what_libraries_lack(rank, size):
    dist.barrier()
    for value, op, expected in [
        (torch.tensor([True, rank == 0, False]), ReduceOp.SUM, [True, True, False]),
        (torch.tensor([2.0 * rank]), ReduceOp.AVG, [size - 1.0]),
        (torch.tensor([1 << rank]), ReduceOp.BOR, [2**size - 1]),
        (torch.tensor([2**58 + 1]), ReduceOp.SUM, [size * (2**58 + 1)]),
    ]:
        dist.all_reduce(value, op)
        assert value.tolist() == expected
    uneven = torch.empty(size * rank)
    dist.all_to_all_single(
        uneven, torch.full([sum(range(size))], float(rank)), [rank] * size, list(range(size))
    )
    assert uneven.tolist() == [peer for peer in range(size) for _ in range(rank)]
