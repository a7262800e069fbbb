"""Calls that run in C++ keep the engine's promises."""

import contextlib
import ctypes
import gc
import math
import os
import pickle
import random
import signal
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import allow_inflight_collective_as_graph_input_ctx

import accel_plugins
from accel_plugins.engine.supervision import health
from accel_shm import Shm
from accel_shm.communicator import ShmCommunicator
from bare_communicators import meet
from python_frames import engine_frames, everyday_calls
from ranks import COMPILED, run_ranks
from timing import soon
from toy_backends import TransferOnly, init, store, toy


def run(main, size=2, backend="shm", **options):
    return run_ranks(main, size, backend, env=COMPILED, **options)


def test_a_planned_call_runs_none_of_the_engines_python():
    def main(rank, size):
        everyday_calls(rank, size), everyday_calls(rank, size)
        with engine_frames() as frames:
            everyday_calls(rank, size)
        assert frames <= {"start_server", "submit"}

    run(main, 3)


def test_calls_end_while_another_thread_holds_the_gil():
    """Rank 0 holds it until rank 1, which needs rank 0 to go on, writes to a pipe."""

    def main(rank, size):
        everyday_calls(rank, size)
        pipe = os.environ["INIT_METHOD"].removeprefix("file://") + ".pipe"
        if rank == 0:
            os.mkfifo(pipe)
        dist.barrier()
        descriptor, total, received = os.open(pipe, os.O_RDWR), torch.ones(1 << 20), torch.empty(1 << 20)
        sent = torch.full_like(received, rank)
        if rank == 1:
            store().wait(["started"])
        works = [
            dist.all_reduce(total, async_op=True),
            dist.isend(sent, 1 - rank),
            dist.irecv(received, 1 - rank),
        ]
        if rank == 0:
            store().set("started", "")
            assert ctypes.PyDLL(None).read(descriptor, ctypes.create_string_buffer(1), 1) == 1
        assert all(work.wait() for work in works)
        os.write(descriptor, b"x" * rank)
        assert (total.unique().item(), received.unique().item()) == (2, 1 - rank)

    run(main, timeout=60)


def test_calls_keep_their_order_and_their_numbers_as_they_change_between_the_paths():
    def main(rank, size):
        total, works = torch.ones(2, 2), []
        if rank == 1:
            store().wait(["queued"])
        for step in range(12):
            # C++ leaves a call to Python while torch registers each Work. Each rank has that at other times.
            with allow_inflight_collective_as_graph_input_ctx(step % (3 + rank) == 2):
                works.append(
                    dist.all_reduce(
                        total, dist.ReduceOp.SUM if step % 2 else dist.ReduceOp.MAX, async_op=True
                    )
                )
        store().set("queued", "")
        dist.broadcast(total, 0)
        assert total.unique().tolist() == [64] and all(work.is_completed() for work in works)
        dump = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
        assert [entry["collective_seq_id"] for entry in dump] == list(range(1, 14))
        assert [entry["call"].split("=")[1][:3] for entry in dump[:-1]] == ["MAX", "SUM"] * 6
        assert {entry["state"] for entry in dump} == {"completed"}

    run(main)


def test_python_judges_calls_that_differ_and_the_group_goes_on():
    def main(rank, size):
        for _ in range(2):
            with pytest.raises(dist.DistBackendError, match=r"(?s)mismatch.*float32\[1\].*float32\[2\]"):
                dist.all_reduce(torch.ones(1 + rank))
            # Equal parts on one rank and the same as splits on the other are no mismatch.
            for splits in ([1, 1] if rank else None, None):
                output, input = torch.empty(2), torch.tensor([rank, rank + 10.0])
                dist.all_to_all_single(output, input, splits, splits, async_op=True).wait()
                assert output.tolist() == [10 * rank, 10 * rank + 1]

    run(main)


