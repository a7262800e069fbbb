import pytest
import torch
import torch.distributed as dist

from accel_plugins.bench.calls import TimedCall
from accel_plugins.bench.patterns import LARGEST, PERIOD, Patterns
from accel_plugins.bench.plan import COLLECTIVES, ITEM_SIZES, Cell, Sweep
from ranks import run_ranks


def test_the_check_passes_a_right_call_and_catches_one_that_does_nothing():
    moving_data = [name for name in COLLECTIVES if name != "barrier"]
    cells = Sweep(collectives=moving_data, sizes=[30_000], dtypes=["int8", "bfloat16"], roots=[1]).cells(3)
    cells += Sweep(collectives=["all_gather", "reduce_scatter"], sizes=[30_000], in_place=True).cells(3)
    cells += Sweep(collectives=["all_reduce"], sizes=[5000], reduce_ops=["prod", "min", "max"]).cells(3)

    def count_wrong(rank, world_size):
        calls = [TimedCall(cell, rank, world_size, torch.device("cpu")) for cell in cells]
        return [(call.check(call.bind(dist.group.WORLD), 1), call.check(lambda: None, 2)) for call in calls]

    for cell, by_rank in zip(cells, zip(*run_ranks(count_wrong, 3, "gloo"), strict=True), strict=True):
        after_the_call, after_nothing = map(sum, zip(*by_rank, strict=True))
        assert after_the_call == 0, cell
        assert after_nothing > cell.count / 2, cell


@pytest.mark.parametrize("world_size", [1, 2, 7, 120, 121, 1000])
@pytest.mark.parametrize("op", ["sum", "prod"])
def test_reductions_are_exact_in_every_dtype(world_size, op):
    for dtype in ITEM_SIZES:
        patterns = Patterns(Cell("all_reduce", 0, PERIOD, dtype, op), world_size, seed=0)
        total = patterns.of(0, PERIOD)
        for rank in range(1, world_size):
            total = total + patterns.of(rank, PERIOD) if op == "sum" else total * patterns.of(rank, PERIOD)
        assert torch.equal(total, patterns.reduced(PERIOD))
        assert 0 < total.min() <= total.max() <= LARGEST
