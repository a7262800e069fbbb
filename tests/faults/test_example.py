import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

EXAMPLE = Path(__file__).parents[2] / "examples" / "survive.py"


def losses_of_one_process():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    inputs = torch.randn(240, 8)
    for _ in range(20):
        model.zero_grad()
        (loss := nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))).backward()
        for parameter in model.parameters():
            parameter.data -= 0.05 * parameter.grad
        yield loss.item()


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="this torch can't shrink a group")
def test_training_that_loses_rank_0_has_the_losses_of_one_process():
    result = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=250)

    assert result.returncode == 0, result.stderr
    assert re.findall(r"(\d+) rank\(s\) on cpu with shm", result.stdout) == ["3", "2"]
    losses = dict(re.findall(r"step (\d+) loss (\S+)", result.stdout))
    assert list(map(float, losses.values())) == pytest.approx(list(losses_of_one_process()), rel=1e-3)
