"""``dist._reconfigure`` and ``merge_remote_group``, beyond the scenarios of the faults level."""

from datetime import timedelta

import pytest
import torch.distributed as dist

from accel_plugins import create_group, lost_ranks
from accel_plugins.bridge import patches
from losing_ranks import die, gathered, meet
from ranks import run_ranks
from sim_ranks import on_every_backend, run_on
from toy_backends import init, store

reconfigures = pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="this torch can't reconfigure")


def handles_of(rank, ranks, group=None, name="handle"):
    store().set(f"{name}{rank}", dist._get_reconfigure_handle(group))
    return [store().get(f"{name}{each}").decode() for each in ranks]


@reconfigures
def test_a_rank_that_dies_before_it_joins_is_named_and_left_out():
    def main(rank, size):
        init("shm", rank, size, seconds=3600, enable_reconfigure=True)
        for call in (dist.barrier, lost_ranks):
            with pytest.raises(dist.DistBackendError, match="Call _reconfigure first"):
                call()
        handles = handles_of(rank, [3, 2, 1, 0])
        if rank == 2:
            die()
        with pytest.raises(dist.DistBackendError, match=r"ranks \[1\] are lost"):
            dist._reconfigure(1, handles)
        (lost,) = lost_ranks()
        with pytest.raises(dist.DistBackendError, match="Call _reconfigure again"):
            dist.shrink_group([lost])
        del handles[lost]
        work = dist._reconfigure(2, handles)
        assert work.wait() and work.is_completed() and gathered(rank) == [3, 1, 0]
        assert dist.get_process_group_ranks(dist.group.WORLD) == [0, 1, 2]
        return dist.get_rank(), dist.get_world_size()

    assert run_ranks(main, 4, may_die=[2], timeout=90) == [(2, 3), (1, 3), None, (0, 3)]


@reconfigures
@on_every_backend
def test_a_rank_that_rejoins_makes_groups_with_the_others_and_a_subgroup_reconfigures(backend):
    def main(rank, device):
        handles = handles_of(rank, range(3))
        if rank:
            dist._reconfigure(1, handles[1:], timeout=timedelta(seconds=50))
            assert gathered(rank, dist.new_group(), device) == [1, 2]
        dist._reconfigure(2, set(handles))
        group = dist.new_group()
        assert gathered(rank, group, device) == [0, 1, 2]
        handles = handles_of(rank, [2, 1], group, "subgroup")
        if rank:
            dist._reconfigure(1, handles, group)
            assert dist.get_process_group_ranks(group) == [2, 1] == gathered(rank, group, device)
            assert dist.get_rank(group) == 2 - rank
        meet("done", rank, range(3))

    run_on(backend, main, 3)


@reconfigures
def test_worlds_under_different_prefixes_become_one_that_can_make_groups():
    def main(rank, size):
        own = dist.PrefixStore(f"job{rank}", store())
        dist.init_process_group("shm", store=own, rank=0, world_size=1, enable_reconfigure=True)
        dist._reconfigure(1, handles_of(rank, range(2)))
        return gathered(rank, dist.new_group(timeout=timedelta(seconds=60)))

    assert run_ranks(main, 2) == [[0, 1]] * 2


@reconfigures
def test_bad_arguments_are_refused_and_leave_the_group_working():
    def main(rank, size):
        handles = handles_of(rank, range(2))
        for bad in ([], [handles[1 - rank]], [*handles, handles[0]]):
            with pytest.raises(ValueError, match="this rank's own, and none of them twice"):
                dist._reconfigure(1, bad)
        with pytest.raises(ValueError, match="'gloo:0' is no handle of shm"):
            dist._reconfigure(1, [*handles, "gloo:0"])
        assert gathered(rank) == [0, 1]
        if rank == 0:
            dist._reconfigure(7, handles[:1])
        with pytest.raises(RuntimeError, match="7 was already used"):  # though only rank 0 knows it
            dist._reconfigure(7, handles)

    run_ranks(main, 2, "shm")


@reconfigures
def test_torch_still_has_the_fault_that_is_patched():
    def main(rank, size):
        apply = patches.apply
        patches.apply = lambda name: name.startswith("reconfiguring:") or apply(name)
        init("shm", rank, size, enable_reconfigure=True)
        dist._reconfigure(1, [dist._get_reconfigure_handle()])
        return dist.get_world_size()

    assert run_ranks(main, 2) == [2, 2]


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "merge_remote_group"), reason="this torch can't merge")
@on_every_backend
def test_two_worlds_merge(backend):
    def main(rank, device):
        side = min(rank, 1)
        own = dist.PrefixStore(f"side{side}", store())
        group = create_group(backend, store=own, rank=rank - side, size=1 + side, device=device)
        meeting, timeout = dist.PrefixStore("merge", store()), timedelta(seconds=60)
        merged = group.merge_remote_group(meeting, 3, timeout)
        order = gathered(rank, merged, device)
        assert sorted(order) == [0, 1, 2] and order[merged.rank()] == rank and lost_ranks(merged) == []
        assert gathered(rank, group, device) == [[0], [1, 2]][side]
        with pytest.raises(ValueError, match="Give each merge a store or a prefix of its own"):
            group.merge_remote_group(meeting, 3, timeout)
        meet("done", rank, range(3))

    run_on(backend, main, 3)
