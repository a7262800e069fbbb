"""Groups of several islands, on one host that ``ACCEL_PLUGINS_ISLAND`` divides."""

import hashlib
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import accel_plugins
from accel_plugins import Capabilities, Communicator, Plugin, SetupError, Support
from accel_shm.communicator import ShmCommunicator
from collective_checks import check_collectives
from ranks import run_ranks
from sim_ranks import run_on_sim
from toy_backends import TransferOnly, init, store, toy


def run_on_islands(names, function, backend="shm", seconds=60, run=run_ranks, **options):
    def main(rank, size):
        os.environ["ACCEL_PLUGINS_ISLAND"] = names[rank]
        init(backend, rank, size, seconds)
        return function(rank, size)

    return run(main, len(names), **options)


class OnlyAllReduce(Communicator):
    def __init__(self, group):
        super().__init__(group)
        self.inner = ShmCommunicator(group)

    def all_reduce(self, tensor, op):
        self.inner.all_reduce(tensor, op)


@pytest.mark.parametrize(
    ("backend", "names"),
    [("shm", "aba"), *(pytest.param(name, "baab", marks=pytest.mark.slow) for name in ("toy", "lacking"))],
)
def test_every_collective_works_with_no_change_to_the_backend(backend, names):
    def main(rank, size):
        island = tuple(other for other in range(size) if names[other] == names[rank])
        assert accel_plugins.get_communicator().group.global_ranks == island
        check_collectives(rank, size)
        large = torch.randn(600_000, generator=torch.Generator().manual_seed(rank))
        dist.all_reduce(large)
        terms = [torch.randn(len(large), generator=torch.Generator().manual_seed(r)) for r in range(size)]
        torch.testing.assert_close(large, sum(terms))
        for ranks in ([0, 1], [0, 2], [1, 2]):
            group = dist.new_group(ranks)
            if rank in ranks:
                dist.all_reduce(total := torch.tensor([rank]), group=group)
                assert total.item() == sum(ranks)
        return hashlib.sha256(large.numpy().tobytes()).hexdigest()

    lacking = toy(OnlyAllReduce, "lacking", ops={"all_reduce": Support(dtypes=["float32"])}, multi_host=False)
    assert len(set(run_on_islands(names, main, backend, plugins=[toy(multi_host=False), lacking]))) == 1


def test_a_device_with_streams_spans_islands():
    def main(rank, size):
        with torch.device("sim"):
            dist.all_reduce(large := torch.full([1_500_000], rank + 1.0), async_op=True).wait()
            dist.all_gather_into_tensor(everyone := torch.empty(size), torch.tensor([float(rank)]))
            dist.all_to_all_single(column := torch.empty(size), torch.arange(size) + 10.0 * rank)
            ring = [dist.P2POp(dist.isend, column, (rank + 1) % size)]
            ring += [dist.P2POp(dist.irecv, before := torch.empty(size), (rank - 1) % size)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        assert torch.sim.contexts() == [rank]
        return large.unique().tolist(), everyone.tolist(), before.tolist()

    results = run_on_islands("aab", main, "simccl", run=run_on_sim)
    assert results == [([6], [0, 1, 2], [rank, 10 + rank, 20 + rank]) for rank in (2, 0, 1)]


def test_messages_inside_an_island_use_the_vendor_and_a_batch_may_mix_both_kinds():
    made = []

    class Noted(TransferOnly):
        def __init__(self, group):
            super().__init__(group)
            made.append(self)

    def main(rank, size):
        peers = [peer for peer in range(size) if peer != rank]
        received = {peer: torch.zeros(5) for peer in peers}
        batch = [dist.P2POp(dist.irecv, received[peer], peer) for peer in peers]
        batch += [dist.P2POp(dist.isend, torch.full([5], 10.0 * rank + peer), peer) for peer in peers]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert all(tensor.tolist() == [10 * peer + rank] * 5 for peer, tensor in received.items())
        with pytest.raises(ValueError, match="any source"):
            dist.recv(received[peers[0]])
        return [each.group.global_ranks for each in made if each.group.channel == "p2p" and each.batches]

    plugins = [toy(Noted, multi_host=False)]
    assert run_on_islands("bab", main, "toy", plugins=plugins) == [[(0, 2)] * 2, [], [(0, 2)] * 2]


def test_tags_any_source_mismatches_and_timeouts_hold_across_islands():
    def main(rank, size):
        if rank == 0:
            sources = [dist.recv(torch.empty(1), tag=tag) for tag in (2, 1)]
            assert sources == [2, 1]
        else:
            dist.send(torch.ones(1), 0, tag=rank)
        with pytest.raises(dist.DistBackendError, match=r"(?s)mismatch.*rank 2: all_reduce\(float32\[9\]"):
            dist.all_reduce(torch.ones(9 if rank == 2 else 8))
        group = dist.new_group(timeout=timedelta(seconds=60))
        group._get_backend(torch.device("cpu")).target.set_timeout(timedelta(seconds=2))
        if rank != 2:
            with pytest.raises(dist.DistBackendError, match="timed out"):
                dist.all_reduce(torch.ones(1), group=group)
        store().set(f"done{rank}", ""), store().wait([f"done{each}" for each in range(size)])

    run_on_islands("aab", main)


def test_a_tag_that_the_vendor_lacks_is_refused_for_every_peer():
    def main(rank, size):
        for peer in {0, 1, 2} - {rank}:
            with pytest.raises(ValueError, match="tags are not supported"):
                dist.isend(torch.ones(1), peer, tag=7)

    run_on_islands(
        "aab", main, "toy", plugins=[toy(TransferOnly, ops={"transfer": Support()}, multi_host=False)]
    )


def test_every_survivor_is_told_of_a_death_in_another_island():
    def main(rank, size):
        dist.barrier()
        store().set(f"ready{rank}", "")
        if rank == 3:
            store().wait([f"ready{each}" for each in range(size)])
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 1:  # alive, and absent until its neighbour has been told
            store().wait(["told0"])
        start = time.monotonic()
        with pytest.raises(dist.DistBackendError, match="rank 3"):
            dist.all_reduce(torch.ones(1))
        store().set(f"told{rank}", "")
        assert time.monotonic() - start < 60, "it ended only at the timeout"

    run_on_islands("aabb", main, may_die=[3])


def test_the_plugin_or_the_user_names_the_backend_between_islands():
    class Named(Plugin):
        name, device_type, between_islands = "named", "cpu", "wire"
        communicator, capabilities = TransferOnly, Capabilities(multi_host=False)

    class Wire(TransferOnly):
        sent = 0

        def transfer(self, sends, recvs):
            Wire.sent += sum(each.tensor.nbytes for each in sends)
            return super().transfer(sends, recvs)

    def main(rank, size):
        sent = []
        for name in ("", "relay"):
            os.environ["ACCEL_PLUGINS_BETWEEN_ISLANDS"], Wire.sent = name, 0
            dist.all_reduce(tensor := torch.ones(100_000), group=dist.new_group())
            sent.append((tensor[-1].item(), Wire.sent))
        os.environ["ACCEL_PLUGINS_BETWEEN_ISLANDS"] = "shm"
        with pytest.raises(SetupError, match=r"ISLANDS names 'shm', which can't join them.*relay, wire"):
            dist.new_group()
        return sent

    results = run_on_islands("ab", main, "named", plugins=[Named, toy(Wire, "wire")])
    assert results == [[(2, 400_000 + 2064), (2, 0)]] * 2
