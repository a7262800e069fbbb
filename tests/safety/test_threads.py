"""Nothing that happens on one of the engine's threads leaves a call without an end."""

import gc
import sys
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist

from accel_plugins.engine.threads import EngineThread, call_with_timeout
from accel_sim import Simccl
from every_backend import on, run_on
from losing_ranks import meet
from ranks import run_ranks
from sim_ranks import run_on_sim
from toy_backends import TransferOnly, store, toy


def test_an_exception_from_prepare_thread_fails_the_group():
    class Unprepared(Simccl):
        name, default_for_device = "unprepared", False

        def prepare_thread(self):
            raise OSError("no context for this thread")

    def main(rank, size):
        with pytest.raises(dist.DistBackendError, match="no context for this thread"):
            dist.all_reduce(torch.ones(4, device="sim"), async_op=True).wait()

    run_on_sim(main, 1, "relay", plugins=[Unprepared], group_timeout=3600, timeout=60)


def test_a_check_that_exits_fails_the_group():
    class Leaving(TransferOnly):
        def check(self):
            raise SystemExit("goodbye")

    def main(rank, size):
        with pytest.raises(dist.DistBackendError, match="goodbye"):
            while True:
                dist.barrier()

    run_ranks(main, 1, "toy", plugins=[toy(Leaving)], timeout=60)


@on("shm", "shm in Python", "relay", "transport", "ccl")
def test_a_finalizer_that_waits_for_its_work_gets_the_result(kind):
    def main(rank, device):
        class Owner:
            def __init__(self):
                self.cycle, self.tensor = self, torch.ones(8)[::2]
                self.work = dist.all_reduce(self.tensor, async_op=True)

            def __del__(self):
                results.append(self.work.wait() and self.tensor.tolist())

        results = []
        gc.freeze()
        for count in range(5):
            gc.disable()
            Owner()
            gc.set_threshold(1)
            gc.enable()
            time.sleep(0.1)
            while len(results) == count:  # another thread may be collecting it
                gc.collect()
                time.sleep(0.01)
        return results

    assert run_on(kind, main, timeout=60) == [[[2] * 4] * 5] * 2


@on("relay", "transport")
def test_so_does_that_of_a_tensor_which_the_worker_is_the_last_to_hold(kind):
    def main(rank, device):
        def finalize():
            results.append((later.wait() and total.item(), threading.current_thread().name))

        results = []
        rank and store().wait(["dropped"])
        dist.all_reduce(tensor := torch.ones(1), async_op=True)
        later = dist.all_reduce(total := torch.ones(1), async_op=True)
        weakref.finalize(tensor, finalize)
        del tensor
        store().set("dropped", "")
        later.wait()
        while not results:
            time.sleep(0.01)
        return results[0]

    assert run_on(kind, main, timeout=60)[0] == (2, "accel-plugins collectives")


def test_a_store_that_never_answers_holds_one_thread_however_long_a_call_waits():
    def main(rank, size):
        if rank == 0:
            health = dist.group.WORLD._get_backend(torch.device("cpu")).target.groups[0].health
            health._store = type("Frozen", (), {"check": lambda *_: time.sleep(600)})(), health._store[1]
            for _ in range(3):
                assert health.peer_failure() is None
            time.sleep(0.6)
            return sum(thread.name.endswith(" store") for thread in threading.enumerate())
        return None

    assert run_ranks(main, 2, "toy", plugins=[toy()])[0] == 1


@on("shm in Python", "transport")
def test_a_receive_whose_batch_never_started_does_not_report_success(kind):
    def main(rank, device):
        batch = dist._coalescing_manager(device=torch.device("cpu"))
        with pytest.raises(dist.DistBackendError, match="aborted"), batch:
            work = dist.irecv(torch.zeros(1), 1 - rank)
            meet("posted", rank, range(2))
            dist.group.WORLD.abort()
        with pytest.raises(RuntimeError, match="never started"):
            work.wait()

    run_on(kind, main)


@on("shm", "shm in Python", "relay")
def test_a_finalizer_of_an_inputs_storage_may_wait_for_its_call(kind):
    def main(rank, device):
        rank and store().wait(["dropped"])
        results, output = [], torch.zeros(2)
        work = dist.all_gather_into_tensor(output, input := torch.ones(1), async_op=True)
        weakref.finalize(input.untyped_storage(), lambda: results.append(work.wait() and output.tolist()))
        del input
        store().set("dropped", "")
        while work.wait() and not results:
            time.sleep(0.01)
        return results

    assert run_on(kind, main, timeout=60) == [[[1, 1]]] * 2


def test_a_collection_on_an_engines_thread_frees_plain_garbage_and_none_on_the_main_one_runs_python():
    def main(rank, size):
        class Cycle:
            def __init__(self):
                self.itself = self

        gc.disable()
        Cycle()
        call_with_timeout("worker", gc.collect, 60)
        frames = []
        sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_filename))
        gc.collect(0)
        sys.setprofile(None)
        return sum(type(each) is Cycle for each in gc.get_objects()), [
            each for each in frames if "accel" in each
        ]

    assert run_ranks(main, 1, "relay") == [(0, [])]


def leave_garbage(finalizer):
    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            finalizer()

    gc.disable()
    Cycle()


def test_garbage_with_finalizers_does_not_pile_up_where_the_worker_starts_every_collection():
    def main(rank, size):
        gc.disable()  # or a collection of its own could move the garbage to the oldest generation
        finalized = threading.Event()
        leave_garbage(finalized.set)
        call_with_timeout("worker", lambda: gc.collect(0), 60)
        return finalized.wait(30)

    assert run_ranks(main, 1, "relay") == [True]


def test_no_finalizer_runs_on_a_thread_of_the_engines_that_is_still_starting():
    def main(rank, size):
        class Collecting(EngineThread):
            def _bootstrap_inner(self):
                gc.collect()
                assert threading.get_ident() not in threads
                super()._bootstrap_inner()

        threads = []
        leave_garbage(lambda: threads.append(threading.get_ident()))
        Collecting("worker", list).start()
        while not threads:
            gc.collect()
        return len(threads)

    assert run_ranks(main, 1, "relay", timeout=30) == [1]
