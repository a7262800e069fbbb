"""TorchRec's sharded tables, and its exchange for variable batches, give what they give on gloo."""

import functools
import itertools
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from every_backend import run_on

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not find_spec("torchrec"), reason="needs torchrec")]

NAMES, ROWS, WIDTH = ["a", "b"], 10, 8


def numbers(seed, *shape):
    """Whole numbers, whose sums are the same in any order."""
    return torch.randint(-9, 9, shape, generator=torch.Generator().manual_seed(seed)).float()


def train_tables(rank, layout, is_variable):
    """Return the pooled embeddings before and after a step of the optimizer that is fused with backward."""
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan

    places = {
        "table": sharding_plan.table_wise,
        "row": lambda index: sharding_plan.row_wise(),
        "column": lambda index: sharding_plan.column_wise([index, 1 - index]),
    }[layout]
    configs = [torchrec.EmbeddingBagConfig(ROWS, WIDTH, name, feature_names=[name]) for name in NAMES]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 1.0})
    sharder = EmbeddingBagCollectionSharder()
    plan = sharding_plan.construct_module_sharding_plan(
        tables, {name: places(index) for index, name in enumerate(NAMES)}, sharder, 2, 2, "cpu"
    )
    model = DistributedModelParallel(tables, plan=ShardingPlan({"": plan}), sharders=[sharder])
    for index, name in enumerate(NAMES):
        for shard in model.state_dict()[f"embedding_bags.{name}.weight"].local_shards():
            (top, left), (height, width) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            shard.tensor.data.copy_(numbers(index, ROWS, WIDTH)[top : top + height, left : left + width])
    variable = {
        "stride_per_key_per_rank": [[1 + rank], [3 - rank]],
        "inverse_indices": (NAMES, torch.tensor([[0, rank, 0], [0, 1, 2 - rank]])),
    }
    ids, lengths = torch.tensor([rank, 9, 4, 2 + rank, 7]), torch.tensor([2, 1, 0, 2])
    batch = torchrec.KeyedJaggedTensor(NAMES, ids, lengths=lengths, **(variable if is_variable else {}))
    before = model(batch).wait()
    assert before["a"][0].equal(numbers(0, ROWS, WIDTH)[[rank, 9]].sum(0))
    (before.values() * numbers(rank, *before.values().shape)).sum().backward()
    after = model(batch).wait().values()
    assert not after.equal(before.values())
    return before.values().tolist(), after.tolist()


def exchange(rank, device):
    """Rank r holds one feature, of width 4 + 4r, for batches of different sizes."""
    from torchrec.distributed import comm_ops

    sizes = [[3, 0], [1, 2]]  # of each feature, on each rank
    given = numbers(rank, sum(sizes[rank]) * (4 + 4 * rank)).to(device).requires_grad_()
    got = comm_ops.variable_batch_alltoall_pooled(
        given, [[each] for each in sizes[rank]], [each[rank] for each in sizes], [[4], [8]], dist.group.WORLD
    ).wait()
    parts = [numbers(r, sum(sizes[r]) * w).split([n * w for n in sizes[r]]) for r, w in enumerate([4, 8])]
    assert got.cpu().equal(torch.cat([each[rank] for each in parts]))
    got.square().sum().backward()
    return given.grad.tolist()


@functools.cache
def results_on(kind):
    def main(rank, device):
        from torchrec.distributed import comm_ops

        results = {}
        if device == "cpu":  # FBGEMM has no kernels for any other device here
            for case in itertools.product(["table", "row", "column"], [False, True]):
                results[case] = train_tables(rank, *case)
        for is_blocking in (False, True):  # torch.compile takes the blocking form
            comm_ops.set_use_sync_collectives(is_blocking)
            results["exchange", is_blocking] = exchange(rank, device)
        return results

    return run_on(kind, main, env={"LOCAL_WORLD_SIZE": "2"}, timeout=140)


@pytest.mark.parametrize("kind", ["shm", "simccl", "transport", "ccl"])
def test_it_matches_gloo(kind):
    for got, expected in zip(results_on(kind), results_on("gloo"), strict=True):
        assert got == {
            case: result for case, result in expected.items() if kind != "simccl" or "exchange" in case
        }
