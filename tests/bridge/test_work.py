import gc
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed import P2POp

from accel_plugins import Support
from ranks import EAGER, UNCHECKED, run_ranks
from toy_backends import TransferOnly, store, toy

everywhere = pytest.mark.parametrize("backend", ["shm", "relay"])


@everywhere
def test_work_completes_without_being_waited_for(backend):
    def main(rank, size):
        large, received = torch.full([1 << 20], float(rank)), torch.empty(1 << 20)
        if rank == 1:
            store().wait(["started"])
        works = [dist.irecv(received, 1 - rank), dist.all_reduce(total := large + 1, async_op=True)]
        if rank == 0:
            assert not any(work.is_completed() for work in works)
            store().set("started", "")
        works.append(dist.isend(large, 1 - rank))
        while not all(work.is_completed() for work in works):
            time.sleep(0.01)
        assert (received[-1], total[-1]) == (1 - rank, 3)
        assert works[1].result()[0][0] == works[1].get_future().wait()[0][0] == 3

    run_ranks(main, 2, backend)


@everywhere
def test_tags_any_source_and_empty_messages(backend):
    def main(rank, size):
        if rank:
            works = [dist.isend(torch.full([count], rank), 0, tag=count) for count in (1 << 19, 0, 3)]
            for work in works:
                work.wait()
            return
        for count in (3, 0, 1 << 19):
            buffers = {
                dist.recv(buffer, tag=count): buffer for buffer in torch.zeros(2, count, dtype=torch.int64)
            }
            assert {source: buffer.sum() for source, buffer in buffers.items()} == {1: count, 2: 2 * count}

    run_ranks(main, 3, backend)


def test_a_finished_work_does_not_keep_its_input():
    def main(rank, size):
        input = torch.ones(4)
        memory = weakref.ref(input.untyped_storage())
        work = dist.all_gather_into_tensor(torch.empty(8), input, async_op=True)
        del input
        work.wait()
        gc.collect()
        assert memory() is None

    run_ranks(main, 2, "shm")


@pytest.mark.parametrize(("coalescing", "expected"), [(True, [([4, 8], [4, 8])]), (False, None)])
def test_the_vendor_sees_one_transfer_for_a_batch_and_no_message_to_itself(coalescing, expected):
    class Watched(TransferOnly):
        channels = {}

        def __init__(self, group):
            super().__init__(group)
            self.channels[group.channel] = self

    def main(rank, size):
        received = [torch.empty(count) for count in (1, 2, 3)]
        peers = [1 - rank, 1 - rank, rank]
        ops = [P2POp(dist.irecv, buffer, peer) for buffer, peer in zip(received, peers, strict=True)]
        ops += [P2POp(dist.isend, torch.full([count], float(rank)), peers[count - 1]) for count in (1, 2, 3)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        assert [buffer[-1] for buffer in received] == peers
        return Watched.channels["p2p"].batches

    plugin = toy(Watched, supports_coalescing=coalescing, independent_p2p=not coalescing)
    for batches in run_ranks(main, 2, "toy", plugins=[plugin], env=UNCHECKED | EAGER):
        assert batches == (expected or [([], [4]), ([], [8]), ([4], []), ([8], [])])


def test_a_handle_may_write_an_inference_tensor_when_it_is_polled():
    class Lazy(TransferOnly):
        def transfer(self, sends, recvs):
            return SimpleNamespace(wait=lambda timeout: all(each.tensor.fill_(7).all() for each in recvs))

    def main(rank, size):
        with torch.inference_mode():
            dist.recv(value := torch.zeros(1), 1 - rank)
        assert value.item() == 7

    run_ranks(main, 2, "toy", plugins=[toy(Lazy, ops={"transfer": Support()})], env=UNCHECKED | EAGER)
