"""Code that asks for a backend's name or devices gets the truth, in a group of one job or of several."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from every_backend import on, run_on
from losing_ranks import gathered
from ranks import run_ranks
from sim_ranks import run_on_sim
from toy_backends import store


@on("shm", "relay", "transport", "simccl")
def test_a_group_gives_its_backends_name_and_only_devices_that_are_there(kind):
    def main(rank, device):
        world = dist.group.WORLD
        assert world._get_backend_name() == world.name() == dist.get_backend() != "custom"
        assert dist.new_group(backend="gloo").name() == "gloo"
        return dist.get_backend_config(), [each.type for each in world._device_types]

    name, device = {"transport": "acme"}.get(kind, kind), "sim" if kind == "simccl" else "cpu"
    if not torch.accelerator.is_available():
        assert run_on(kind, main, 1) == [(f"{device}:{name}", [device])]


@on("relay", "transport")
def test_a_sharded_tensor_is_gathered_and_loaded_where_a_rank_has_no_shard(kind, tmp_path):
    def main(rank, device):
        import torch.distributed.checkpoint as checkpoint
        from torch.distributed._shard import sharded_tensor

        def sharded(values):
            shards = [] if rank else [sharded_tensor.Shard.from_tensor_and_offsets(values, [0], 0)]
            return sharded_tensor.init_from_local_shards(shards, 4)

        checkpoint.save({"table": sharded(torch.arange(4.0))}, checkpoint_id=tmp_path)
        checkpoint.load({"table": (table := sharded(torch.zeros(4)))}, checkpoint_id=tmp_path)
        table.gather(1, whole := torch.zeros(4) if rank else None)
        return table.device.type, rank and whole.tolist()

    assert run_on(kind, main) == [("cpu", 0), ("cpu", [0, 1, 2, 3])]


@pytest.mark.parametrize("world", ["simccl", "gloo"])
def test_a_group_that_joins_two_jobs_works_on_a_device(world):
    """A trainer of one rank, and a server of two."""

    def main(rank, size):
        job, place, timeout = min(rank, 1), max(rank - 1, 0), timedelta(seconds=60)
        os.environ.update(RANK=str(place), LOCAL_RANK=str(place), WORLD_SIZE=str(1 + job))
        dist.init_process_group(world, f"{os.environ['INIT_METHOD']}{job}", timeout, 1 + job, place)
        group, _ = distributed_c10d._new_process_group_helper(
            3, rank, [], dist.Backend("simccl"), store(), group_name="weights", timeout=timeout
        )
        distributed_c10d._world.pg_group_ranks[group] = {each: each for each in range(3)}
        return gathered(rank, group, f"sim:{rank}")

    assert run_on_sim(main, 3) == [[0, 1, 2]] * 3


def test_a_barrier_waits_for_the_collectives_of_each_backend_in_its_group():
    def main(rank, size):
        for device in ("cpu", "sim"):
            dist.all_reduce(torch.ones(1, device=device))
            work = dist.all_reduce(torch.ones(1 << 22, device=device), async_op=True)
            dist.barrier(device_ids=[rank]) if rank else dist.barrier()
            assert work.is_completed()

    run_on_sim(main, 2, "cpu:shm,sim:simccl")


def test_on_the_cpu_an_all_gathers_future_gives_what_gloos_does():
    def main(rank, size):
        def value(group):
            outputs = [torch.zeros(2) for _ in range(size)]
            work = dist.all_gather(outputs, torch.full([2], float(rank)), group, async_op=True)
            return [each.tolist() for each in work.get_future().wait()]

        return value(None), value(dist.new_group(backend="shm"))

    assert run_ranks(main, 2, "gloo") == [([[0, 0], [1, 1]],) * 2] * 2


def test_on_a_device_it_gives_what_nccls_does():
    def main(rank, device):
        outputs = [torch.zeros(2, device=device) for _ in range(2)]
        work = dist.all_gather(outputs, torch.full([2], float(rank), device=device), async_op=True)
        return [each.tolist() for each in work.get_future().wait()]

    assert run_on("simccl", main) == [[[[0, 0], [1, 1]]]] * 2