def test_a_batch_moves_to_python_whole_when_one_of_its_calls_needs_that():
    def main(rank, size):
        everyday_calls(rank, size)
        plain, strided = torch.zeros(2), torch.zeros(2, 2)[:, 0]
        sends = [dist.P2POp(dist.isend, torch.full([2], 1.0 + step), 1 - rank) for step in range(2)]
        recvs = [dist.P2POp(dist.irecv, tensor, 1 - rank) for tensor in (plain, strided)]
        (work,) = dist.batch_isend_irecv([*sends, *recvs])
        assert work.wait() and (plain.tolist(), strided.tolist()) == ([1, 1], [2, 2])
        dist.group.WORLD._start_coalescing(torch.device("cpu"))
        with pytest.raises(RuntimeError, match="inside a batch that has not ended"):
            dist.irecv(plain, 1 - rank).wait()
        everyday_calls(rank, size)

    run(main)


@pytest.mark.parametrize("call", ["blocking", "wait", "recv"])
def test_ctrl_c_ends_a_call_or_only_its_wait(call):
    def main(rank, size):
        everyday_calls(rank, size), everyday_calls(rank, size)
        meet("planned", rank, range(size))
        total = torch.ones(size)
        if rank == 1:
            store().wait(["interrupted"])
            return call != "wait" or dist.all_reduce(total)
        work = dist.all_reduce(total, async_op=True) if call == "wait" else None
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        soon(0.5, os.kill, os.getpid(), signal.SIGALRM)
        with pytest.raises(KeyboardInterrupt):
            work.wait() if work else dist.recv(total, 1) if call == "recv" else dist.all_reduce(total)
        store().set("interrupted", "")
        with contextlib.nullcontext() if work else pytest.raises(RuntimeError, match="interrupted half way"):
            work.wait() if work else dist.barrier()
        assert total.tolist() == ([2, 2] if work else [1, 1])
        return None

    run(main)


def test_a_call_that_nobody_waits_for_times_out_and_its_memory_goes_with_the_group():
    def main(rank, size):
        health._STORE_PATIENCE = 60  # or a slow answer would leave the absent rank unnamed
        group = dist.new_group(timeout=timedelta(seconds=60))
        group._get_backend(torch.device("cpu")).target.set_timeout(timedelta(seconds=0.5))
        if rank == 0:
            work = dist.all_reduce(tensor := torch.ones(4), group=group, async_op=True)
            memory = weakref.ref(tensor.untyped_storage())
            while not group._get_backend(torch.device("cpu")).get_error().value:
                time.sleep(0.02)
            del tensor
            dist.destroy_process_group(group)
            with pytest.raises(dist.DistBackendError, match=r"all_reduce.*timed out.*never arrived: \[1\]"):
                work.wait()
            gc.collect()
            assert memory() is None
        meet("ended", rank, range(size))

    run(main)


@pytest.mark.parametrize("growth", [0, 4])
def test_a_storage_that_is_being_resized_as_its_call_ends_gets_the_result_or_an_error(growth):
    """torch copies the old values and then moves the storage, which for this one takes milliseconds."""

    def main(rank, size):
        for _ in range(10):
            whole = torch.ones(1 << 23)
            dist.barrier()
            work = dist.all_reduce(view := whole[:4], async_op=True)
            if rank == 0:
                whole.resize_(len(whole) + growth) if growth else whole.untyped_storage().resize_(
                    whole.nbytes
                )
            with contextlib.suppress(*[dist.DistBackendError] if growth and rank == 0 else []):
                assert work.wait() and view.tolist() == [2] * 4

    run(main)


def test_a_caller_that_holds_the_gil_can_wait_for_a_late_peer():
    def main(rank, size):
        everyday_calls(rank, size)
        time.sleep(0.3 * (1 + rank))
        dist.Work.synchronize(dist.all_reduce(total := torch.ones(1), async_op=True))
        assert total.item() == 2

    run(main, timeout=60)


def test_a_wrong_root_or_op_is_refused():
    def main(rank, size):
        everyday_calls(rank, size)
        with pytest.raises(ValueError, match=r"the root .* is -1"):
            dist.group.WORLD.broadcast(torch.ones(1), -1)
        with pytest.raises(ValueError, match="`op` is"):
            dist.all_reduce(torch.ones(2), dist.ReduceOp(dist.ReduceOp.RedOpType(9)))

    run(main)


def test_small_sends_start_from_copies_as_in_python():
    def main(rank, size):
        everyday_calls(rank, size)
        tensors = [torch.full([4096], float(rank)) for _ in range(100)]
        ops = [dist.P2POp(op, tensor, 1 - rank) for op in (dist.isend, dist.irecv) for tensor in tensors]
        assert dist.batch_isend_irecv(ops)[0].wait() and torch.cat(tensors).unique().tolist() == [1 - rank]

    run(main)


