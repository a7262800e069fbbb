"""A device made with torch's own Python hook. It has no streams, though torch hands some out."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils import backend_registration

from ranks import run_ranks

pytestmark = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch has no such hook",
)


def test_ddp_trains_through_relay():
    def main(rank, size):
        from python_device import DEVICE

        dist.init_process_group("relay", os.environ["INIT_METHOD"], world_size=size, rank=rank)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(DEVICE))
        model(torch.full((1, 2), rank + 1.0).to(DEVICE)).sum().backward()
        return model.module.weight.grad.cpu().tolist()

    assert run_ranks(main, 2) == [[[1.5, 1.5]]] * 2


@pytest.mark.slow
def test_the_suite_runs_on_it():
    target = ["--import", "python_device", "--device", "plain", "--backend", "relay", "--share-devices"]
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "accel_plugins",
            "test",
            *target,
            "--world-size",
            "2",
            "-k",
            "float32 and n128",
        ],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])},
        capture_output=True,
        text=True,
        timeout=250,
    )
    assert result.returncode == 0, result.stdout + result.stderr
