"""The engine keeps CUDA's rules for contexts, pooled streams and graphs."""

import contextlib
import faulthandler
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError

from losing_ranks import meet
from sim_ranks import run_on_sim
from timing import shorten_timeout

BACKENDS = ["simccl", "relay"]
POOL_SIZE = 32


def full(value):
    return torch.full((4,), float(value), device="sim")


def let_the_watchdog_look():
    """Several of its ticks. A pause that is too short can hide a fault, but never fails a test."""
    time.sleep(0.2)


def wait_for_file(path):
    while not path.exists():
        time.sleep(0.01)


def exchange(outgoing, incoming, rank):
    operations = [dist.P2POp(dist.isend, outgoing, 1 - rank), dist.P2POp(dist.irecv, incoming, 1 - rank)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()


def blocking(rank):
    dist.all_reduce(tensor := full(1))
    assert tensor.tolist() == [2] * 4


def asynchronous(rank):
    dist.all_reduce(tensor := full(1), async_op=True).wait()
    assert tensor.tolist() == [2] * 4


def timed_wait(rank):
    dist.all_reduce(tensor := full(1), async_op=True).wait(timedelta(seconds=30))
    assert tensor.tolist() == [2] * 4


def future(rank):
    assert dist.all_reduce(full(1), async_op=True).get_future().wait()[0].tolist() == [2] * 4


def callback(rank):
    work = dist.all_reduce(full(1), async_op=True)
    assert work.get_future().then(lambda done: done.value()[0] * 2).wait().tolist() == [4] * 4


def messages(rank):
    exchange(full(rank), received := full(-1), rank)
    assert received.tolist() == [1 - rank] * 4


def timeout(rank):
    group, tensor = dist.new_group(), full(1)
    if rank == 1:
        shorten_timeout(group, 2)
        with pytest.raises(RuntimeError, match=r"timed out|sim stream failed"):
            dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()[0].cpu()
        with contextlib.suppress(RuntimeError):
            torch.sim.synchronize()
    dist.barrier()


def destroy(rank):
    dist.all_reduce(tensor := full(1), async_op=True)
    dist.destroy_process_group()
    assert tensor.tolist() == [2] * 4


def abort(rank):
    work = dist.irecv(full(0), 1 - rank)
    dist.barrier()
    meet("passed", rank, range(2))
    dist.distributed_c10d._abort_process_group()
    with pytest.raises(DistBackendError):
        work.wait()


def dropped_futures(rank):
    """One of the engine's threads is the last to hold each, and so destroys its events."""
    group, tensor = dist.new_group(), full(1)
    dist.barrier(group)
    dist.barrier()
    if rank == 1:
        for _ in range(20):
            dist.all_reduce(tensor, group=group, async_op=True).get_future()
        dist.distributed_c10d._abort_process_group(group)
        with contextlib.suppress(RuntimeError):
            torch.sim.synchronize()
    dist.barrier()


USES = [
    blocking,
    asynchronous,
    timed_wait,
    future,
    callback,
    messages,
    timeout,
    destroy,
    abort,
    dropped_futures,
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("use", USES)
def test_no_rank_touches_a_device_but_its_own(backend, use):
    def main(rank, size):
        gc.disable()
        use(rank)
        let_the_watchdog_look()
        ThreadPoolExecutor(1).submit(gc.collect).result()  # any thread may be the one that collects
        if dist.is_initialized():
            dist.destroy_process_group()
        gc.collect()
        return torch.sim.contexts()

    assert run_on_sim(main, 2, backend, timeout=60) == [[0], [1]]


@contextlib.contextmanager
def pending_receive(rank):
    """Rank 1 waits for a message that is sent only after the block."""
    work = dist.irecv(received := full(0), 0) if rank == 1 else None
    yield work
    if work is None:
        dist.send(full(5), 1)
        torch.sim.synchronize()
    else:
        work.wait()
        assert received.tolist() == [5] * 4


@contextlib.contextmanager
def no_deadlock():
    """End the rank, with its stacks, long before the group's timeout would."""
    faulthandler.dump_traceback_later(10, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_pending_receive_holds_up_no_collective_after_many_callbacks(backend):
    def main(rank, size):
        with pending_receive(rank):
            for _ in range(POOL_SIZE + 2):
                with no_deadlock():
                    callback(rank)

    run_on_sim(main, 2, backend, timeout=60)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_callbacks_of_a_pending_receive_hold_up_no_collective(backend):
    def main(rank, size):
        asynchronous(rank)
        with pending_receive(rank) as receive, no_deadlock():
            for _ in range(POOL_SIZE if receive else 0):
                receive.get_future().then(lambda done: None)
            asynchronous(rank)

    run_on_sim(main, 2, backend, timeout=60)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_pending_receive_holds_up_no_collective_of_many_groups(backend):
    def main(rank, size):
        groups = [dist.new_group() for _ in range(POOL_SIZE + 2)]
        with pending_receive(rank):
            for group in groups:
                with no_deadlock():
                    dist.all_reduce(tensor := full(1), group=group, async_op=True).wait()
                    assert tensor.tolist() == [2] * 4

    run_on_sim(main, 2, backend, timeout=60)


def blocking_sum(output, input, rank):
    dist.all_reduce(output.copy_(input))


def async_sum(output, input, rank):
    dist.all_reduce(output.copy_(input), async_op=True).wait()


def derived_sum(output, input, rank):
    dist.reduce_scatter(output, [input, input])


def sum_by_messages(output, input, rank):
    exchange(input, output, rank)
    output.add_(input)


@pytest.mark.parametrize("mode", ["global", "thread_local"])
@pytest.mark.parametrize("add_up", [blocking_sum, async_sum, derived_sum, sum_by_messages])
def test_a_call_is_captured_and_replayed_with_new_data(add_up, mode):
    def main(rank, size):
        input, output = full(1), full(0)
        add_up(output, input, rank)
        with torch.sim.graph(capture_error_mode=mode) as graph:
            add_up(output, input, rank)
            let_the_watchdog_look()
        let_the_watchdog_look()
        for value in 10, 20:
            input.fill_(value + rank)
            graph.replay()
            assert output.tolist() == [2 * value + 1] * 4
        add_up(output, full(3), rank)
        assert output.tolist() == [6] * 4
        dist.destroy_process_group()

    run_on_sim(main, 2, "simccl", timeout=60)


@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="this torch has no device-neutral graphs")
@pytest.mark.parametrize("mode", ["global", "thread_local"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_receive_that_ends_during_a_capture_does_not_spoil_it(backend, mode, tmp_path):
    def main(rank, size):
        capturing, sent = tmp_path / "capturing", tmp_path / "sent"
        if rank == 0:
            wait_for_file(capturing)
            dist.send(full(5), 1)
            torch.sim.synchronize()
            sent.touch()
        else:
            tensor, graph = full(0), torch.accelerator.Graph(capture_error_mode=mode)
            work = dist.irecv(received := full(0), 0)
            with torch.Stream():
                graph.capture_begin()  # `with graph` would wait for the receive
                tensor.add_(1)
                let_the_watchdog_look()
                capturing.touch()
                wait_for_file(sent)
                let_the_watchdog_look()
                graph.capture_end()
            work.wait()
            graph.replay()
            assert (tensor.tolist(), received.tolist()) == ([1] * 4, [5] * 4)
        dist.barrier()

    run_on_sim(main, 2, backend, timeout=60)


@pytest.mark.parametrize("add_up", [blocking_sum, async_sum, sum_by_messages])
def test_relay_refuses_a_capture_and_works_afterwards(add_up):
    """The host moves its bytes, which no graph can replay."""

    def main(rank, size):
        input, output = full(1), full(0)
        add_up(output, input, rank)
        with pytest.raises(RuntimeError, match="captur"), torch.sim.graph():
            add_up(output, input, rank)
        add_up(output, full(3), rank)
        assert output.tolist() == [6] * 4

    run_on_sim(main, 2, "relay", timeout=60)
