"""A batch holds back only the calls of the thread that has opened it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from ranks import COMPILED, IN_PYTHON
from sim_ranks import run_on


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize(
    ("backend", "env"),
    [("shm", COMPILED), ("shm", IN_PYTHON), ("relay", {}), ("simccl", {})],
    ids=["shm-compiled", "shm-python", "relay", "simccl"],
)
def test_another_threads_collectives_run_while_a_batch_of_messages_is_open(backend, env):
    def main(rank, device):
        def collectives():
            total, gathered, part = (torch.ones(length, device=device) for length in (1, 2, 1))
            dist.all_reduce(total)
            dist.all_gather_into_tensor(gathered, total)
            dist.reduce_scatter_tensor(part, gathered, async_op=True).wait()
            return total.tolist(), gathered.tolist(), part.tolist()

        dist.all_reduce(received := torch.zeros(1, device=device))
        with dist._coalescing_manager(device=received.device):
            dist.isend(torch.full([1], 7.0, device=device), 1 - rank)
            assert on_another_thread(collectives) == ([2], [2, 2], [4])
            dist.irecv(received, 1 - rank)
        assert received.item() == 7

    run_on(backend, main, env=env)


def test_a_callback_reduces_while_the_program_is_in_a_batch():
    def main(rank, device):
        bystander, is_open, total = dist.new_group(backend="gloo"), threading.Event(), torch.ones(1)

        def callback(_):
            assert is_open.wait(30)
            dist.all_reduce(total)
            return total.item()

        # Rank 0's operation can't end before this, so its callback runs on the group's thread.
        if rank == 0:
            future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(callback)
        dist.barrier(bystander)
        if rank == 0:
            with dist._coalescing_manager(device=total.device):
                is_open.set()
                return future.wait()
        is_open.set()
        return dist.all_reduce(torch.ones(1), async_op=True).get_future().then(callback).wait()

    assert run_on("shm", main) == [2, 2]


def test_two_threads_have_a_batch_each():
    def main(rank, device):
        def batch(tensor, meanwhile=lambda: None):
            with dist._coalescing_manager():
                dist.all_reduce(tensor)
                meanwhile()
                assert tensor.item() == 1
            assert tensor.item() == 2

        batch(torch.ones(1), lambda: on_another_thread(lambda: batch(torch.ones(1))))
        assert not dist.distributed_c10d._world.pg_coalesce_state

    run_on("shm", main)


def test_a_batch_may_be_ended_by_another_thread():
    def main(rank, device):
        (block := dist._coalescing_manager()).__enter__()
        dist.all_reduce(total := torch.ones(1))
        on_another_thread(lambda: block.__exit__(None, None, None))
        return total.item()

    assert run_on("shm", main) == [2, 2]


def test_another_backends_batch_is_left_as_torch_has_it():
    def main(rank, device):
        gloo, total = dist.new_group(backend="gloo"), torch.ones(1)
        with dist._coalescing_manager(gloo):
            on_another_thread(lambda: dist.all_reduce(total, group=gloo))
            held_back = total.item()
        return held_back, total.item()

    assert run_on("shm", main) == [(1, 2)] * 2


def test_what_is_no_working_group_may_still_open_a_batch():
    def main(rank, device):
        bare = dist.ProcessGroup(dist.HashStore(), 0, 1)
        bare._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, None)
        for group in (dist.GroupMember.NON_GROUP_MEMBER, bare):
            with dist._coalescing_manager(group):
                assert group in dist.distributed_c10d._world.pg_coalesce_state

    run_on("shm", main)
