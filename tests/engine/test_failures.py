import ctypes
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError

from accel_plugins.engine.supervision import health
from ranks import run_ranks
from toy_backends import TransferOnly, init, store, toy


def stick_in_c():
    ctypes.CDLL(None).sleep(600)


def test_vendor_code_that_is_stuck_in_c_times_out_and_the_process_still_ends():
    class Stuck(TransferOnly):
        def transfer(self, sends, recvs):
            stick_in_c()

    def main(rank, size):
        group = dist.new_group()
        group._get_backend(torch.device("cpu")).target.set_timeout(timedelta(seconds=0.5))
        with pytest.raises(DistBackendError, match=r"group '1'.*all_reduce.*sequence number 1 timed out"):
            dist.all_reduce(torch.ones(1), group=group)
        with pytest.raises(DistBackendError, match="timed out"):
            dist.barrier(group)
        dist.destroy_process_group()

    run_ranks(main, 2, "toy", plugins=[toy(Stuck)])


def test_init_names_the_ranks_that_never_arrived():
    def main(rank, size):
        if rank == 1:
            return store().wait(["done0", "done2"])
        store().set(f"here{rank}", ""), store().wait(["here0", "here2"])
        with pytest.raises(DistBackendError, match=r"init timed out.*never arrived: \[1\]"):
            init("toy", rank, size, seconds=3)
        return store().set(f"done{rank}", "")

    run_ranks(main, 3, plugins=[toy()])


@pytest.mark.parametrize(
    ("fault", "words"), [(stick_in_c, r"init timed out.*inside Faulty"), (lambda: 1 / 0, "ZeroDivisionError")]
)
def test_init_survives_the_vendors_constructor(fault, words):
    class Faulty(TransferOnly):
        def __init__(self, group):
            fault()

    def main(rank, size):
        with pytest.raises(DistBackendError, match=words):
            init("toy", rank, size, seconds=1 if "timed out" in words else 60)

    run_ranks(main, 1, plugins=[toy(Faulty)])


def test_an_expired_wait_leaves_the_operation_running():
    def main(rank, size):
        health._STORE_PATIENCE = 60  # or a slow answer would leave the absent rank unnamed
        if rank == 1:
            store().wait(["expired"])
        work = dist.all_reduce(value := torch.ones(1), async_op=True)
        if rank == 0:
            with pytest.raises(DistBackendError, match=r"wait\(\) timed out.*never arrived: \[1\]"):
                work.wait(timedelta(seconds=1.5))
            store().set("expired", "")
        work.wait()
        assert value.item() == 2

    run_ranks(main, 2, "toy", plugins=[toy()])


def test_a_vendors_exception_reaches_blocking_calls_futures_and_ddp():
    class Breakable(TransferOnly):
        is_broken = False

        def transfer(self, sends, recvs):
            if Breakable.is_broken:
                raise OSError("link down")
            return super().transfer(sends, recvs)

    def main(rank, size):
        groups = [dist.new_group() for _ in range(3)]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        Breakable.is_broken = True
        with pytest.raises(DistBackendError, match="OSError: link down") as raised:
            dist.all_reduce(torch.ones(1), group=groups[0])
        assert isinstance(raised.value.__cause__, OSError)
        with pytest.raises(RuntimeError, match="link down"):
            dist.all_reduce(torch.ones(1), group=groups[1], async_op=True).get_future().wait()
        with pytest.raises(DistBackendError, match="link down"):
            (dist.irecv if rank else dist.isend)(torch.ones(1), 1 - rank, groups[2]).wait()
        with pytest.raises(RuntimeError, match="link down"):
            loss.backward()

    run_ranks(main, 2, "toy", plugins=[toy(Breakable)])


def test_a_failed_check_stops_an_idle_group():
    class Unplugged(TransferOnly):
        def check(self):
            raise OSError("cable unplugged")

    def main(rank, size):
        with pytest.raises(DistBackendError, match="cable unplugged"):
            for _ in range(600):
                dist.barrier()
                time.sleep(0.05)

    run_ranks(main, 1, "toy", plugins=[toy(Unplugged)])


@pytest.mark.parametrize("backend", ["toy", "shm"])
def test_a_mismatch_shows_each_ranks_call_and_leaves_the_group_usable(backend):
    def main(rank, size):
        ones = torch.ones
        for first, second, call in [
            (r"float32\[2\]", r"float32\[3\]", lambda: dist.all_reduce(ones(2 + rank))),
            (r"float32\[0\]", r"float32\[1\]", lambda: dist.all_reduce(ones(rank))),
            ("float32", "int32", lambda: dist.all_reduce(ones(2).int() if rank else ones(2))),
            (
                "SUM",
                "MAX",
                lambda: dist.all_reduce(ones(2), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM),
            ),
            ("root=0", "root=1", lambda: dist.broadcast(ones(2), rank)),
            ("all_reduce", "barrier", lambda: dist.barrier() if rank else dist.all_reduce(ones(2))),
            (
                r"\[1, 1\]",
                r"\[2, 1\]",
                lambda: dist.all_to_all_single(ones(2 + rank), ones(2), [1 + rank, 1]),
            ),
        ]:
            with pytest.raises(DistBackendError, match=f"rank 0: .*{first}.*\n  rank 1: .*{second}"):
                call()
        splits = [[1, 1]] * 2 if rank else []
        dist.all_to_all_single(output := torch.empty(2), torch.full([2], float(rank)), *splits)
        assert output.tolist() == [0, 1]

    run_ranks(main, 2, backend, plugins=[toy()])


def test_a_wrong_receive_never_reaches_the_vendor_and_its_sender_is_told():
    class Careless(TransferOnly):
        def transfer(self, sends, recvs):
            assert all(each.tensor.nbytes != 8 for each in recvs)
            return super().transfer(sends, recvs)

    def main(rank, size):
        with pytest.raises(DistBackendError, match=r"rank 0 sent float32\[1000000\]"):
            dist.recv(torch.empty(2), 0) if rank else dist.send(torch.ones(1_000_000), 1)
        store().set(f"done{rank}", ""), store().wait(["done0", "done1"])

    run_ranks(main, 2, "toy", plugins=[toy(Careless)])


def test_a_forked_child_is_told_not_to_wait_for_its_parents_work():
    def main(rank, size):
        if rank == 1:
            store().wait(["asked"])
        work = dist.all_reduce(torch.ones(1), async_op=True)
        chained = work.get_future().then(lambda _: None)
        if rank == 0 and not os.fork():
            signal.alarm(20)
            for wait in (work.wait, chained.wait):
                with pytest.raises(dist.DistBackendError, match="which forked this one"):
                    wait()
            os._exit(7)
        assert rank == 1 or os.waitstatus_to_exitcode(os.wait()[1]) == 7
        store().set("asked", "")
        chained.wait()

    run_ranks(main, 2, "shm")


def test_a_message_with_a_short_timeout_times_out_between_two_with_long_ones():
    def main(rank, size):
        backend, works = dist.group.WORLD._get_backend(torch.device("cpu")).target, []
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match=r"tag=1\).* timed out after 0.5 s"):
                for tag, seconds in enumerate([1000, 0.5, 1000]):  # a slow rank's third call raises it
                    backend.set_timeout(timedelta(seconds=seconds))
                    works.append(dist.irecv(torch.ones(1), 1, tag=tag))
                works[1].wait(timedelta(seconds=20))
            store().set("failed", "")
        store().wait(["failed"])

    run_ranks(main, 2, "shm")
