"""A tensor is the program's again once its call has returned, been waited for or raised."""

import contextlib
import threading
import time

import pytest
import torch
import torch.distributed as dist

from accel_plugins.support import torch_internals
from every_backend import ALL, HOST_DRIVEN, ON_CPU, on, run_on
from losing_ranks import meet
from ranks import UNCHECKED, run_ranks
from timing import shorten_timeout
from toy_backends import TransferOnly, store, toy

can_take_memory = pytest.mark.skipif(
    not torch_internals.find("UntypedStorage._swap_data_ptr_"), reason="this torch can't swap two storages"
)


@on("transport", "transport without abort", "transport without abort on sim", "ccl on sim", "relay")
def test_a_call_that_timed_out_neither_writes_nor_sends_what_the_program_does_later(kind):
    def main(rank, device):
        def tensors(value):
            whole, view = (torch.full([1 << 17], value, device=device) for _ in range(2))
            foreign = [torch.from_numpy(whole.clone().numpy())] if device == "cpu" else []
            return [whole, view[8:], *foreign]

        calls = [
            (lambda each, group: dist.broadcast(each, 1, group), tensors(5.0 * rank)),
            (
                lambda each, group: (dist.send if rank else dist.recv)(each, 1 - rank, group),
                tensors(5.0 * rank),
            ),
            (lambda each, group: (dist.recv if rank else dist.send)(each, 1 - rank, group), tensors(5.0)),
        ]
        trials = [(call, tensor, dist.new_group()) for call, some in calls for tensor in some]
        for call, tensor, group in trials:
            call(tensor.clone(), group)
        if rank == 0:
            for call, tensor, group in trials:
                shorten_timeout(group, 0.1)
                with pytest.raises(dist.DistBackendError, match="timed out"):
                    call(tensor, group)
                tensor.fill_(7)
        meet("restored", rank, range(2))
        for call, tensor, group in trials if rank else ():
            shorten_timeout(group, 0.3)
            with contextlib.suppress(dist.DistBackendError):
                call(tensor, group)
        meet("came", rank, range(2))
        time.sleep(0.2)
        return {value for _, tensor, _ in trials for value in tensor.cpu().unique().tolist()}

    # Without the comparison, the abandoned call is the one that holds the tensor.
    assert run_on(kind, main, env=UNCHECKED) == [{7}, {5}]


@pytest.mark.parametrize("is_async", [False, True])
def test_an_error_waits_until_a_slow_abort_has_stopped_the_library(is_async):
    class Slow(TransferOnly):
        """Its engine goes on writing until a while after it is told to stop."""

        def transfer(self, sends, recvs):
            self.is_stopped, self.target = False, recvs[0].tensor
            return self

        def wait(self, timeout):
            time.sleep(timeout)
            return False

        def abort(self):
            time.sleep(0.6)
            if hasattr(self, "target"):
                self.target.fill_(9)

    def main(rank, size):
        if rank == 0:
            tensor = torch.zeros(64, dtype=torch.uint8)
            threading.Timer(0.3, dist.group.WORLD.abort).start()
            with pytest.raises(dist.DistBackendError, match="aborted"):
                dist.broadcast(tensor, 1, async_op=is_async).wait()
            tensor.fill_(7)
            time.sleep(0.7)
            assert tensor.unique().tolist() == [7]
        meet("done", rank, range(2))

    run_ranks(main, 2, "toy", plugins=[toy(Slow, abort=True)], env=UNCHECKED)


@on("relay", "islands")
def test_nothing_that_was_posted_under_the_profiler_writes_after_it(kind):
    def main(rank, device):
        def step():
            dist.all_reduce(torch.ones(4))
            (dist.recv if rank else dist.send)(torch.ones(4), 1 - rank)

        for _ in range(6):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                step()
            assert not [event.name for event in profile.events() if event.name.startswith("gloo:")]
            zeros = [torch.zeros(4096, dtype=torch.int64) for _ in range(300)]
            for _ in range(4):
                step()
            assert not any(each.any() for each in zeros)

    run_on(kind, main)


