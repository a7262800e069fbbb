"""torch.distributed on the sim device, as a user calls it."""

import contextlib
import logging
import os
import queue
import time
import warnings
import weakref
from logging.handlers import QueueHandler

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError

import accel_plugins
from accel_plugins import Message
from accel_plugins.engine.supervision import health
from losing_ranks import meet
from sim_ranks import run_on_sim
from timing import shorten_timeout


def full(value, count=4):
    return torch.full((count,), float(value), device="sim")


def silently(kernel):
    def run(*views):
        with contextlib.suppress(Exception):
            kernel(*views)

    return run


def test_each_tensor_reaches_its_own_backend():
    def main(rank, size):
        import accel_plugins

        host, device = torch.full((4,), rank + 1.0), full(rank + 10)
        calls = []
        library = accel_plugins.get_communicator(device="sim")
        library._launch = lambda *arguments, real=library._launch: (calls.append(1), real(*arguments))
        dist.all_reduce(host)
        assert (host.tolist(), calls) == ([3] * 4, [])
        dist.all_reduce(device)
        assert (device.tolist(), calls) == ([21] * 4, [1])
        dist.barrier()
        dist.all_gather_object(names := [None] * size, f"rank {rank}")
        return names

    assert run_on_sim(main, 2, "cpu:gloo,sim:simccl") == [["rank 0", "rank 1"]] * 2


@pytest.mark.parametrize("backend", ["simccl", "relay"])
def test_barrier_and_objects_stay_on_this_ranks_device(backend):
    def main(rank, size):
        import accel_plugins

        dist.barrier()
        dist.broadcast_object_list(objects := [{"from": rank}], src=1)
        assert objects == [{"from": 1}]
        assert torch.sim.current_device() == rank
        return str(accel_plugins.get_communicator().group.device)

    assert run_on_sim(main, 2, backend) == (["sim:0", "sim:1"] if backend == "simccl" else ["cpu"] * 2)


def test_a_tensor_on_another_device_is_refused():
    def main(rank, size):
        with pytest.raises(ValueError, match=f"sim:2, but this rank's group is on sim:{rank}"):
            dist.all_reduce(torch.ones(1, device="sim:2"))
        dist.all_reduce(tensor := full(1))
        return tensor.tolist()

    assert run_on_sim(main, 2, "simccl") == [[2] * 4] * 2


@pytest.mark.parametrize("coalescing", ["1", "0"])
def test_asynchronous_sends_that_face_each_other_need_no_batch(coalescing):
    def main(rank, size):
        assert dist.group.WORLD._get_backend(torch.device("sim")).supports_coalescing == (coalescing == "1")
        for work in [dist.isend(full(rank + 1), 1 - rank), dist.irecv(received := full(0), 1 - rank)]:
            work.wait()
        return received[0].item()

    assert run_on_sim(main, 2, "simccl", env={"ACCEL_PLUGINS_SIM_COALESCING": coalescing}) == [2, 1]


def test_the_library_can_be_captured_and_replayed():
    def main(rank, size):
        library, tensor, received = accel_plugins.get_communicator(), full(0), full(0)
        with torch.sim.graph() as graph:
            library.transfer([Message(tensor, 1 - rank)], [Message(received, 1 - rank)])
            library.all_reduce(tensor, "sum")
        for value in 10, 20:
            tensor.fill_(value + rank)
            graph.replay()
            assert (tensor.tolist(), received.tolist()) == ([2 * value + 1] * 4, [value + 1 - rank] * 4)

    run_on_sim(main, 2, "simccl")


def test_with_nccls_rules_only_the_first_message_in_each_direction_blocks_the_host(tmp_path):
    def main(rank, size):
        for sender in 0, 1:
            first, second = tmp_path / f"first{sender}", tmp_path / f"second{sender}"
            if rank == sender:
                works = [dist.isend(full(1), 1 - rank)]
                assert first.exists()
                works.append(dist.isend(full(2), 1 - rank))
                second.touch()
            else:
                time.sleep(0.2)  # a sender that doesn't block gets ahead
                first.touch()
                works = [dist.irecv(one := full(0), sender)]
                while not second.exists():
                    time.sleep(0.01)
                works.append(dist.irecv(two := full(0), sender))
            for work in works:
                work.wait()
        return one[0].item(), two[0].item()

    assert (
        run_on_sim(main, 2, "simccl", env={"ACCEL_PLUGINS_SIM_NCCL_RULES": "1", "ACCEL_PLUGINS_EAGER": "1"})
        == [(1, 2)] * 2
    )


@pytest.mark.parametrize("backend", ["simccl", "relay"])
def test_a_message_to_self_is_ordered_across_streams(backend):
    def main(rank, size):
        group, received = dist.group.WORLD, full(0)
        torch.sim.synchronize()
        with torch.Stream():
            group.send([full(1).add_(6)], 0, 0)
        with torch.Stream():
            work = group.recv([received], 0, 0)
        work.wait()
        return received.tolist()

    assert run_on_sim(main, 1, backend) == [[7] * 4]


