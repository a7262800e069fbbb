import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import P2POp, distributed_c10d

import accel_plugins
from accel_plugins import SetupError
from ranks import run_ranks
from sim_ranks import run_on_sim
from toy_backends import store


def torchs_tables():
    world = distributed_c10d._world
    names = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "tags_to_pg", "pg_to_tag")
    return [len(getattr(world, name)) for name in names], world.group_count, world.default_pg


def use(group, device="cpu"):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    assert dist.get_process_group_ranks(group) == list(range(size))
    dist.all_reduce(total := torch.tensor([rank + 1.0], device=device), group=group)
    dist.broadcast(last := torch.tensor([float(rank)], device=device), src=size - 1, group=group)
    before, after, received = (rank - 1) % size, (rank + 1) % size, torch.zeros(1, device=device)
    ring = [
        P2POp(dist.isend, total + rank, after, group),
        P2POp(dist.irecv, received, group=group, group_peer=before),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    dist.all_gather_object(names := [None] * size, f"rank {rank}", group)
    dist.barrier(group)
    assert (total.item(), last.item()) == (size * (size + 1) / 2, size - 1)
    assert (received.item(), names[-1]) == (total.item() + before, f"rank {size - 1}")
    return group.group_name


@pytest.mark.parametrize("backend", ["shm", "relay", "gloo"])
@pytest.mark.parametrize("kind", ["HashStore", "TCPStore"])
def test_three_threads_are_three_ranks_and_torch_knows_nothing_of_it(backend, kind):
    def main(rank, size):
        shared = dist.HashStore() if kind == "HashStore" else dist.TCPStore("127.0.0.1", 0, is_master=True)
        before, together = torchs_tables(), threading.Barrier(3, timeout=30)

        def as_rank(rank):
            names = []
            for _ in range(2):  # the second group finds the first one's keys in the store
                group = accel_plugins.create_group(
                    backend, store=shared, rank=rank, size=3, timeout=timedelta(seconds=30)
                )
                names.append(use(group))
                assert (dist.get_backend(group), dist.is_initialized(), torchs_tables()) == (
                    backend,
                    False,
                    before,
                )
                together.wait()
                dist.destroy_process_group(group) if rank else group.shutdown()
            return tuple(names)

        with ThreadPoolExecutor(3) as pool:
            (names,) = set(pool.map(as_rank, range(3)))
        assert names[0] != names[1]

    run_ranks(main, 1)


def test_it_lives_beside_a_default_group_and_outlives_it():
    def main(rank, size):
        group = accel_plugins.create_group("shm", store=store(), rank=1 - rank, size=2)
        assert (dist.get_rank(), dist.get_rank(group)) == (rank, 1 - rank)
        with pytest.raises(TypeError, match="BAND"):
            dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND, group=group)
        dist.destroy_process_group()
        use(group)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
        model(torch.full([1], 2.0 * rank)).backward()
        assert model.module.weight.grad.item() == 1

    run_ranks(main, 2, "relay")


@pytest.mark.parametrize("backend", ["simccl", "relay"])
def test_it_takes_the_device_that_it_is_given_and_leaves_the_current_one(backend):
    def main(rank, size):
        group = accel_plugins.create_group(
            backend, store=store(), rank=rank, size=2, device=f"sim:{1 - rank}"
        )
        assert torch.sim.current_device() == rank
        torch.sim.set_device(1 - rank)
        use(group, f"sim:{1 - rank}")

    run_on_sim(main, 2)


@pytest.mark.parametrize("backend", ["shm", "relay"])
@pytest.mark.parametrize("end", ["abort", pytest.param("shutdown", marks=pytest.mark.slow)])
def test_shutdown_and_abort_need_no_peer(backend, end):
    def main(rank, size):
        group = accel_plugins.create_group(backend, store=store(), rank=rank, size=2)
        if rank == 1:
            return store().wait(["ended"])
        works = (
            dist.all_reduce(torch.ones(1), group=group, async_op=True),
            dist.irecv(torch.ones(1), 1, group),
        )
        getattr(group, end)()
        for work in works:
            with pytest.raises(dist.DistBackendError, match=r"aborted|destroyed"):
                work.wait()
        return store().set("ended", "")

    run_ranks(main, 2)


def test_bad_arguments_and_absent_ranks_are_named():
    def main(rank, size):
        good = {"store": dist.HashStore(), "rank": 0, "size": 1}
        for backend, changes, words in [
            ("shm", {"rank": 1}, "no rank 1 in a group of size 1"),
            ("shm", {"store": "tcp://here"}, "Pass a torch.distributed.Store"),
            ("shm", {"timeout": 5}, "Pass a positive datetime.timedelta"),
            ("shm", {"device": "cuda"}, "serves cpu, not cuda"),
            ("shm", {"device": "warp"}, "no device"),
            ("nope", {}, "no plugin provides"),
            ("xccl", {}, "built with the SDK, gloo and nccl"),
            *[("nccl", {}, "can't be used here")] * (not torch.cuda.is_available()),
        ]:
            with pytest.raises(SetupError, match=words):
                accel_plugins.create_group(backend, **good | changes)
        for backend in ("shm", "gloo"):
            with pytest.raises(dist.DistBackendError, match=r"never arrived: \[1\]"):
                accel_plugins.create_group(backend, **good | {"size": 2}, timeout=timedelta(seconds=0.2))

    run_ranks(main, 1)
