import torch
import torch.distributed as dist

from accel_plugins.bench.calls import TimedCall
from accel_plugins.bench.plan import COLLECTIVES, Sweep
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
