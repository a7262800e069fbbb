"""Tests that are written on torch's classes run on the chosen backend, and pass only if they used it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
THEIRS = """
import os
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.testing._internal.common_distributed import MultiProcContinuousTest, skip_if_lt_x_gpu
from torch.testing._internal.common_distributed import requires_accelerator_dist_backend
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fsdp import FSDPTest, get_devtype
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms


class Sharded(DTensorTestBase):
    world_size = 2

    @skip_if_lt_x_gpu(2)
    @with_comms
    def test_gathers(self):
        mesh = init_device_mesh(self.device_type, (2,))
        sharded = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)])
        self.assertEqual(sharded.full_tensor().tolist(), [0, 1, 2, 3])

    @with_comms
    def test_moves_nothing(self):
        self.assertEqual(os.environ["GARBLING_HOST"], f"host-{self.rank}")

    @skip_if_lt_x_gpu(8)
    def test_needs_eight(self):
        self.fail()


class Staged(MultiProcContinuousTest):
    @classmethod
    def backend_str(cls):
        return dist.get_default_backend_for_device(cls.device_type())

    @requires_accelerator_dist_backend(["nccl", "xccl"])
    def test_keeps_its_ranks(self):
        dist.all_reduce(total := torch.ones(1, device=torch.device(self.device_type(), self.rank)))
        self.assertEqual(total.item(), 2)


class Generic(FSDPTest):
    def test_reduces(self, device):
        dist.all_reduce(torch.ones(1, device=torch.device(device).type))


instantiate_device_type_tests(Generic, globals(), only_for=("cuda", "xpu"))


class Fully(FSDPTest):
    def test_sends(self):
        tensor = torch.full([4], 1.0 - self.rank, device=get_devtype())
        (dist.recv if self.rank else dist.send)(tensor, 1 - self.rank)
        self.assertEqual(tensor.tolist(), [1] * 4)

    def test_names_another_device(self):
        torch.ones(1, device="xla")
"""


def torch_tests(tmp_path, *words):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [
        sys.executable,
        "-m",
        "accel_plugins",
        "torch-tests",
        *words,
        "--json",
        tmp_path / "report.json",
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert (tmp_path / "report.json").exists(), result.stdout + result.stderr
    (run,) = json.loads((tmp_path / "report.json").read_text())["runs"]
    return result.returncode, {case["id"].rpartition("-")[2][:-1]: case["verdict"] for case in run["cases"]}


def test_each_gets_its_verdict_and_relay_tells_whose_fault_it_is(tmp_path):
    (tmp_path / "test_theirs.py").write_text(THEIRS)
    target = "--backend", "garbling", "--import", "garbling", "--world-size", "2", "--share-devices"
    assert torch_tests(tmp_path, tmp_path, "--device", "sim", *target) == (
        1,
        {
            "test_gathers": "pass",
            "test_keeps_its_ranks": "pass",
            "test_reduces_sim": "pass",
            "test_moves_nothing": "skipped",
            "test_needs_eight": "skipped",
            "test_sends": "wrong",
            "test_names_another_device": "device",
        },
    )


def test_without_a_path_it_runs_those_in_torchs_wheel(tmp_path):
    target = "--backend", "shm", "--world-size", "3"
    assert torch_tests(tmp_path, *target, "-k", "test_all_reduce_sum") == (0, {"test_all_reduce_sum": "pass"})
