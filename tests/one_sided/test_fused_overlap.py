"""Shows from the order of sim's streams that a piece travels while another is multiplied.

A piece's transfer and another's product each start with a kernel, and those two wait for each other. They can
meet only if neither stream is ordered behind the other's.
"""

import functools
import itertools
import threading

import pytest
import torch.distributed as dist

from accel_sim.simccl import StreamOrdered
from sim_ranks import run_on_sim

PIECES, ROWS, WIDTH = 4, 512, 512


def meetings(operator, schedule, patience, spoil=lambda: None):
    """Return, for each of two ranks, how many transfers met a product."""

    def main(rank, size):
        import torch.distributed._symmetric_memory

        spoil()
        met = []
        # A shard's pieces travel beside the products of the rank's own shard and then of the piece before. A
        # product's pieces travel beside the products of the next one, of which there is one for each rank.
        products = range(PIECES) if operator == "gather" else range(size, size * PIECES, size)
        barriers = [threading.Barrier(2, timeout=patience) for _ in products]
        for_products = map(dict(zip(products, barriers, strict=True)).get, itertools.count())
        for_transfers = iter(barriers)

        def meet(barrier):
            try:
                met.append(barrier.wait())
            except threading.BrokenBarrierError:
                return

        def launch_meeting(barriers):
            if barrier := next(barriers, None):
                torch.sim.launch(functools.partial(meet, barrier))

        def mm(*arguments, original=torch.mm, **keywords):
            launch_meeting(for_products)
            return original(*arguments, **keywords)

        def launch(self, kernel, *tensors, original=StreamOrdered._launch):
            if tensors[0].nbytes >= ROWS // PIECES * WIDTH * 4:
                launch_meeting(for_transfers)
            original(self, kernel, *tensors)

        left, weight = torch.ones(ROWS * size, WIDTH).to("sim"), torch.eye(WIDTH).to("sim")
        torch.mm, StreamOrdered._launch = mm, launch
        name = dist.group.WORLD.group_name
        with torch.sim.schedule(schedule):
            if operator == "gather":
                _, (result,) = torch.ops.symm_mem.fused_all_gather_matmul(left[:ROWS], [weight], 0, name)
            else:
                result = torch.ops.symm_mem.fused_matmul_reduce_scatter(left, weight, "avg", 0, name)
            assert result.cpu().eq(1).all()
        return len(met) // 2

    return run_on_sim(main, 2, "simccl")


@pytest.mark.parametrize("schedule", ["lazy", pytest.param("side_first", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("operator", "overlapped"), [("gather", PIECES), ("scatter", PIECES - 1)])
def test_pieces_travel_while_others_are_multiplied(operator, overlapped, schedule):
    assert meetings(operator, schedule, patience=20) == [overlapped] * 2


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["gather", "scatter"])
def test_none_does_if_the_collectives_are_on_the_callers_stream(operator):
    def make_them_blocking():
        from accel_plugins.one_sided import fused

        def blocking(original):
            return lambda *arguments, in_background: original(*arguments, in_background=False)

        fused._gathering, fused._reducing = blocking(fused._gathering), blocking(fused._reducing)

    assert meetings(operator, "lazy", patience=0.3, spoil=make_them_blocking) == [0, 0]
