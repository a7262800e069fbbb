import hashlib
import math

import pytest
import torch
import torch.distributed as dist

import accel_plugins
from collective_checks import check_collectives
from ranks import run_ranks
from sim_ranks import MINIMAL, NARROW, run_on_sim
from toy_backends import toy

CALLS = {
    "broadcast": lambda whole, part, rank: dist.broadcast(whole, 1),
    "all_reduce": lambda whole, part, rank: dist.all_reduce(whole),
    "reduce": lambda whole, part, rank: dist.reduce(whole, 1),
    "all_gather": lambda whole, part, rank: dist.all_gather(list(whole), part),
    "gather": lambda whole, part, rank: dist.gather(part, list(whole) if rank == 1 else None, 1),
    "scatter": lambda whole, part, rank: dist.scatter(part, list(whole) if rank == 1 else None, 1),
    "reduce_scatter": lambda whole, part, rank: dist.reduce_scatter(part, list(whole)),
    "all_to_all": lambda whole, part, rank: dist.all_to_all_single(whole, whole.clone()),
    "barrier": lambda whole, part, rank: dist.barrier(),
}


def traffic(rank, size, count):
    """Return the batches that each collective gives the vendor."""
    batches, seen = accel_plugins.get_communicator().batches, {}
    for name, call in CALLS.items():
        call(torch.ones(size, count), torch.ones(count), rank)
        seen[name], batches[:] = list(batches), []
    return seen


@pytest.mark.parametrize("size", [1, 2, 3, 5, 9])
def test_transfer_alone_gives_every_collective(size):
    run_ranks(check_collectives, size, "toy", plugins=[toy()])


def test_small_messages_take_a_logarithmic_number_of_sends():
    for seen in run_ranks(lambda rank, size: traffic(rank, size, 2), 9, "toy", plugins=[toy()]):
        for name, batches in seen.items():
            sizes = [nbytes for batch in batches for side in batch for nbytes in side]
            assert 1 <= len(sizes) <= 4 * math.ceil(math.log2(9)), name  # half are the comparison's


def test_large_messages_cross_the_wire_as_few_times_as_they_can():
    size, count = 4, 600_000
    part = count * 4
    optimal = dict.fromkeys(CALLS, 3 * part) | {
        "broadcast": 4 * part,
        "all_reduce": 6 * part,
        "reduce": 4 * part,
    }
    for seen in run_ranks(lambda rank, size: traffic(rank, size, count), size, "toy", plugins=[toy()]):
        for name, batches in seen.items():
            assert sum(sum(sends) for sends, _ in batches) <= optimal[name] * 1.001, name


@pytest.mark.parametrize("backend", ["toy", "shm"])
def test_a_reduction_gives_the_same_bits_on_every_rank_in_rank_order(backend):
    def main(rank, size):
        for count in (5, 2_000_003):
            values = torch.randn(size, count, generator=torch.Generator().manual_seed(count))
            dist.all_reduce(mine := values[rank].clone())
            assert torch.equal(mine, values[0] + values[1] + values[2])

    run_ranks(main, 3, backend, plugins=[toy()])


def check_exact_reductions(rank, size, count):
    """Partial results must lose nothing, whichever ranks they are over."""
    generator = torch.Generator().manual_seed(count)
    shape, ops = (size, size * count), dist.ReduceOp
    bits = torch.randint(-(2**62), 2**62, shape, generator=generator)
    eighths = torch.randint(-8, 9, shape, generator=generator) / 8
    # Small values are lost beside the large one, unless the sum is wide.
    lopsided = torch.where(torch.arange(size)[:, None] == torch.arange(size * count) % size, 256.0, 1.0)
    factors, integers = torch.where(eighths > 0.5, 1.5, -1.0), bits >> 32
    for values, dtype, op, expected in [
        (lopsided, torch.bfloat16, ops.SUM, lopsided.sum(0)),
        (eighths, torch.float8_e4m3fn, ops.SUM, eighths.sum(0)),
        (eighths * 60_000, torch.float16, ops.AVG, (eighths * 60_000).half().float().sum(0) / size),
        (factors, torch.bfloat16, ops.PRODUCT, factors.prod(0)),
        (eighths, torch.float16, ops.MIN, eighths.amin(0)),
        (integers, torch.int32, ops.AVG, integers.sum(0).div(size, rounding_mode="trunc")),
        (bits % 2**32, torch.uint32, ops.MAX, (bits % 2**32).amax(0)),
        (bits, torch.int64, ops.SUM, bits.sum(0)),
        (eighths == 1, torch.bool, ops.SUM, (eighths == 1).any(0)),
    ]:
        mine, expected = values[rank].to(dtype), expected.to(dtype).view(torch.uint8)
        dist.all_reduce(everywhere := mine.clone(), op)
        dist.reduce(at_root := mine.clone(), 2, op)
        dist.reduce_scatter_tensor(share := mine.new_empty(count), mine, op)
        assert torch.equal(everywhere.view(torch.uint8), expected), (dtype, op)
        assert torch.equal(at_root.view(torch.uint8), expected if rank == 2 else mine.view(torch.uint8))
        assert torch.equal(share.view(torch.uint8), expected.view(size, -1)[rank]), (dtype, op)
    dist.all_reduce(inexact := torch.randn(size * count, generator=generator.manual_seed(rank)))
    return hashlib.sha256(inexact.numpy()).hexdigest()


