"""A table whose calls name a stream, on the stand-in library, which runs such calls one at a time."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from accel_plugins import CclCommunicator, CclPlugin, CclTable
from python_frames import engine_frames
from ranks import COMPILED, run_ranks
from toy_backends import store


def run(function, library):
    class Library(CclCommunicator):
        table = CclTable(libraries=[library], prefix="standin", nonblocking=True, in_progress=7)

        def stream(self):
            return 1

        def acquire(self, tensor):
            # Left alone, rank 0's workers would launch the longer tensors first, and rank 1's the shorter.
            time.sleep(
                0.02
                * (tensor.numel() if self.group.rank else 4 - tensor.numel())
                * tensor.is_floating_point()
            )
            return tensor.data_ptr()

    members = {"name": "tabled", "device_type": "cpu", "communicator": Library}
    return run_ranks(function, 2, "tabled", plugins=[type("Tabled", (CclPlugin,), members)], group_timeout=20)


def test_the_calls_of_all_groups_are_launched_in_the_programs_order(library):
    def job(rank, size):
        groups, tensors = [dist.new_group() for _ in range(2)], [torch.ones(count) for count in (1, 2, 3, 4)]
        tensors[1] += rank
        works = [
            dist.all_reduce(tensors[0], group=groups[0], async_op=True),
            (dist.irecv if rank else dist.isend)(tensors[1], 1 - rank, groups[0]),
            dist.all_reduce(tensors[2], group=groups[1], async_op=True),
        ]
        dist.all_reduce(tensors[3])
        return [work.wait() for work in works] and [tensor[0].item() for tensor in tensors]

    assert run(job, library) == [[2, 1, 2, 2]] * 2


def test_a_call_that_waits_for_its_turn_times_out_and_the_others_go_on(library):
    def job(rank, size):
        hasty = dist.new_group()
        if rank == 1:
            store().wait(["timed out"])
        work = dist.all_reduce(total := torch.ones(4), async_op=True)
        if rank == 0:
            hasty._get_backend(torch.device("cpu")).target.set_timeout(timedelta(seconds=0.2))
            with pytest.raises(dist.DistBackendError, match="timed out"):
                dist.all_reduce(torch.ones(4), group=hasty)
            store().set("timed out", "")
        work.wait()
        dist.all_reduce(total)
        return total[0].item()

    assert run(job, library) == [4, 4]


def test_a_compiled_call_does_not_overtake_one_that_another_group_has_queued(library):
    class Library(CclCommunicator):
        table = CclTable(
            libraries=[library], prefix="standin", nonblocking=True, in_progress=7, ordered_launches=True
        )

        def stream(self):
            if self.group.rank == 0 and threading.current_thread() is not threading.main_thread():
                time.sleep(0.2)
            return 1

    def job(rank, size):
        other, total = dist.new_group(), torch.ones(4)
        dist.all_reduce(total)
        work = dist.all_reduce(queued := torch.ones(4), group=other, async_op=True)
        dist.all_reduce(total)
        work.wait()
        with engine_frames() as frames:
            dist.all_reduce(total)
        assert "call" not in frames
        return total[0].item(), queued[0].item()

    plugin = type("Tabled", (CclPlugin,), {"name": "tabled", "device_type": "cpu", "communicator": Library})
    assert run_ranks(job, 2, "tabled", plugins=[plugin], env=COMPILED, group_timeout=20) == [(8, 2)] * 2
