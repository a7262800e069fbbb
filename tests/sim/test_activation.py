"""Switching the device on, and what happens when it can't be. These need fresh interpreters."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from accel_plugins import SetupError
from accel_sim import Simccl
from ranks import run_ranks

UNCHANGED_SCRIPT = """
import torch
import torch.distributed as dist

dist.init_process_group(init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
device = torch.accelerator.current_accelerator()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False).to(device))
model(torch.full((1,), dist.get_rank() + 1.0, device=device)).backward()
print(dist.get_backend_config(), model.module.weight.device, model.module.weight.grad.item())
dist.all_reduce(torch.ones(4, device=device), async_op=True)
"""


def start(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env={**os.environ, **variables}, **pipes)


def finish(process, status=0):
    try:
        output = process.communicate(timeout=200)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def test_an_unchanged_script_finds_sim_and_simccl(tmp_path):
    arguments = ("-c", f"import sys{UNCHANGED_SCRIPT}", f"file://{tmp_path}/store")
    ranks = [start(*arguments, rank, ACCEL_PLUGINS_SIM="2") for rank in range(2)]
    for rank, process in enumerate(ranks):
        assert f"sim:simccl sim:{rank} 1.5" in finish(process)


def test_init_process_group_gives_each_rank_its_device():
    def main(rank, size):
        import torch.distributed as dist

        import accel_plugins

        device = accel_plugins.init_process_group(init_method=os.environ["INIT_METHOD"])
        return str(device), dist.get_backend()

    assert run_ranks(main, 2, env={"ACCEL_PLUGINS_SIM": "2"}) == [("sim:0", "simccl"), ("sim:1", "simccl")]


def test_the_slot_is_left_alone_unless_the_device_is_asked_for():
    def main(rank, size):
        import torch

        import accel_plugins

        reason = accel_plugins.detect().passed_over["simccl", "sim"]
        return torch._C._get_privateuse1_backend_name(), str(reason)

    ((owner, reason),) = run_ranks(main, 1)
    assert owner == "privateuseone"
    assert "ACCEL_PLUGINS_SIM" in reason


@pytest.mark.slow
def test_the_test_command_needs_no_variable():
    arguments = ("--device", "sim", "--backend", "simccl", "--world-size", 2, "-k", "barrier")
    assert "rank 0 on sim:0, 1 on sim:1" in finish(start("-m", "accel_plugins", "test", *arguments))


def test_a_vendor_keeps_the_slot_even_if_its_hook_runs_later(tmp_path):
    (tmp_path / "stand_in_vendor.py").write_text(
        "import torch\ntorch.utils.rename_privateuse1_backend('acme')\ndef autoload(): pass\n"
    )
    (metadata := tmp_path / "stand_in_vendor-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: stand-in-vendor\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\nacme = stand_in_vendor:autoload\n")
    script = f"import sys; sys.path.append({str(tmp_path)!r}); import torch; print(torch.device('acme:0'))"
    output = finish(start("-c", script, ACCEL_PLUGINS_SIM="2"))
    assert "the 'acme' device holds it" in output
    assert output.endswith("acme:0\n")


@pytest.mark.slow
def test_without_a_compiler_the_error_says_so_and_other_backends_still_run(tmp_path):
    variables = {"CXX": "no-such-compiler", "ACCEL_PLUGINS_CACHE": str(tmp_path), "ACCEL_PLUGINS_SIM": "2"}
    command = ("-m", "accel_plugins", "test", "--world-size", 2, "-k", "barrier")
    on_sim = start(*command, "--device", "sim", "--backend", "simccl", **variables)
    on_gloo = start(*command, "--backend", "gloo", **variables)
    assert "compiler 'no-such-compiler' was not found" in " ".join(finish(on_sim, 2).split())
    finish(on_gloo)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("ACCEL_PLUGINS_SIM", "two"),
        ("ACCEL_PLUGINS_SIM", "-1"),
        ("ACCEL_PLUGINS_SIM", "65"),
        ("ACCEL_PLUGINS_SIM_SCHEDULE", "eager"),
        ("ACCEL_PLUGINS_SIM_MINIMAL", "yes"),
        ("ACCEL_PLUGINS_SIM_COALESCING", "off"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, variable, value):
    monkeypatch.setenv("ACCEL_PLUGINS_SIM", "2")
    monkeypatch.setenv(variable, value)
    assert f"{variable} is {value!r}. Set it to" in Simccl().probe().reason
    with pytest.raises(SetupError, match=variable):
        Simccl().bind(0)


@pytest.mark.slow
def test_the_manuals_examples_run(tmp_path):
    page = (Path(__file__).parents[2] / "docs/simulator.md").read_text()
    script, race, graph = re.findall(r"```python\n(.*?)```", page, flags=re.DOTALL)
    (tmp_path / "script.py").write_text(script)
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    output = finish(start(*torchrun, tmp_path / "script.py", ACCEL_PLUGINS_SIM="2"))
    assert "sim:1" in output
    assert output.count("[2.0, 2.0, 2.0, 2.0]") == 2
    assert "after waiting: 1.0" in finish(start("-c", race, ACCEL_PLUGINS_SIM="1"))
    assert "2.0" in finish(start("-c", graph, ACCEL_PLUGINS_SIM="1"))