@on(*ALL)
def test_a_call_leaves_a_tensor_as_resizable_as_it_found_it(kind):
    def main(rank, device):
        for call in (
            dist.all_reduce,
            lambda each: dist.broadcast(each, 0, async_op=True).wait(),
            lambda each: dist.broadcast(each, 0, async_op=True).get_future().wait(),
            lambda each: (dist.recv if rank else dist.send)(each, 1 - rank),
        ):
            call(tensor := torch.ones(1 << 14, device=device))
            tensor.resize_(1 << 15).untyped_storage().resize_(0)
            if device == "cpu":
                array = (frozen := torch.ones(1 << 14)).numpy()
                call(frozen)
                assert not frozen.untyped_storage().resizable() and array[0] == frozen[0] > 0

    run_on(kind, main)


@can_take_memory
@on(*ON_CPU)
def test_an_array_that_is_taken_in_flight_stays_valid(kind):
    def main(rank, device):
        for turn in range(2):
            tensor = torch.full([1 << 16], float(rank))
            rank == 1 and store().wait([f"taken{turn}"])
            work = dist.broadcast(tensor, 1, async_op=True)
            array = tensor.numpy()
            store().set(f"taken{turn}", "")
            work.wait()
            with pytest.raises(RuntimeError, match="not resizable"):
                tensor.resize_(1 << 20)
            assert array.min() == 1

    run_on(kind, main)


@can_take_memory
@on(*HOST_DRIVEN)
def test_a_resize_from_another_thread_during_a_blocking_call_is_an_error_or_waits(kind):
    def main(rank, device):
        outcomes = []
        for turn, resize in enumerate(
            [lambda t: t.untyped_storage().resize_(0), lambda t: t.resize_(1 << 24)]
        ):
            dist.all_reduce(tensor := torch.ones(9 << 20, device=device))

            def meddle(turn=turn, resize=resize, tensor=tensor):
                threading.Timer(0.2, store().set, (f"resized{turn}", "")).start()
                with contextlib.suppress(RuntimeError):
                    resize(tensor)

            (thread := threading.Timer(0.2, meddle)).start() if rank == 0 else store().wait(
                [f"resized{turn}"]
            )
            try:
                dist.all_reduce(tensor)
                outcomes.append(tensor.cpu().unique().tolist() if rank else "returned")
            except dist.DistBackendError as error:
                outcomes.append("resized while it ran" in str(error) and "lost")
            rank == 0 and thread.join()
        return outcomes

    assert run_on(kind, main) == [["returned" if "sim" in kind else "lost"] * 2, [[4]] * 2]


@on(*ALL)
def test_entries_that_share_memory_give_gloos_answer(kind):
    def main(rank, device):
        world = dist.group.WORLD
        for _ in range(2):
            flat = torch.ones(12, device=device)
            strided = torch.ones(8, device=device)[:: 1 + rank][:4]
            world.allreduce_coalesced([flat[:8], flat[4:], flat[:8], strided, strided]).wait()
            assert flat.tolist() == [2] * 12 and strided.tolist() == [2] * 4

            # The first entry's output is the second one's input.
            first, second = torch.full([2], 5.0 + rank, device=device), torch.zeros(4, device=device)
            with dist._coalescing_manager():
                dist.all_gather_into_tensor(first, torch.full([1], float(rank), device=device))
                dist.all_gather_into_tensor(second, first)
            assert (first.tolist(), second.tolist()) == ([0, 1], [5, 5, 6, 6])

            swapped = torch.full([1 << 18], float(rank), device=device)
            batch = [dist.P2POp(op, swapped, 1 - rank) for op in (dist.irecv, dist.isend)]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
            assert swapped.cpu().unique().tolist() == [1 - rank]

    run_on(kind, main)


@on("shm", "transport without abort", "transport without abort on sim")
def test_a_call_reads_what_the_call_before_it_writes(kind):
    def main(rank, device):
        view = torch.ones(8, device=device)[4:]
        rank and store().wait(["started"])
        works = [dist.all_reduce(view, async_op=True) for _ in range(3)]
        store().set("started", "")
        return all(work.wait() for work in works) and view.tolist()

    assert run_on(kind, main) == [[8] * 4] * 2


@on("shm", "shm in Python", "ccl")
def test_foreign_memory_is_kept_though_its_tensor_is_given_other_memory_in_flight(kind):
    def main(rank, device):
        dist.all_reduce(tensor := torch.from_numpy(torch.ones(9 << 20).numpy()))
        rank and store().wait(["swapped"])
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            tensor.data = torch.empty(0)
            store().set("swapped", "")
        return work.wait() and tensor.unique().tolist()

    assert run_on(kind, main) == [[], [4]]