@pytest.mark.parametrize("counts", [(3, 3301), pytest.param((33_001,), marks=pytest.mark.slow)])
def test_a_larger_groups_reductions_are_exact_and_alike_on_every_rank(counts):
    def main(rank, size):
        return tuple(check_exact_reductions(rank, size, count) for count in counts)

    assert len(set(run_ranks(main, 10, "toy", plugins=[toy()]))) == 1


def test_in_place_forms_and_odd_views():
    def main(rank, size):
        whole = torch.zeros(size, 4)
        whole[rank] = rank + 1
        dist.all_gather_into_tensor(whole, whole[rank])
        assert whole[:, 0].tolist() == [1, 2]
        dist.reduce_scatter_tensor(whole[rank], whole.view(-1))
        assert whole[rank, 0] == 2 * (rank + 1)
        values = torch.tensor([10 * rank, 10 * rank + 1])
        dist.all_to_all_single(values, values)
        assert values.tolist() == [rank, 10 + rank]
        lone = torch.full((1, 3), rank)[:, 1]
        dist.broadcast(lone, 1)
        assert lone.item() == 1

    run_ranks(main, 2, "toy", plugins=[toy()])


def test_a_collective_does_not_disturb_autograd():
    def main(rank, size):
        weight = torch.ones(3, requires_grad=True)
        loss = (weight * weight).sum()
        dist.broadcast(weight, 0)
        dist.all_reduce(weight, dist.ReduceOp.MAX, async_op=True).wait()
        loss.backward()
        assert weight.grad.tolist() == [2, 2, 2]

    run_ranks(main, 2, "toy", plugins=[toy()])


def test_sparse_tensors_add_up_whatever_entries_each_rank_has():
    def main(rank, size):
        dense = (
            torch.arange(24.0).view(size, 4, 2) * (torch.arange(4) < torch.arange(size)[:, None])[..., None]
        )
        for sparse_dimensions in (1, 2):
            work = dist.all_reduce(mine := dense[rank].to_sparse(sparse_dimensions), async_op=True)
            assert torch.equal(work.get_future().wait()[0].to_dense(), dense.sum(0))
            assert torch.equal(mine.to_dense(), dense.sum(0))
        dist.all_reduce(nothing := torch.zeros(3).to_sparse())
        assert nothing.to_dense().tolist() == [0, 0, 0]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(4, 1, sparse=True))
        (model(torch.tensor([0, rank])).sum() * size).backward()
        assert model.module.weight.grad.to_dense().flatten().tolist() == [4, 1, 1, 0]

    run_ranks(main, 3, "shm")


@pytest.mark.heavy
@pytest.mark.parametrize("profile", [{}, MINIMAL, NARROW], ids=["streams", "minimal", "narrow"])
def test_a_larger_group_of_devices_compares_its_calls_and_rounds_once(profile):
    def main(rank, size):
        for count in (9, 40_005):
            values = torch.where(torch.arange(size)[:, None] == torch.arange(count) % size, 256.0, 1.0)
            for op, expected in (
                (dist.ReduceOp.AVG, values.mean(0)),
                (dist.ReduceOp.PRODUCT, values.prod(0)),
            ):
                dist.all_reduce(mine := values[rank].bfloat16().to(f"sim:{rank}"), op, async_op=True).wait()
                assert torch.equal(mine.cpu(), expected.bfloat16())
        with pytest.raises(dist.DistBackendError, match=r"rank 0 \(and 1-7\)"):
            dist.all_reduce(torch.ones(1 + rank // 8).to(f"sim:{rank}"))

    run_on_sim(main, 9, "simccl", env={"ACCEL_PLUGINS_CHECK": "1", **profile}, timeout=280, group_timeout=200)
