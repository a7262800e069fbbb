"""The fused operators beyond their cases in the suite: whom they serve, and ranks that disagree."""

import os
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist

from every_backend import on, run_on
from ranks import run_ranks
from toy_backends import init


def operators():
    import torch.distributed._symmetric_memory

    return torch.ops.symm_mem


def gather(shard, weight, group=None):
    name = (group or dist.group.WORLD).group_name
    return operators().fused_all_gather_matmul(shard, [weight], 0, name)[1][0]


def scatter(left, weight, group=None):
    name = (group or dist.group.WORLD).group_name
    return operators().fused_matmul_reduce_scatter(left, weight, "sum", 0, name)


def test_a_group_imports_nothing_for_them_and_other_backends_still_refuse():
    def main(rank, size):
        assert "accel_plugins.one_sided.fused" not in sys.modules
        assert "torch.distributed._symmetric_memory" not in sys.modules
        assert gather(torch.full((1, 1), rank + 1.0), torch.ones(1, 1)).tolist() == [[1], [2]]
        gloo = dist.new_group(backend="gloo")
        for call in (gather, scatter):
            with pytest.raises(
                NotImplementedError, match="no backend for it that is built with accel-plugins"
            ):
                call(torch.eye(2), torch.eye(2), gloo)
        dist.barrier()

    run_ranks(main, 2, "shm")


@pytest.mark.parametrize("is_first", [True, False])
def test_a_vendors_own_kernel_is_kept_whenever_it_is_registered(is_first):
    def main(rank, size):
        operators()
        library = torch.library.Library("symm_mem", "IMPL")
        steps = [
            lambda: library.impl("fused_matmul_reduce_scatter", lambda *_: torch.tensor(7), "CPU"),
            lambda: init("shm", rank, size),
        ]
        for step in steps if is_first else reversed(steps):
            step()
        return scatter(torch.ones(1, 1), torch.ones(1, 1)).item(), gather(torch.eye(1), torch.eye(1)).item()

    assert run_ranks(main, 1) == [(7, 1)]


@pytest.mark.parametrize("call", [gather, scatter])
@pytest.mark.parametrize("pieces", [(1, 2), (2, 3)])
def test_ranks_whose_pieces_are_equal_in_size_but_not_in_number_both_raise(call, pieces):
    def main(rank, size):
        rows = 128 * pieces[rank] * (size if call is scatter else 1)
        with pytest.raises(RuntimeError, match="all_gather"):
            call(torch.ones(rows, 512), torch.ones(512, 512))

    run_ranks(main, 2, "shm", group_timeout=20)


@on("shm", "transport")
def test_a_peers_death_is_the_usual_error(kind):
    def main(rank, device):
        dist.barrier()
        if rank:
            os._exit(3)
        with pytest.raises(dist.DistError, match="all_gather"):
            gather(torch.ones(512, 512), torch.ones(512, 4))

    run_on(kind, main, may_die=[1], group_timeout=20)


def test_the_callers_modes_change_nothing():
    def main(rank, size):
        left, weight = torch.full((1024, 512), 1 + 2**-10), torch.eye(512)
        for mode in (partial(torch.autocast, "cpu"), torch.inference_mode, dist._coalescing_manager):
            with mode():
                results = [call(left[:rows], weight) for rows in (2, 1024) for call in (gather, scatter)]
            assert [each.unique().tolist() for each in results] == [[1 + 2**-10], [2 + 2**-9]] * 2

    run_ranks(main, 2, "shm")


def test_a_gradient_is_refused_and_never_left_out():
    def main(rank, size):
        weight = torch.eye(2, requires_grad=True)
        for call in (gather, scatter):
            with pytest.raises(RuntimeError, match="no derivative"):
                call(torch.ones(2, 2), weight)
            with torch.no_grad():
                assert call(torch.ones(2, 2), weight).eq(1).all()

    run_ranks(main, 1, "shm")
