"""Who holds a Work, and what a Work holds."""

import gc
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from accel_plugins.bridge.release import bridge_name
from ranks import run_ranks
from resources import resources
from sim_ranks import on_every_backend, run_on
from timing import shorten_timeout
from toy_backends import store


@on_every_backend
def test_a_work_that_only_cpp_holds_completes_and_times_out(backend):
    def main(rank, device):
        shorten_timeout(group := dist.new_group(), 1)
        boxed = dist.all_reduce(value := torch.ones(1, device=device), async_op=True).boxed()
        gc.collect()
        boxed.wait()
        assert value.item() == 2
        if rank == 0:
            boxed = dist.barrier(group, async_op=True).boxed()
            gc.collect()
            with pytest.raises(RuntimeError, match="timed out"):
                boxed.wait()
        dist.barrier()

    run_on(backend, main)


def test_ddps_join_ends():
    def main(rank, size):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        with model.join(divide_by_initial_world_size=False):
            for _ in range(1 + rank):
                model.zero_grad()
                model(torch.full([1, 1], 3.0 + rank)).sum().backward()
        return model.module.weight.grad.item()

    assert run_ranks(main, 2, "shm") == [3.5, 4]


@pytest.mark.skipif(bridge_name() == "C++", reason="this torch has no Backend for Python to subclass")
def test_another_backend_that_uses_one_of_our_groups_keeps_its_own_work():
    def main(rank, size):
        inner, kept = dist.new_group(), []

        class Outer(c10d.Backend):
            def getBackendName(self):
                return "outer"

            def allreduce(self, tensors, options):
                kept.append(inner.allreduce([torch.ones(1)]))
                kept.append(inner._get_backend(torch.device("cpu")).allreduce([torch.ones(1)]))
                (future := torch.futures.Future()).set_result([torch.tensor(42)])
                return c10d._create_work_from_future(future)

        dist.Backend.register_backend(
            "outer", lambda *_: kept.append(Outer(0, 1)) or kept[-1], devices=["cpu"]
        )
        work = dist.all_reduce(torch.ones(1), group=dist.new_group(backend="outer"), async_op=True)
        assert work.get_future().wait()[0].item() == 42

    run_ranks(main, 1, "shm")


@on_every_backend
def test_wait_takes_a_work_out_of_torchs_registry(backend):
    def main(rank, device):
        c10d._set_allow_inflight_collective_as_graph_input(True)
        tensor = torch.ones(1, device=device)
        work = dist.all_reduce(tensor, async_op=True)
        assert c10d._get_work_registry_size() == 1
        work.wait()
        dist.all_reduce(tensor)
        dist.broadcast(tensor, 0, async_op=True).wait()
        assert c10d._get_work_registry_size() == 0

    run_on(backend, main)


@pytest.mark.parametrize("backend", ["shm", "relay"])
@pytest.mark.parametrize("failure", ["mismatch", "wrong receive"])
def test_a_failed_work_has_its_exception_and_keeps_no_frame_and_no_tensor(backend, failure):
    def main(rank, size):
        def attempt():
            model, tensor = torch.nn.Linear(1, 1), torch.ones(4 + rank)
            alive.extend([weakref.ref(model), weakref.ref(tensor.untyped_storage())])
            if failure == "mismatch":
                works.append(dist.all_reduce(tensor, async_op=True))
            else:
                dist.isend(torch.ones(1), 1 - rank)
                works.append(dist.irecv(tensor, 1 - rank))
            works.append(works[0].get_future())
            for each in works:
                with pytest.raises(RuntimeError):
                    each.wait()

        alive, works = [], []
        attempt()
        assert isinstance(works[0].exception(), dist.DistBackendError) and works[0].is_completed()
        store().set(f"failed{rank}", ""), store().wait(["failed0", "failed1"])
        if failure != "mismatch":  # until then the transport may hold its buffers
            dist.destroy_process_group()
        gc.collect()
        assert [reference() for reference in alive] == [None, None]

    run_ranks(main, 2, backend)


@on_every_backend
def test_a_group_that_failed_and_was_destroyed_gives_back_all_that_it_had(backend):
    def main(rank, device):
        def fail_once():
            group, tensor = dist.new_group(timeout=timedelta(seconds=30)), torch.ones(1 << 16, device=device)
            dist.all_reduce(tensor, group=group, async_op=True).get_future().then(lambda _: None).wait()
            dist.irecv(tensor, 1 - rank, group)
            dist.barrier(bystander)
            dist.distributed_c10d._abort_process_group(group)
            return weakref.ref(tensor.untyped_storage())

        def left_over():
            return [*(resources() - before), *(each for each in storages if each() is not None)]

        # The world starts its threads on need, so a barrier on it could add one that rightly stays.
        bystander = dist.new_group(backend="gloo")
        dist.barrier()
        before, storages = resources(), [fail_once() for _ in range(3)]
        deadline = time.monotonic() + 20
        while left_over() and time.monotonic() < deadline:
            gc.collect(), time.sleep(0.05)
        assert not left_over()
        dist.barrier()

    run_on(backend, main)
