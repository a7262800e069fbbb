"""``accel_plugins.init_process_group``, and torch's own function reaching a plugin by default."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import accel_plugins
from accel_plugins import SetupError
from ranks import run_ranks
from vendor_stand_ins import pretend_gpus

# With an empty cache, the simulated device and the C++ bridge are compiled first.
pytestmark = pytest.mark.timeout(900)

LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")

# Each rank starts in several ways, because a fresh interpreter with the simulated device is costly.
ON_SIM = """
import json, os, sys, warnings
import torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

def observe(device):
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False).to(device))
    model(torch.full((1, 1), dist.get_rank() + 1.0).to(device)).sum().backward()
    gradient = model.module.weight.grad.item()
    seen = [str(device), dist.get_backend_config(), str(dist.group.WORLD.bound_device_id), gradient]
    dist.destroy_process_group()
    return seen

def main(rank, folder):
    place = lambda name: dict(init_method=f"file://{folder}/{name}", rank=rank, world_size=2)
    mine, seen = torch.device("sim", rank), {}
    dist.init_process_group(**place("plain"))
    seen["plain"] = observe(torch.device("sim", torch.accelerator.current_device_index()))
    dist.init_process_group(**place("id"), device_id=mine)
    seen["device_id"] = observe(mine)

    import accel_plugins
    device = accel_plugins.init_process_group(rank=rank, world_size=2)
    seen["backend"] = dist.get_backend()
    seen["detected"] = observe(device)
    device = accel_plugins.init_process_group(**place("both"), cpu_backend="gloo")
    dist.all_reduce(on_cpu := torch.ones(1))
    seen["with gloo"] = [*observe(device), on_cpu.item()]
    device = accel_plugins.init_process_group("relay", **place("relay"), local_rank=1 - rank)
    seen["relay"] = [dist.get_backend(), observe(device)[::3]]
    try:
        accel_plugins.init_process_group(rank=rank, world_size=3)
    except accel_plugins.SetupError as error:
        seen["too many"] = str(error)
    with open(f"{folder}/seen{rank}", "w") as file:
        json.dump(seen, file)

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, [sys.argv[1]], nprocs=2)
"""


@pytest.fixture(scope="module")
def on_sim(tmp_path_factory):
    """What two ranks under mp.spawn saw, with no launcher variable and no address."""
    folder = tmp_path_factory.mktemp("sim")
    (folder / "script.py").write_text(ON_SIM)
    env = {**os.environ, "ACCEL_PLUGINS_SIM": "2"}
    subprocess.run([sys.executable, folder / "script.py", folder], env=env, check=True, timeout=850)
    return [json.loads((folder / f"seen{rank}").read_text()) for rank in range(2)]


def test_spawned_ranks_get_distinct_devices_and_only_that_backend(on_sim):
    for rank, seen in enumerate(on_sim):
        assert seen["detected"] == [f"sim:{rank}", "sim:simccl", f"sim:{rank}", 1.5]
        assert seen["backend"] == "simccl"


def test_torchs_own_function_reaches_the_plugin_with_ddp(on_sim):
    for rank, seen in enumerate(on_sim):
        assert seen["plain"] == [f"sim:{rank}", "sim:simccl", "None", 1.5]
        assert seen["device_id"] == [f"sim:{rank}", "sim:simccl", f"sim:{rank}", 1.5]


def test_gloo_can_be_added_for_cpu_tensors(on_sim):
    assert on_sim[1]["with gloo"] == ["sim:1", "cpu:gloo,sim:simccl", "sim:1", 1.5, 2]


def test_relay_runs_on_the_accelerator_and_the_local_rank_can_be_chosen(on_sim):
    assert [seen["relay"] for seen in on_sim] == [["relay", ["sim:1", 1.5]], ["relay", ["sim:0", 1.5]]]


def test_every_rank_hears_that_there_are_too_few_devices(on_sim):
    for seen in on_sim:
        assert "3 ranks on this host need a sim device each, but 2 can be used" in seen["too many"]


def test_with_no_launcher_the_world_is_one_and_the_environment_stays_as_it_was():
    def start(rank, size):
        for variable in LAUNCHER_VARIABLES:
            del os.environ[variable]
        before = dict(os.environ)
        device = accel_plugins.init_process_group(device="cpu")
        with pytest.raises(SetupError, match="exists already"):
            accel_plugins.init_process_group()
        return device, dist.get_backend(), dist.get_world_size(), dict(os.environ) == before

    assert run_ranks(start, 1) == [(torch.device("cpu"), "gloo", 1, True)]


def test_slurms_variables_place_the_ranks():
    def start(rank, size):
        for variable in LAUNCHER_VARIABLES:
            del os.environ[variable]
        os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), SLURM_STEP_NUM_TASKS=str(size))
        accel_plugins.init_process_group(init_method=os.environ["INIT_METHOD"])
        dist.all_reduce(total := torch.tensor([dist.get_rank()]))
        return dist.get_rank(), total.item()

    assert run_ranks(start, 3) == [(0, 3), (1, 3), (2, 3)]


def test_the_fall_back_to_relay_warns():
    def start(rank, size):
        selected = pretend_gpus("xpu", 2, backend_built=False)
        torch.accelerator.device_count = torch.xpu.device_count
        with pytest.warns(UserWarning, match="xpu has no usable backend of its own.*without XCCL"):
            device = accel_plugins.init_process_group(device_id=1)
        return str(device), selected, dist.get_backend()

    assert run_ranks(start, 1) == [("xpu:1", [1], "relay")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "cuda"}, "no GPU is visible"),
        ({"device_id": torch.device("cuda", 0)}, "no GPU is visible"),
        ({"device": "cuda:first"}, "is not a device"),
        ({"device": "cuda:0", "local_rank": 1}, "^device='cuda:0' and local_rank=1 disagree"),
        ({"device_id": -1}, "^-1 is not a device"),
        ({"backend": "cpu: shm, cuda: nccl"}, "^backend 'nccl' on device 'cuda' can't be used"),
        ({"device": "cpu", "device_id": torch.device("cuda", 0)}, "disagree"),
    ],
)
def test_a_refused_request_starts_nothing(arguments, message):
    def start(rank, size):
        pretend_gpus("cuda", 0)
        with pytest.raises(SetupError, match=message):
            accel_plugins.init_process_group(**arguments)
        return dist.is_initialized()

    assert run_ranks(start, 1) == [False]


@pytest.mark.parametrize(
    ("variables", "arguments", "outcome"),
    [
        ("LOCAL_RANK={rank} LOCAL_WORLD_SIZE=2 ZE_AFFINITY_MASK={rank}", {}, "xpu:0"),
        ("LOCAL_RANK=0 LOCAL_WORLD_SIZE=2", {}, "xpu:0"),
        ("LOCAL_RANK=", {}, "xpu:0"),
        ("LOCAL_RANK=-1", {"device": "xpu:0", "local_rank": -1}, "xpu:0"),
        ("LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", {}, "2 ranks on this host need a xpu device each, but 1"),
        ("ZE_AFFINITY_MASK={rank}", {"device": "xpu:1"}, "xpu:1 was asked for, but only 1"),
    ],
)
def test_ranks_that_each_see_one_device(variables, arguments, outcome):
    def start(rank, size):
        os.environ.update(item.split("=") for item in variables.format(rank=rank).split())
        pretend_gpus("xpu", 1)
        torch.accelerator.device_count = torch.xpu.device_count
        try:
            return str(accel_plugins.init_process_group("relay", os.environ["INIT_METHOD"], **arguments))
        except SetupError as error:
            return str(error)

    assert [seen[: len(outcome)] for seen in run_ranks(start, 2)] == [outcome] * 2


class Native(accel_plugins.NativePlugin):
    name = "vendors_own"
    device_type = "cpu"

    def load(self):
        dist.Backend.register_backend(self.name, dist.ProcessGroupGloo, devices=["cpu"])


def test_a_native_backend_that_torch_picks_by_default_runs_ddp():
    def train(rank, size):
        # No stand-in can put tensors on a vendor's device, so the CPU plays its part.
        dist.Backend.default_device_backend_map["cpu"] = Native.name
        torch._C._get_accelerator = lambda *_: torch.device("cpu")
        seen = []
        for moment in ("before_load", "after_load"):
            dist.init_process_group(
                init_method=os.environ["INIT_METHOD"] + moment, rank=rank, world_size=size
            )
            model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
            model(torch.full((1, 1), rank + 1.0)).sum().backward()
            seen.append((dist.get_backend_config(), model.module.weight.grad.item()))
            del model  # gloo can deadlock on the GIL if DDP holds the last reference to it
            dist.destroy_process_group()
        return seen

    assert run_ranks(train, 2, plugins=[Native]) == [[("cpu:vendors_own", 1.5)] * 2] * 2
