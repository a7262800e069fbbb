"""The contract that the Python queue and the compiled one both keep, as a vendor's Communicator sees it."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from accel_plugins import get_communicator
from bare_communicators import meet
from ranks import COMPILED, IN_PYTHON, UNCHECKED, run_ranks
from timing import soon
from toy_backends import TransferOnly, store, toy

pytestmark = pytest.mark.parametrize("queue", ["PythonQueue", "CompiledQueue"])


class Watched(TransferOnly):
    """Notes who calls it, and whether two threads were ever inside at once."""

    def __init__(self, group):
        super().__init__(group)
        self.inside, self.overlaps, self.threads, self.fault = threading.Lock(), 0, [], None

    def transfer(self, sends, recvs):
        if self.fault:
            raise self.fault
        self.threads.append(threading.current_thread())
        handle = self.alone(super().transfer, sends, recvs)
        return handle and type("Handle", (), {"wait": lambda _, timeout: self.alone(handle.wait, timeout)})()

    def alone(self, method, *arguments):
        self.overlaps += self.inside.locked()
        with self.inside:
            return method(*arguments)

    def abort(self):
        self.inner.abort()


def engine():
    return dist.group.WORLD._get_backend(torch.device("cpu")).target.groups[0]


def run(queue, main, abort=True, **options):
    def checked(rank, size):
        channels = engine().collectives, *engine().messages.channels
        assert {type(each.queue).__name__ for each in channels} == {queue}
        return main(rank, 1 - rank)

    env = {**UNCHECKED, **(IN_PYTHON if queue == "PythonQueue" else COMPILED)}
    plugin = toy(Watched, abort=abort, independent_p2p=True, tags=True)
    return run_ranks(checked, 2, "toy", plugins=[plugin], env=env, **options)


@pytest.mark.parametrize("abort", [True, False])
def test_collectives_start_in_order_and_end_with_nobody_waiting(queue, abort):
    def main(rank, peer):
        tensors = [torch.ones(length) for length in range(1, 30)]
        # Every third is strided, and every fourth has a future.
        views = [each.repeat(2)[::2] if index % 3 == 0 else each for index, each in enumerate(tensors)]
        works = [dist.broadcast(view.mul_(rank + 1), 1, async_op=True) for view in views]
        futures = [work.get_future() for work in works[::4]]
        while not all(work.is_completed() for work in works):
            time.sleep(0.001)
        assert torch.cat(views + [each.wait()[0] for each in futures]).unique().tolist() == [2]
        assert [sum(sent + got) for sent, got in get_communicator().batches] == [*range(4, 120, 4)]

    run(queue, main, abort)


@pytest.mark.parametrize("abort", [True, False])
def test_a_blocking_call_runs_on_its_caller_only_if_it_can_be_aborted(queue, abort):
    def main(rank, peer):
        for _ in range(3):
            dist.all_reduce(torch.ones(3))
        assert {each is threading.current_thread() for each in get_communicator().threads} == {abort}

    run(queue, main, abort)


def test_messages_end_in_any_order_with_one_thread_inside_at_a_time(queue):
    def main(rank, peer):
        def exchange(tag):
            for step in range(50):
                work = dist.irecv(received := torch.empty(100), peer, tag=tag)
                dist.send(torch.full([100], 100.0 * tag + step), peer, tag=tag)
                results.append(work.wait() and received.unique().item() == 100 * tag + step)

        results, first = [], dist.irecv(last := torch.zeros(1), peer, tag=9)
        threads = [threading.Thread(target=exchange, args=[tag]) for tag in range(3)]
        [each.start() for each in threads], [each.join() for each in threads]
        assert results == [True] * 150 and not first.is_completed()
        meet("looked", rank, range(2))
        dist.send(torch.ones(1), peer, tag=9)
        assert first.wait() and last.item() == 1
        assert engine().messages.channels[0].transports[0].communicator.overlaps == 0

    run(queue, main)


def test_an_exception_fails_its_call_and_those_behind_it_with_one_cause(queue):
    def main(rank, peer):
        dist.all_reduce(torch.ones(2))
        if rank == 0:
            works = [dist.all_reduce(torch.ones(2), async_op=True) for _ in range(3)]
            while len(get_communicator().threads) < 2:
                time.sleep(0.001)
            get_communicator().fault = OSError("the link is down")
            store().set("armed", "")
            works[0].wait()
            for call in (works[1].wait, works[2].wait, dist.barrier):
                with pytest.raises(dist.DistBackendError, match="the link is down"):
                    call()
        else:
            store().wait(["armed"])
            dist.all_reduce(torch.ones(2))
        meet("ended", rank, range(2))

    run(queue, main)


@pytest.mark.parametrize("call", ["all_reduce", "irecv"])
def test_an_expired_wait_leaves_a_call_running_and_an_abort_ends_it(queue, call):
    def main(rank, peer):
        if rank == 0:
            tensor = torch.ones(2)
            work = dist.irecv(tensor, 1) if call == "irecv" else dist.all_reduce(tensor, async_op=True)
            with pytest.raises(dist.DistBackendError, match="still running"):
                work.wait(timedelta(seconds=0.05))
            soon(0.1, dist.group.WORLD.abort)
            with pytest.raises(dist.DistBackendError, match="aborted"):
                work.wait()
            assert work.is_completed() and tensor.tolist() == [1, 1]
        meet("ended", rank, range(2))

    run(queue, main)