def test_the_future_of_a_call_that_has_ended_is_made_in_cpp_and_keeps_its_callbacks_in_order():
    def main(rank, size):
        everyday_calls(rank, size)
        first, order = dist.all_reduce(total := torch.ones(2), async_op=True), []
        dist.barrier()
        with engine_frames() as frames:
            future = first.get_future()
            assert future.done() and future.wait()[0] is total and total.tolist() == [2, 2]
        assert frames <= {"current"}
        if rank == 1:
            store().wait(["attached"])
        second = dist.all_reduce(total, async_op=True).get_future().then(lambda _: order.append(2))
        doubled = future.then(lambda done: order.append(1) or done.value()[0].numel())
        store().set("attached", "")
        assert torch.futures.wait_all([second, doubled]) == [None, 2]
        return order

    assert run(main)[0] == [1, 2]


def test_a_small_call_on_a_python_transport_starts_on_its_caller_and_never_waits_there():
    def main(rank, size):
        dist.all_reduce(total := torch.ones(1))
        batches = accel_plugins.get_communicator().batches
        if rank == 1:
            store().wait(["returned"])
        with engine_frames() as frames:
            batches.clear()
            work = dist.all_reduce(total, async_op=True)
        store().set("returned", "")
        assert "transfer" in frames and work.wait() and (total.item(), len(batches)) == (4, 1)

    class Abortable(TransferOnly):
        def abort(self):
            self.inner.abort()

    run(main, 2, "toy", plugins=[toy(Abortable, abort=True, independent_p2p=True)])


def test_any_layout_is_copied_to_dense_memory_and_back():
    def main(rank, size):
        chooser = random.Random(0)
        for dtype in (torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128) * 30:
            shape = [chooser.choice([1, 2, 5, 33, 70]) for _ in range(chooser.randint(2, 3))]
            order, steps = chooser.sample(range(len(shape)), len(shape)), chooser.choices([1, 1, 2], k=3)
            values = torch.arange(math.prod(shape)).remainder(101).view(shape).to(dtype)
            whole = values.clone() if rank == 0 else torch.zeros_like(values)
            expected, index = whole.clone(), tuple(slice(None, None, step) for step in steps[: len(shape)])
            expected[index] = values[index]
            dist.broadcast(whole[index].permute(order), 0)
            assert torch.equal(whole, expected)
            dist.all_gather(
                parts := [values[index].permute(order).contiguous().zero_() for _ in "ab"],
                whole[index].permute(order),
            )
            assert all(torch.equal(part, values[index].permute(order)) for part in parts)

    run(main)


def test_a_group_is_freed_with_all_that_it_compiled():
    def main(rank, size):
        group = dist.new_group()
        everyday_calls(rank, size, group), everyday_calls(rank, size, group)
        engine = group._get_backend(torch.device("cpu")).target.groups[0]
        parts = [
            weakref.ref(each)
            for each in (engine, engine.collectives.queue, engine.messages.channels[0].queue)
        ]
        dist.destroy_process_group(group)
        del group, engine
        gc.collect()
        assert [part() for part in parts] == [None] * 3

    run(main)


def test_a_method_that_a_subclass_overrides_is_not_passed_over():
    class Doubling(ShmCommunicator):
        def all_reduce(self, tensor, op):
            super().all_reduce(tensor.mul_(2), op)

    def main(rank, size):
        for _ in range(3):
            dist.all_reduce(total := torch.ones(1))
            assert total.item() == 4

    run(main, 2, "doubling", plugins=[type("Plugin", (Shm,), {"name": "doubling", "communicator": Doubling})])


def test_one_rank_may_run_in_python_and_the_others_not():
    def main(rank, size):
        os.environ["ACCEL_PLUGINS_COMPILED"] = "0" if rank == 1 else "1"
        init("shm", rank, size)
        everyday_calls(rank, size)
        with engine_frames() as frames:
            everyday_calls(rank, size)
        return bool(frames)

    assert run_ranks(main, 3) == [False, True, False]
