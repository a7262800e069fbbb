"""A rank's device is the one that its program chooses, whenever it does so."""

import pytest
import torch
import torch.distributed as dist

import accel_plugins
from losing_ranks import meet
from ranks import run_ranks
from timing import shorten_timeout
from toy_backends import init, store


def run_unbound(function, size=2):
    def main(rank, size):
        from accel_sim import runtime

        runtime.install()
        return function(rank, size)

    return run_ranks(main, size, env={"ACCEL_PLUGINS_SIM": "3"})


def outcome(group=None):
    dist.all_reduce(total := torch.ones(1, device="sim"), group=group)
    device = accel_plugins.get_communicator(group).group.device
    return total.item(), torch.sim.current_device(), device.index, torch.sim.contexts()


@pytest.mark.parametrize("devices", [(1, 0), (0, 0)])
@pytest.mark.parametrize("when", ["before", "after", "after a subgroup"])
def test_a_chosen_device_is_kept_and_no_other_is_touched(devices, when):
    def main(rank, size):
        if when == "before":
            torch.sim.set_device(devices[rank])
        init("simccl", rank, size)
        group = dist.new_group() if "subgroup" in when else None
        if when != "before":
            torch.sim.set_device(devices[rank])
        assert outcome(group) == outcome()
        return outcome(dist.new_group())

    assert run_unbound(main) == [(2, index, index, [index]) for index in devices]


def test_a_barrier_leaves_the_choice_open():
    def main(rank, size):
        init("simccl", rank, size)
        store().set(f"here{rank}", "")
        dist.barrier()
        assert store().check(["here0", "here1"])
        torch.sim.set_device(1 - rank)
        return outcome()[:3]  # torch's own barrier has opened the current device

    assert run_unbound(main) == [(2, 1, 1), (2, 0, 0)]


def test_a_device_that_is_chosen_before_the_group_is_made_stays_the_groups():
    def main(rank, size):
        torch.sim.set_device(rank)
        init("simccl", rank, size)
        torch.sim.set_device(2)
        with pytest.raises(ValueError, match=f"this rank's group is on sim:{rank}"):
            outcome()

    run_unbound(main)


def test_a_first_collective_names_the_rank_that_never_comes_to_connect():
    def main(rank, size):
        init("simccl", rank, size)
        if rank == 0:
            shorten_timeout(dist.group.WORLD, 0.3)
            with pytest.raises(dist.DistBackendError, match=r"never arrived: \[1\]"):
                outcome()
        meet("done", rank, range(size))

    run_unbound(main)


def test_a_barrier_that_meets_another_first_collective_is_a_mismatch():
    def main(rank, size):
        init("simccl", rank, size, seconds=3600)
        with pytest.raises(dist.DistBackendError, match="mismatch in the collective with sequence number 1"):
            dist.barrier() if rank else outcome()
        meet("raised", rank, range(size))

    run_unbound(main)


def test_a_first_call_does_not_wait_for_the_program_of_a_peer_that_has_chosen():
    def main(rank, size):
        torch.sim.set_device(rank)
        init("simccl", rank, size)
        if rank == 1:
            store().wait(["started"])
        work = dist.all_reduce(total := torch.ones(1, device="sim"), async_op=True)
        store().set("started", "")
        return work.wait() and total.item()

    assert run_unbound(main) == [2, 2]


def test_a_rank_that_chooses_nothing_gets_its_local_ranks():
    def main(rank, size):
        init("simccl", rank, size)
        return outcome()

    assert run_unbound(main) == [(2, 0, 0, [0]), (2, 1, 1, [1])]


def test_device_0_is_kept_in_a_subgroup_of_another_backends_world():
    def main(rank, size):
        torch.sim.set_device(1 - rank)
        init("relay", rank, size)
        group = dist.new_group([1], backend="simccl")
        return rank and outcome(group)

    assert run_unbound(main)[1] == (1, 0, 0, [0])


def test_a_rank_that_never_uses_its_device_holds_up_no_message():
    def main(rank, size):
        init("simccl", rank, size)
        if rank == 2:
            return store().wait(["received"])
        (dist.recv if rank else dist.send)(tensor := torch.full([1], 7 - rank, device="sim"), 1 - rank)
        store().set("received", "")
        return tensor.item()

    assert run_unbound(main, 3) == [7, 7, None]


def test_a_first_call_may_be_a_message_that_a_third_rank_has_no_part_in():
    def main(rank, size):
        init("simccl", rank, size)
        torch.sim.set_device(2 - rank)
        tensor = torch.full([1], rank, device="sim")
        if rank == 2:
            store().wait(["received"])
        elif rank == 0:
            dist.send(tensor, 1)
        else:
            dist.recv(tensor, 0)
            store().set("received", str(tensor.item()))
        with pytest.raises(ValueError, match=f"this rank's group is on sim:{2 - rank}"):
            outcome(), dist.all_reduce(torch.empty(0, device=f"sim:{(3 - rank) % 3}"))
        return tensor.item()

    assert run_unbound(main, 3) == [0, 0, 2]
