"""The engine asks little of a device."""

import os

import pytest
import torch
import torch.distributed as dist

from accel_plugins import SetupError
from ranks import run_ranks
from sim_ranks import NARROW, run_on_sim
from toy_backends import init


def test_a_group_supplies_streams_to_a_device_with_one_queue():
    def main(rank, size):
        assert not hasattr(torch.sim, "Stream")
        init("simccl", rank, size)
        side, tensor = torch.sim.Stream(priority=-1), torch.ones(2, device="sim")
        with torch.sim.stream(side):
            tensor.add_(1).record_stream(side)
        torch.sim.current_stream().wait_event(event := side.record_event())
        assert event.query() and tensor.tolist() == [2, 2]

    run_on_sim(main, 1, env=NARROW)


def test_what_is_supplied_is_real_where_the_device_has_streams_and_replaces_nothing():
    def main(rank, size):
        own = torch.sim.current_stream
        del torch.sim.Stream, torch.sim.Event
        init("relay", rank, size)
        assert torch.sim.current_stream is own
        assert torch.sim.Stream() != torch.sim.Stream() and type(torch.sim.Event()) is torch.Event

    run_on_sim(main, 1)


def test_no_tensors_storage_is_asked_for_if_torch_says_that_it_has_none():
    """A stand-in: such tensors can be made only in C++."""

    def main(rank, size):
        def refuse(tensor, storage=torch.Tensor.untyped_storage):
            assert tensor.is_cpu
            return storage(tensor)

        torch._C._has_storage, torch.Tensor.untyped_storage = lambda tensor: tensor.is_cpu, refuse
        init("relay", rank, size)
        whole = torch.zeros(4, device="sim")
        dist.all_gather_into_tensor(whole, whole.chunk(2)[rank].fill_(rank + 1), async_op=True).wait()
        dist.all_reduce(whole[::2])
        ops = [dist.P2POp(op, whole, 1 - rank) for op in (dist.isend, dist.irecv)]
        assert all(work.wait() for work in dist.batch_isend_irecv(ops))
        return whole.tolist()

    assert run_on_sim(main, 2, env=NARROW) == [[2, 1, 4, 2]] * 2


def test_a_blocking_call_makes_its_device_current_for_the_library():
    def main(rank, size):
        from concurrent.futures import ThreadPoolExecutor

        from accel_plugins import get_communicator

        seen, library, tensor = [], get_communicator(), torch.ones(2, device="sim")
        launch = library._launch
        library._launch = lambda *arguments: seen.append(torch.sim.current_device()) or launch(*arguments)
        ThreadPoolExecutor(1).submit(dist.all_reduce, tensor).result()
        return set(seen), torch.sim.contexts()

    assert run_on_sim(main, 2, "simccl") == [({0}, [0]), ({1}, [1])]


def test_a_store_without_compare_set_is_refused_by_name():
    def main(rank, size):
        class Plain(dist.Store):
            """Has what torch's EtcdStore has."""

            def __init__(self):
                super().__init__()
                inner = dist.FileStore(os.environ["INIT_METHOD"].removeprefix("file://"))
                self.set, self.get, self.add, self.wait = inner.set, inner.get, inner.add, inner.wait

        with pytest.raises(SetupError, match="needs its store's `compare_set`"):
            dist.init_process_group("shm", store=(store := Plain()), rank=rank, world_size=size)
        del store

    run_ranks(main, 2)
