"""Calls that come from unusual places: callbacks, signal handlers, autograd hooks and compiled code."""

import faulthandler
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from ranks import run_ranks
from toy_backends import TransferOnly, init, store, toy


def hold_back(rank, late=1):
    """Let the other rank get all its calls queued first."""
    if rank == late:
        store().wait(["queued"])


def test_many_callbacks_may_each_run_and_wait_for_another_collective():
    def main(rank, size):
        def again(future):
            return dist.all_reduce(future.value()[0], group=second, async_op=True).get_future().wait()[0]

        second = dist.new_group()
        hold_back(rank)
        works = [dist.all_reduce(torch.tensor([index]), async_op=True) for index in range(150)]
        futures = [work.get_future().then(again) if rank == 0 else work.get_future() for work in works]
        store().set("queued", "")
        results = [future.wait() if rank == 0 else (future.wait(), again(future))[1] for future in futures]
        assert [result.item() for result in results] == list(range(0, 600, 4))

    run_ranks(main, 2, "shm")


def test_a_callback_may_wait_for_later_operations_and_start_more_on_its_own_group():
    def main(rank, size):
        def follow_up(_):
            later.wait(), last.wait()
            return dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()[0]

        hold_back(rank)
        first, later = (dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2))
        last = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        future = first.get_future().then(follow_up)
        store().set("queued", "")
        assert future.wait().item() == 2

    run_ranks(main, 2, "shm")


def test_a_collective_in_a_signal_handler_is_refused_and_the_interrupted_one_goes_on():
    def main(rank, size):
        def handler(number, frame):
            places.append((frame.f_code, frame.f_lasti))
            # In the call, and not on its way there. Twice at one place is inside C++.
            if frame.f_code.co_filename.endswith("libc.py") or places[-2:] == places[-1:] * 2:
                signal.setitimer(signal.ITIMER_REAL, 0)
                with pytest.raises(RuntimeError, match="as by a signal handler"):
                    dist.barrier()
                store().set("queued", "")

        places = []
        dist.all_reduce(torch.ones(1))
        if rank == 0:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        hold_back(rank)
        dist.all_reduce(value := torch.ones(1))
        assert value.item() == 2

    run_ranks(main, 2, "shm")


def test_a_future_asked_for_in_backward_does_not_hold_backward_up():
    def main(rank, size):
        futures = []
        weight = torch.ones(1, requires_grad=True)
        weight.register_hook(
            lambda grad: futures.append(dist.all_reduce(grad + 0, async_op=True).get_future())
        )
        hold_back(rank)
        weight.sum().backward()
        store().set("queued", "")
        assert futures[0].wait()[0].item() == 2

    run_ranks(main, 2, "shm")


def test_a_batch_may_come_in_any_order_without_coalescing():
    def main(rank, size):
        ops = [dist.P2POp(dist.irecv, value := torch.ones(1), 1 - rank)]
        for work in dist.batch_isend_irecv(
            [*ops, dist.P2POp(dist.isend, torch.tensor([rank + 0.0]), 1 - rank)]
        ):
            work.wait(30.0)
        assert value.item() == 1 - rank

    run_ranks(main, 2, "toy", plugins=[toy(supports_coalescing=False)])


def test_a_thread_that_outlives_the_main_one_keeps_its_group(tmp_path):
    def main(rank, size):
        def late():
            time.sleep(0.3)
            dist.all_reduce(value := torch.ones(1))
            (tmp_path / str(rank)).write_text(str(value.item()))

        threading.Thread(target=late).start()

    run_ranks(main, 2, "shm")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["2.0", "2.0"]


def test_a_users_handler_for_the_dump_signal_is_left_alone(tmp_path):
    def main(rank, size):
        with open(tmp_path / "stack", "w") as file:
            faulthandler.register(signal.SIGUSR2, file)
            init("shm", rank, size)
            os.kill(os.getpid(), signal.SIGUSR2)

    run_ranks(main, 1)
    assert "most recent call first" in (tmp_path / "stack").read_text()


def test_a_check_that_blocks_does_not_stop_the_timeout():
    class Jammed(TransferOnly):
        def check(self):
            time.sleep(600)

    def main(rank, size):
        init("toy", rank, size)
        dist.group.WORLD._get_backend(torch.device("cpu")).target.groups[0].set_timeout(0.5)
        hold_back(rank)
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="timed out"):
                dist.barrier()
            store().set("queued", "")

    run_ranks(main, 2, plugins=[toy(Jammed)])


def test_other_peoples_process_groups_are_as_they_were():
    def main(rank, size):
        class Theirs(dist.ProcessGroup):
            def getBackendName(self):
                return "theirs"

        with pytest.raises(RuntimeError, match="No backend type associated"):
            Theirs(0, 1).allreduce([torch.ones(1)])

    run_ranks(main, 1, "shm")


@pytest.mark.slow
def test_dynamo_leaves_the_engine_alone_after_a_graph_break():
    def main(rank, size):
        compiled = []

        @torch.compile(backend=lambda graph, inputs: graph)
        def step(value):
            dist.barrier(async_op=True).wait()
            dist.barrier()
            return value + 1

        torch._dynamo.convert_frame.register_bytecode_hook(lambda old, new: compiled.append(old.co_filename))
        assert step(torch.ones(1)).item() == 2
        assert compiled and not [path for path in compiled if "/accel_" in path]

    run_ranks(main, 1, "shm")
