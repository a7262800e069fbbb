"""``dist.shrink_group``. The faults level has the plain case, and benchmarks/soak.py times it."""

import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import accel_plugins
from accel_plugins import lost_ranks
from accel_plugins.bridge import membership, patches
from accel_plugins.bridge.backend import EngineBackend
from losing_ranks import NEVER, die, expect_failure, gathered, meet
from ranks import run_ranks
from sim_ranks import run_on, run_on_sim
from toy_backends import TransferOnly, init, toy

pytestmark = pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="this torch can't shrink a group")


@pytest.mark.parametrize("backend", ["shm", pytest.param("relay", marks=pytest.mark.slow), "simccl"])
def test_a_subgroup_and_then_the_world_go_on_without_a_dead_rank(backend):
    def main(rank, device):
        name, group, pair = dist.group.WORLD.name(), dist.new_group([1, 2, 3]), dist.new_group([0, 1])
        meet("made", rank, range(4))
        if rank == 2:
            die()
        if rank:
            expect_failure(group)
            group = dist.shrink_group(lost_ranks(group), group)
            assert dist.get_process_group_ranks(group) == [1, 3] == gathered(rank, group, device)
            assert (dist.get_rank(group), dist.get_backend(group)) == (rank // 2, backend)
        # Its name depends on how many groups each rank has counted.
        later = dist.new_group([0, 3])
        assert rank == 1 or gathered(rank, later, device) == [0, 3]
        meet("subgroups", rank, [0, 1, 3])
        if rank == 0:  # only the other's shrink ends this wait
            expect_failure(pair)

        world = dist.shrink_group(lost_ranks())
        assert world is dist.group.WORLD and (world.name(), dist.get_backend()) == (name, backend)
        assert accel_plugins.get_communicator().group.device == torch.device(device)
        assert (dist.get_rank(), dist.get_process_group_ranks(world)) == (min(rank, 2), [0, 1, 2])
        assert gathered(rank, None, device) == [0, 1, 3] and lost_ranks() == []
        dist.broadcast(value := torch.full([1], rank, device=device), src=2)
        last = dist.new_group([1, 2])
        assert value.item() == 3 and (rank == 0 or gathered(rank, last, device) == [1, 3])
        meet("done", rank, [0, 1, 3])
        dist.destroy_process_group()

    run_on(backend, main, 4, may_die=[2], **NEVER)


@pytest.mark.parametrize(
    "moment", ["before it comes", pytest.param("as it connects", marks=pytest.mark.slow)]
)
def test_a_second_death_is_an_error_and_then_a_second_shrink(moment):
    class Fragile(TransferOnly):
        def __init__(self, group):
            if group.size == 3 and group.rank == 0:
                die()
            super().__init__(group)

    def main(rank, size):
        meet("made", rank, range(4))
        if rank == 3 or (rank == 0 and moment == "before it comes"):
            die()
        with pytest.raises(dist.DistBackendError, match=r"the shrink failed, because ranks \[0\] are lost"):
            dist.shrink_group([3])
        with pytest.raises(dist.DistBackendError, match="given up for a shrink"):
            dist.barrier()
        while (lost := lost_ranks()) != [0, 3]:
            assert lost == [0]
        dist.shrink_group(lost)
        return gathered(rank)

    results = run_ranks(main, 4, "toy", plugins=[toy(Fragile)], may_die=[0, 3], **NEVER)
    assert results == [None, [1, 2], [1, 2], None]


def test_a_second_death_ends_the_wait_for_started_work_and_for_the_new_groups_ranks():
    def main(rank, size):
        meet("made", rank, range(4))
        if rank == 2:
            membership.Group = lambda *_: die()
        if rank == 3:
            die()
        dist.all_reduce(torch.ones(1), async_op=True)  # this backend would wait for the timeout
        with pytest.raises(dist.DistBackendError, match=r"ranks \[2\] are lost"):
            dist.shrink_group([3])
        while any(thread.name.endswith("regroup") for thread in threading.enumerate()):
            time.sleep(0.01)
        meet("done", rank, range(2))

    run_ranks(main, 4, "toy", plugins=[toy()], may_die=[2, 3], **NEVER)


def test_survivors_on_other_islands_learn_who_was_lost_and_go_on():
    def main(rank, size):
        os.environ["ACCEL_PLUGINS_ISLAND"] = "aabb"[rank]
        init("shm", rank, size, seconds=3600)
        meet("made", rank, range(4))
        if rank == 0:
            die()
        expect_failure()
        dist.shrink_group(lost := lost_ranks())
        return lost, gathered(rank), accel_plugins.get_communicator().group.size if rank > 1 else None

    results = run_ranks(main, 4, may_die=[0])
    assert results == [None, *(([0], [1, 2, 3], island) for island in (None, 2, 2))]


def test_started_work_ends_first_and_survivors_that_disagree_can_try_again():
    def main(rank, size):
        group = dist.new_group()
        time.sleep(0.2 * (rank == 2))
        dist.all_reduce(value := torch.ones(1), group=group, async_op=True)
        if rank != 2:
            dist.shrink_group([2], group)
            assert value.item() == 3
        dist.barrier()
        if rank == 0:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
            with pytest.raises(dist.DistBackendError, match=r"timed out after 0.2 s. .*never arrived: \[2\]"):
                dist.shrink_group([1])
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=60))
            alone = accel_plugins.create_group("shm", store=dist.HashStore(), rank=0, size=1)
            with pytest.raises(ValueError, match="only on the ranks that stay"):
                alone._get_backend(torch.device("cpu")).shrink([0])
        return rank != 2 and gathered(rank, dist.shrink_group([2]))

    assert run_ranks(main, 3, "shm") == [[0, 1], [0, 1], False]


def test_a_bound_world_keeps_its_device_and_its_gloo():
    def main(rank, size):
        device = accel_plugins.init_process_group(init_method=os.environ["INIT_METHOD"], cpu_backend="gloo")
        bound, config = dist.group.WORLD.bound_device_id, dist.get_backend_config()
        dist.new_group(backend="gloo")
        meet("made", rank, range(3))
        if rank:
            world = dist.shrink_group([0])
            assert (world.bound_device_id, dist.get_backend_config()) == (bound, config)
            assert gathered(rank, None, device) == gathered(rank) == [1, 2]
            assert gathered(rank, dist.new_group(backend="gloo")) == [1, 2]
            meet("done", rank, [1, 2])

    run_on_sim(main, 3)


def test_torch_still_has_the_fault_that_is_patched():
    def main(rank, size):
        apply = patches.apply
        patches.apply = lambda name: name.startswith("shrinking:") or apply(name)
        EngineBackend.supports_shrinking = True
        init("shm", rank, size)
        return rank and (dist.shrink_group([0]).name(), dist.get_process_group_ranks(dist.group.WORLD))

    assert run_ranks(main, 2)[1] == ("gloo", [1])