def test_the_future_of_one_receive_does_not_wait_for_the_next():
    def main(rank, size):
        if rank == 0:
            dist.send(full(1), 1)
            dist.barrier()
            dist.send(full(2), 1)
            return None
        first, second = full(0), full(0)
        works = dist.irecv(first, 0), dist.irecv(second, 0)
        value = works[0].get_future().wait()[0].tolist()
        dist.barrier()
        works[1].wait()
        return value, second.tolist()

    assert run_on_sim(main, 2, "simccl", group_timeout=20)[1] == ([1] * 4, [2] * 4)


@pytest.mark.parametrize("backend", ["simccl", "relay"])
def test_has_hooks_and_wait_for_pending_works(backend):
    def main(rank, size):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert dist.group.WORLD._has_hooks() is False
        time.sleep(0.1 * rank)
        work = dist.all_reduce(tensor := full(1), async_op=True)
        dist.group.WORLD._wait_for_pending_works()
        return work.is_completed(), tensor.tolist()

    assert run_on_sim(main, 2, backend) == [(True, [2] * 4)] * 2


@pytest.mark.parametrize("backend", ["simccl", "relay"])
def test_a_finished_call_lets_go_of_its_input_without_a_wait(backend):
    def main(rank, size):
        output, input = full(0, 8), full(1)
        storage = weakref.ref(input.untyped_storage())
        work = dist.all_gather(list(output.chunk(2)), input, async_op=True)
        del input
        deadline = time.monotonic() + 30
        while storage() is not None and time.monotonic() < deadline:
            time.sleep(0.01)
        return storage() is None, work.is_completed()

    assert run_on_sim(main, 2, backend) == [(True, True)] * 2


def test_a_timeout_reaches_whoever_reads_the_result_and_leaves_the_device_usable():
    def main(rank, size):
        health._STORE_PATIENCE = 60  # or a slow answer would leave the absent rank unnamed
        shorten_timeout(group := dist.new_group(), 2)
        logging.getLogger("accel_plugins").addHandler(QueueHandler(logged := queue.Queue()))
        if rank == 0:
            dist.all_reduce(tensor := full(1), group=group)
            with pytest.raises(RuntimeError, match="work queued on a sim stream failed"):
                tensor.cpu()
            with pytest.raises(DistBackendError, match=r"all_reduce.* timed out"):
                dist.all_reduce(tensor, group=group)
            assert "Ranks that never arrived: [1]" in logged.get(timeout=30).getMessage()
        dist.barrier()
        dist.destroy_process_group(group)
        torch.sim.synchronize()

    run_on_sim(main, 2, "simccl")


@pytest.mark.parametrize("kernels_fail_silently", [False, True])
def test_an_aborted_receive_raises_and_leaves_no_failure_on_the_device(kernels_fail_silently):
    def main(rank, size):
        if kernels_fail_silently:  # as NCCL's do
            launch = torch.sim.launch
            torch.sim.launch = lambda kernel, *tensors: launch(silently(kernel), *tensors)
        group = dist.new_group()
        work = dist.irecv(full(0), 1 - rank, group)
        dist.barrier()
        dist.distributed_c10d._abort_process_group(group)
        with pytest.raises(DistBackendError):
            work.wait()
        torch.sim.synchronize()

    run_on_sim(main, 2, "simccl")


def test_a_communicator_is_closed_only_after_its_kernel_has_left_the_callers_stream():
    def main(rank, size):
        group, events = dist.new_group(), []
        communicator = accel_plugins.get_communicator(group)
        launch, close = torch.sim.launch, communicator.close
        communicator.close = lambda: (events.append("closed"), close())
        torch.sim.launch = lambda *_: launch(lambda: (time.sleep(1), events.append("kernel ended")))
        dist.all_reduce(full(1), group=group)
        torch.sim.launch = launch
        meet("launched", rank, range(size))
        dist.distributed_c10d._abort_process_group(group)
        assert events == ["kernel ended", "closed"]

    run_on_sim(main, 2, "simccl")


@pytest.mark.slow
@pytest.mark.parametrize("waits", [True, False])
def test_memory_is_flat_over_10000_async_collectives(waits):
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def main(rank, size):
        peaks = []
        for _ in range(2):
            device = host = 0
            for step in range(5000):
                work = dist.all_reduce(full(1, 1024), async_op=True)
                if waits:
                    work.wait()
                if step % 50 == 0:
                    device, host = max(device, torch.sim.memory_allocated()), max(host, resident())
            peaks.append((device, host))
        dist.group.WORLD._wait_for_pending_works()
        del work
        return peaks, torch.sim.memory_allocated()

    # The tensors add up to 40 MiB. A stream's queue holds up to 1,024 of them.
    for ((_, first), (device, second)), left in run_on_sim(main, 2, "simccl", timeout=200):
        assert device <= 1100 * 4096
        assert second - first < 8 << 20
        assert left == 0
