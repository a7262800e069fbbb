"""``ACCEL_PLUGINS_REPLACE``."""

import json
import logging.handlers
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import accel_plugins
from accel_plugins import SetupError, autoload
from accel_plugins.bridge.release import bridge_name
from accel_plugins.launch import resolve_target, run_on_ranks
from ranks import run_ranks
from sim_ranks import run_on_sim
from toy_backends import init

VARIABLE = "ACCEL_PLUGINS_REPLACE"


def replace(value):
    """Forked ranks have imported torch already, so this runs its hook again."""
    os.environ[VARIABLE] = value
    autoload.register_backends()


def server(group=None, device="cpu"):
    """Return the class of Communicator that carries a sum on this group."""
    dist.all_reduce(value := torch.ones(2, device=device), group=group)
    assert value.tolist() == [dist.get_world_size(group)] * 2
    return type(accel_plugins.get_communicator(group, device)).__name__


@pytest.mark.parametrize("backend", ["shm", "relay"])
def test_every_request_for_gloo_is_served_by_the_other_and_that_is_logged_once(backend):
    def main(rank, size):
        logging.getLogger("accel_plugins").addHandler(log := logging.handlers.BufferingHandler(100))
        replace(f" Gloo = {backend}, nccl={backend}")
        init("gloo", rank, size)
        requests = [None, "GLOO", dist.Backend.GLOO, "nccl", "cpu:gloo", "cpu:gloo,cuda:nccl", "undefined"]
        groups = [dist.group.WORLD, *(dist.new_group(backend=request) for request in requests)]
        assert {server(group) for group in groups} == {f"{backend.title()}Communicator"}
        assert (dist.get_backend(), dist.Backend("GLOO")) == (backend, "gloo")
        assert {group.name() for group in groups} == {backend}  # the default backend, which DDP looks for
        dist.monitored_barrier()
        dist.monitored_barrier(dist.new_group([0], backend="gloo"), wait_all_ranks=True)
        return [record.getMessage() for record in log.buffer]

    message = f"{VARIABLE} serves gloo with {backend}, and nccl with {backend}."
    assert run_ranks(main, 2) == [[message]] * 2


def test_a_replacement_brings_its_own_device_and_other_backends_stay():
    def main(rank, size):
        replace("nccl=simccl")
        init("cpu:gloo,cuda:nccl", rank, size, device_id=torch.device("sim", rank))
        assert dist.get_backend_config() == "cpu:gloo,sim:simccl"
        assert isinstance(dist.group.WORLD._get_backend(torch.device("cpu")), dist.ProcessGroupGloo)
        groups = [dist.group.WORLD, dist.new_group(backend="nccl")]
        if "backend" in dist.split_group.__wrapped__.__annotations__:
            groups.append(dist.split_group(split_ranks=[[0, 1]], backend="cuda:nccl"))
        return {server(group, f"sim:{rank}") for group in groups}

    assert run_on_sim(main, 2) == [{"StreamOrdered"}] * 2


def test_our_own_init_binds_the_replacements_device():
    def main(rank, size):
        os.environ[VARIABLE] = "nccl=simccl"
        device = accel_plugins.init_process_group("nccl", os.environ["INIT_METHOD"])
        return str(device), server(device=device)

    assert run_on_sim(main, 1) == [("sim:0", "StreamOrdered")]


@pytest.mark.slow
def test_the_commands_use_the_very_backend_that_they_name(monkeypatch):
    monkeypatch.setenv(VARIABLE, "gloo=shm")
    monkeypatch.syspath_prepend(Path(__file__).parent)
    assert run_on_ranks("test_replace:backend_in_use", (), resolve_target("gloo", "cpu", 1), timeout=200) == [
        "gloo"
    ]


def backend_in_use(rank):
    return dist.get_backend()


def test_a_wrong_value_is_a_setup_error_at_the_first_request():
    problems = {
        "gloo": "write pairs",
        "gloo=shm,": "write pairs",
        "gloo=shm=relay": "write pairs",
        "gloo=": "write pairs",
        "gloo=shm,gloo=relay": "replaced twice",
        "glo=shm": "no plugin provides the backend 'glo'. Installed: .*gloo",
        "nccl=acme": "no plugin provides the backend 'acme'",
        "gloo=cpu:shm": "no plugin provides the backend 'cpu:shm'",
        "gloo=ccl": "torch doesn't know the backend 'ccl'",
        "undefined=shm": "'undefined' is no backend",
        "gloo=shm,shm=relay": "shm both serves gloo and is replaced",
        "gloo=shm,shm=gloo": "shm both serves gloo and is replaced",
    }

    def main(rank, size):
        for value, problem in problems.items():
            replace(value)
            with pytest.raises(SetupError, match=f"{VARIABLE} is '{value}': .*{problem}"):
                init("gloo", rank, size)
        replace("nccl=shm")
        with pytest.raises(SetupError, match="asks for both gloo and shm on cpu"):
            init("cpu:gloo,cuda:nccl", rank, size)
        replace("gloo=gloo")
        init("gloo", rank, size)
        return dist.get_backend()

    assert run_ranks(main, 1) == ["gloo"]


def test_without_the_variable_torch_is_untouched():
    def main(rank, size):
        replace("")
        for function in (dist.Backend.__new__, dist.split_group, dist.monitored_barrier):
            assert "accel_plugins" not in function.__code__.co_filename
        if bridge_name() == "C++":  # the fault that `allow_monitored_barrier` repairs
            with pytest.raises(ValueError, match="only implemented for GLOO"):
                dist.monitored_barrier(dist.new_group(backend="shm"))
        return dist.group.WORLD.name()

    assert run_ranks(main, 1, "gloo") == ["gloo"]


def python(value, *arguments):
    variables = os.environ | {VARIABLE: value}
    return subprocess.run(
        [sys.executable, *arguments], env=variables, capture_output=True, text=True, timeout=250
    )


@pytest.mark.slow
def test_importing_torch_puts_it_into_effect():
    script = """
import torch
from torch.distributed import HashStore, get_backend, init_process_group
init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
add_length = torch.compile(lambda x: x + len(get_backend()), backend="eager", fullgraph=True)
print(add_length(torch.zeros(())).item())
"""
    result = python("gloo=relay", "-c", script)
    assert (result.stdout, result.stderr) == ("5.0\n", f"{VARIABLE} serves gloo with relay.\n")


@pytest.mark.slow
def test_doctor_shows_it_and_a_wrong_value_does_not_break_the_import_of_torch(tmp_path):
    doctor = "-m", "accel_plugins", "doctor", "--json", tmp_path / "report.json"
    result = python("gloo=shm,nccl=simccl", *doctor, "--device", "cpu")
    assert result.returncode == 0, result.stdout
    assert f"{VARIABLE} serves nccl with simccl.\nWarning: backend 'simccl' can't be used" in result.stdout
    assert "Choice: gloo on cpu, served by shm" in result.stdout

    result = python("gloo", *doctor)
    assert result.returncode == 2
    assert f"Error: {VARIABLE} is 'gloo': write pairs" in result.stdout
    assert json.loads(doctor[-1].read_text())["torch"]["import_error"] is None
