"""Tensors that could crash a rank or lose a result: freed, resized in flight, or with a lazy bit."""

import gc
import sys
import time

import pytest
import torch
import torch.distributed as dist

from accel_plugins.support import torch_internals
from ranks import IN_PYTHON, run_ranks
from sim_ranks import on_every_backend, run_on
from toy_backends import store

COUNT = 1 << 19
can_take_memory = pytest.mark.skipif(
    not torch_internals.find("UntypedStorage._swap_data_ptr_"), reason="this torch can't swap two storages"
)


@on_every_backend
def test_any_view_that_reaches_past_its_storage_is_refused(backend):
    def main(rank, device):
        for view, kept in [
            (lambda flat: flat[1024:], 0),
            (lambda flat: flat[-1:], 4 * 4095),
            (lambda flat: flat[::2], 4 * 4094),
            (lambda flat: flat.view(64, 64).t()[1:], 4 * 2048),
        ]:
            tensor = view(flat := torch.ones(4096, device=device))
            flat.untyped_storage().resize_(kept)
            for call in (dist.all_reduce, lambda each: dist.isend(each, 1 - rank)):
                with pytest.raises(ValueError, match="freed or shrunk"):
                    call(tensor)
        dist.barrier()

    run_on(backend, main)


@on_every_backend
@pytest.mark.parametrize("call", ["all_gather", "send"])
def test_an_input_may_be_freed_in_flight(backend, call):
    never_blocks = backend == "simccl" or torch_internals.find("UntypedStorage._swap_data_ptr_")

    def main(rank, device):
        flat, output = (
            torch.full([COUNT + 8], rank + 1.0, device=device),
            torch.zeros(2 * COUNT, device=device),
        )
        (dist.recv if rank else dist.send)(flat[:8], 1 - rank)  # a first message waits for its peer
        if rank == 1 and never_blocks:
            store().wait(["freed"])
        if call == "send":
            work = dist.irecv(output[:COUNT], 0) if rank else dist.isend(flat[8:], 1)
        else:
            work = dist.all_gather_into_tensor(output, flat[8:], async_op=True)
        assert flat.untyped_storage().resize_(0).nbytes() == 0
        litter = [torch.full([COUNT + 8], 9.0, device=device) for _ in range(4)]
        store().set("freed", "")
        work.wait()
        flat.untyped_storage().resize_(64)
        return output.cpu().unique().tolist(), len(litter)

    assert run_on(backend, main)[1][0] == ([0, 1] if call == "send" else [1, 2])


@can_take_memory
@pytest.mark.parametrize("backend", ["shm", "relay"])
def test_an_output_that_is_resized_in_flight_is_an_error_on_that_rank_alone(backend):
    def main(rank, size):
        tensor, received = torch.ones(COUNT), torch.zeros(COUNT)
        if rank == 1:
            store().wait(["resized"])
            dist.all_reduce(tensor), dist.send(tensor, 0)
            assert tensor.unique().tolist() == [2]
        else:
            works = dist.all_reduce(tensor, async_op=True), dist.irecv(received, 1)
            tensor.untyped_storage().resize_(0), received.resize_(2 * COUNT)
            store().set("resized", "")
            for work in works:
                with pytest.raises(dist.DistBackendError, match="resized while it ran"):
                    work.wait()
        dist.all_reduce(received := torch.ones(1), async_op=True).wait()
        assert received.resize_(COUNT)[0] == 2

    run_ranks(main, 2, backend)


@on_every_backend
def test_the_lazy_conjugate_and_negative_bits_give_right_values(backend):
    def main(rank, device):
        def negative(*values):
            return torch._neg_view(-torch.tensor(values, dtype=torch.float32, device=device))

        def conjugate(*values):
            return torch.tensor(values, dtype=torch.complex64, device=device).conj().resolve_conj().conj()

        # torch's functions refuse the conjugate bit themselves, and its ProcessGroup doesn't.
        world = dist.group.WORLD
        for lazy, unit in ((negative, 1), (conjugate, 1j)):
            world.allreduce([tensor := lazy(unit * (rank + 1))]).wait()
            world._allgather_base(whole := lazy(0, 0), lazy(unit * rank)).wait()
            world.allgather([parts := [lazy(0), lazy(0)]], [lazy(unit * rank)]).wait()
            (world.recv if rank else world.send)(
                [message := lazy(0 if rank else 5 * unit)], 1 - rank, 0
            ).wait()
            values = torch.cat([tensor, whole, *parts, message]).cpu().tolist()
            assert values == [unit * each for each in (3, 0, 1, 0, 1, 5)]
        dist.broadcast(tensor := negative(rank + 7), 1)
        assert tensor.item() == 8

    run_on(backend, main)


@pytest.mark.parametrize("backend", ["shm", "relay"])
def test_a_mismatch_shows_where_long_calls_differ(backend):
    def main(rank, size):
        for place in (0, 700, 1499):
            tensors = [torch.ones(11 + rank if index == place else 10) for index in range(1500)]
            with pytest.raises(
                dist.DistBackendError, match=r"rank 0: .*\[11\].*\n  rank 1: .*\[12\]"
            ) as raised:
                dist.group.WORLD.allreduce_coalesced(tensors).wait()
            assert len(str(raised.value)) < 3000

    run_ranks(main, 2, backend)


def test_a_storage_in_flight_can_be_moved_to_shared_memory_and_stays_there():
    def main(rank, size):
        buffer = torch.zeros(2 * COUNT)
        if rank == 1:
            # On older releases the move waits for the send.
            store().wait(["sent"]) if hasattr(torch.UntypedStorage, "_swap_data_ptr_") else time.sleep(0.5)
            dist.recv(buffer[:COUNT], 0), dist.recv(buffer[COUNT:], 0)
            return buffer[::COUNT].tolist()
        works = [dist.isend(buffer[:COUNT], 1)]
        buffer.share_memory_()[COUNT:] = 7
        works.append(dist.isend(buffer[COUNT:], 1))
        assert buffer.is_shared()
        store().set("sent", "")
        return [work.wait() for work in works]

    assert run_ranks(main, 2, "relay")[1] == [0, 7]


def test_resizing_a_storage_in_flight_to_its_own_size_changes_nothing():
    def main(rank, size):
        if rank == 1:
            store().wait(["resized"])
        work = dist.all_reduce(tensor := torch.ones(4), async_op=True)
        tensor.untyped_storage().resize_(tensor.nbytes)
        store().set("resized", "")
        return work.wait() and tensor.tolist()

    assert run_ranks(main, 2, "shm") == [[2] * 4] * 2


@pytest.mark.parametrize("env", [{}, IN_PYTHON], ids=["compiled", "in Python"])
def test_what_is_kept_of_long_lists_that_never_repeat_is_bounded(env):
    def main(rank, size):
        def steps(lengths):
            for length in lengths:
                dist.group.WORLD.allreduce_coalesced([*tensors, torch.ones(length)]).wait()
            gc.collect()
            return sys.getallocatedblocks()

        tensors = [torch.ones(4) for _ in range(999)]
        return -steps(range(1, 17)) + steps(range(17, 57))

    # Each list's plan has some 30,000 objects.
    assert run_ranks(main, 1, "shm", env=env)[0] < 250_000
