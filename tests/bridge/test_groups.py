import os
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import accel_plugins
from losing_ranks import meet
from ranks import run_ranks
from sim_ranks import run_on_sim
from toy_backends import init, toy


def total(group=None, device="cpu"):
    dist.all_reduce(value := torch.tensor([dist.get_rank()], device=device), group=group)
    return value.item()


def test_the_communicator_learns_about_its_group():
    def main(rank, size):
        group = dist.new_group([1, 2], timedelta(seconds=77), pg_options={"lanes": 4})
        if rank:
            info = accel_plugins.get_communicator(group).group
            assert (info.rank, info.size, info.global_ranks) == (rank - 1, 2, (1, 2))
            assert (info.name, info.timeout.seconds, info.pg_options) == (group.group_name, 77, {"lanes": 4})
            assert total(group) == 3
        with pytest.raises(accel_plugins.SetupError, match="not built with the SDK"):
            accel_plugins.get_communicator(dist.new_group(backend="gloo"))

    run_ranks(main, 3, "toy", plugins=[toy()])


@pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "split_group"), reason="this torch can't split a CPU group"
)
@pytest.mark.parametrize("backend", ["shm", "relay"])
def test_split_group_leaves_out_the_other_ranks(backend):
    def main(rank, size):
        group = dist.group.WORLD.split_group([0, 2], timeout=timedelta(seconds=50))
        if rank == 1:
            assert group is None
        else:
            group.allreduce([value := torch.tensor([rank + 1])]).wait()
            assert value.item() == 4
            assert accel_plugins.get_communicator(group).group.global_ranks == (0, 2)
        assert total() == 3

    run_ranks(main, 3, backend)


@pytest.mark.parametrize("backend", ["shm", "relay"])
def test_groups_come_and_go_on_one_store_and_leave_nothing_behind(backend):
    def main(rank, size):
        shared, footprints = dist.FileStore(os.environ["INIT_METHOD"].removeprefix("file://")), []
        for turn in range(3):
            time.sleep(0.1 * rank)
            dist.init_process_group(backend, store=shared, rank=rank, world_size=size)
            assert total() == total(dist.new_group()) == 1
            dist.irecv(torch.empty(1), 1 - rank)
            dist.barrier()
            meet(f"turn{turn}-", rank, range(size))  # leaving fails the peer's receive, and so its barrier
            dist.destroy_process_group()
            while threading.active_count() > 1:
                time.sleep(0.01)
            with open("/proc/self/maps") as maps:
                footprints.append((len(os.listdir("/proc/self/fd")), maps.read().count("/dev/shm/#")))
        assert footprints == [(footprints[0][0], 0)] * 3

    run_ranks(main, 2)


def test_destroying_a_group_lets_started_collectives_finish():
    def main(rank, size):
        time.sleep(0.3 * rank)
        dist.all_reduce(value := torch.ones(1), async_op=True)
        dist.destroy_process_group()
        assert value.item() == 2

    run_ranks(main, 2, "shm")


def test_a_forked_child_gets_an_error_and_leaves_the_group_alone():
    def main(rank, size):
        if (child := os.fork()) == 0:
            try:
                total()
            except dist.DistBackendError as error:
                dist.destroy_process_group()
                os._exit(0 if "forked" in str(error) else 2)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert total() == 1

    run_ranks(main, 2, "relay")


def test_two_sdk_backends_share_a_group():
    def main(rank, size):
        assert total() == total(device=f"sim:{rank}") == 1
        assert accel_plugins.get_communicator(device="cpu").group.device.type == "cpu"
        assert accel_plugins.get_communicator(device="sim").group.device == torch.device("sim", rank)

    run_on_sim(main, 2, "cpu:shm,sim:simccl")


def test_debug_detail_works():
    def main(rank, size):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        init("shm", rank, size)
        assert total() == 1
        assert accel_plugins.get_communicator().group.rank == rank
        with pytest.raises(RuntimeError, match="mismatch"):
            dist.all_reduce(torch.ones(rank + 1))

    run_ranks(main, 2)


TRAIN = """
import copy, torch, torch.distributed as dist
dist.init_process_group("relay")
torch.manual_seed(0)
alone = torch.nn.Linear(4, 3).double()
together = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
data = torch.randn(5, 2, 8, 4).double()
for model, batches in ((alone, data), (together, data[:, dist.get_rank()])):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
torch.testing.assert_close(together.module.weight, alone.weight, rtol=0, atol=1e-12)
print("same weights")
"""


def test_a_script_that_imports_only_torch_trains_under_torchrun_and_exits_cleanly(tmp_path):
    (script := tmp_path / "train.py").write_text(TRAIN)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = subprocess.run([sys.executable, *launcher, script], capture_output=True, text=True, timeout=250)
    assert (result.returncode, result.stdout.count("same weights")) == (0, 2), result.stderr
