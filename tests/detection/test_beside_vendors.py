"""The SDK beside stand-ins for the vendors' packages that replace torch's functions."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import accel_plugins
from accel_plugins.bridge import registration
from ranks import run_ranks
from sim_ranks import run_on_sim
from toy_backends import init, toy
from vendor_stand_ins import install_stand_in, use_site

PACKAGES = {"ascend": "torch_npu", "gaudi": "habana_frameworks.torch"}


def import_after_the_sdk(vendor, site):
    use_site(site)
    # This process imported torch before the package was there, so the SDK must look again.
    registration.announce("hccl", prepare=None)
    importlib.import_module(PACKAGES[vendor])


@pytest.mark.parametrize("vendor", PACKAGES)
def test_ddp_runs_on_an_sdk_backend_however_it_is_named(tmp_path, vendor):
    site = install_stand_in(vendor, tmp_path)

    def train(rank, size):
        import_after_the_sdk(vendor, site)
        accel_plugins.init_process_group("shm", os.environ["INIT_METHOD"])
        gradients = []
        for group in (None, dist.new_group(backend="cpu:shm")):
            model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False), process_group=group)
            model(torch.full((1, 1), rank + 1.0)).sum().backward()
            assert (group or dist.group.WORLD)._has_hooks() is False  # it asks the default backend
            gradients.append(model.module.weight.grad.item())
        return gradients

    assert run_ranks(train, 2) == [[1.5, 1.5]] * 2


def test_gaudis_wrapper_is_given_no_device_id(tmp_path):
    site = install_stand_in("gaudi", tmp_path)

    def start(rank, size):
        import_after_the_sdk("gaudi", site)
        dist.all_reduce(total := torch.ones(1, device=accel_plugins.init_process_group(device="sim")))
        return dist.get_backend(), total.item()

    assert run_on_sim(start, 1) == [("simccl", 1)]


@pytest.mark.parametrize(("chip", "coalesces"), [("", False), ("new", False), ("new", True)])
def test_torch_npus_batches_start_together(tmp_path, chip, coalesces):
    site = install_stand_in("ascend", tmp_path)

    def swap(rank, size):
        import_after_the_sdk("ascend", site)
        init("toy", rank, size, seconds=10)
        received, sent = torch.zeros(1), torch.tensor([rank + 1.0])
        ops = [dist.P2POp(dist.irecv, received, 1 - rank), dist.P2POp(dist.isend, sent, 1 - rank)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        return received.item()

    plugins = [toy(supports_coalescing=coalesces)]
    assert run_ranks(swap, 2, plugins=plugins, env={"STAND_IN_CHIP": chip}) == [2, 1]


SCRIPT = """
import {first}, {second}
import torch, torch.distributed as dist

torch.accelerator.device_count = lambda: 1  # the stand-ins have no C++ half to count their devices
for cpu_backend in ("gloo", None):
    device = accel_plugins.init_process_group(cpu_backend=cpu_backend)
    assert dist.get_backend_config().endswith(device.type + ":hccl")
    assert dist.group.WORLD._has_hooks() is False  # it asks the default backend
    for backend in ("gloo", "shm"):
        dist.all_reduce(torch.ones(1), group=dist.new_group(backend=backend))
    dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("vendor_first", [True, False])
@pytest.mark.parametrize("vendor", PACKAGES)
def test_autodetection_works_in_either_order_of_import(tmp_path, vendor, vendor_first):
    first, second = [PACKAGES[vendor], "torch, accel_plugins"][:: 1 if vendor_first else -1]
    paths = [install_stand_in(vendor, tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "STAND_IN_DEVICES": "1"}
    script = SCRIPT.format(first=first, second=second)
    subprocess.run([sys.executable, "-c", script], env=env, check=True, timeout=200)
