"""Runs ``examples/``. Those that need another package are skipped without it; see scripts/test-frameworks."""

import importlib.util
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from installed_backends import environment_for, on_installed

EXAMPLES = Path(__file__).parents[2] / "examples"


def torchrun(ranks):
    return [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]


def train(launcher, example, *arguments, **variables):
    """Return the line that names the device and the backend, and the loss of each step."""
    command = [sys.executable, *launcher, EXAMPLES / example, *arguments]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=250)
    assert result.returncode == 0, result.stderr
    (setting,) = re.findall(r"\d+ rank\(s\) on .*", result.stdout)
    losses = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", result.stdout)]
    assert losses[-1] < losses[0]
    return setting, losses


@pytest.mark.slow
def test_one_script_trains_alike_alone_on_cpu_and_on_two_sim_devices():
    alone, expected = train([], "train.py", ACCEL_PLUGINS_DEVICE="cpu")
    simulated, losses = train(torchrun(2), "train.py", ACCEL_PLUGINS_SIM="2")

    assert (alone, simulated) == ("1 rank(s) on cpu with gloo", "2 rank(s) on sim with simccl")
    assert losses == pytest.approx(expected, rel=1e-3)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("package", "example", "launcher"),
    [
        ("accelerate", "finetune_distilgpt2.py", torchrun(2)),
        ("lightning", "train_lightning.py", []),
    ],
)
def test_a_framework_has_the_same_losses_on_shm_as_on_gloo(package, example, launcher):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    _, expected = train(launcher, example, "gloo")
    setting, losses = train(launcher, example, "shm")

    assert setting.endswith("on cpu with shm")
    assert losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("package", "example"), [("deepspeed", "train_deepspeed.py"), ("transformers", "train_trainer.py")]
)
def test_a_framework_that_asks_for_gloo_has_the_same_losses_on_its_replacement(package, example):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    asked, expected = train(torchrun(2), example)
    served, losses = train(torchrun(2), example, ACCEL_PLUGINS_REPLACE="gloo=shm")

    assert (asked, served) == ("2 rank(s) on cpu with gloo", "2 rank(s) on cpu with shm")
    assert losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.heavy
@pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="torchtitan is not installed")
def test_torchtitan_has_the_same_losses_on_four_ranks_as_alone():
    _, expected = train([], "train_torchtitan.py", "gloo")
    setting, losses = train(torchrun(4), "train_torchtitan.py", "shm")

    assert setting == "4 rank(s) on cpu with shm"
    assert losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.heavy
@on_installed
def test_a_server_of_another_size_has_the_trainers_loss_at_each_step_across_a_restart(backend, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = [f"--backend={backend}", f"--port={listener.getsockname()[1]}"]
    environment = environment_for(backend, tmp_path)

    def start(job, *launcher):
        command = ["timeout", "250", sys.executable, *launcher, EXAMPLES / "send_weights.py", job, *options]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    with start("train", *torchrun(2)) as trainer, start("serve", *torchrun(3), "--max-restarts=1") as server:
        trained, served = trainer.communicate()[0], server.communicate()[0]
    assert (trainer.returncode, server.returncode) == (0, 0)
    assert "step 4: the server is lost" in trained
    expected = dict(re.findall(r"step (\d+) loss (\S+)", trained))
    assert len(set(expected.values())) == 6
    for rank in range(3):
        losses = dict(re.findall(rf"server {rank} step (\d+) loss (\S+)", served))
        # The other ranks may be ended before they print the step of the death.
        assert losses == expected or (rank > 0 and losses | {"3": expected["3"]} == expected)
