"""Each test starts a fresh interpreter, since discovery happens during ``import torch``."""

import os
import subprocess
import sys

import pytest
import torch

from ranks import run_ranks
from toy_backends import init, toy
from vendor_stand_ins import write_distribution

VENDOR = """
{top}
from accel_plugins import Communicator, Plugin
class Silent(Communicator):
    def transfer(self, sends, recvs): ...
class Backend(Plugin):
    name, device_type, communicator, requires = {name!r}, {device!r}, Silent, {requires!r}
"""
INIT = """
import torch, torch.distributed as dist
def init(backend):
    try:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    except Exception as error:
        return str(error)
    dist.all_reduce(torch.ones(1))
    name = dist.group.WORLD.name()
    dist.destroy_process_group()
    return name
"""


def install(site, module, name, device="cpu", top="", requires=()):
    (site / f"{module}.py").write_text(VENDOR.format(top=top, name=name, device=device, requires=requires))
    write_distribution(site, module, entry_points=f"[accel_plugins]\n{name} = {module}:Backend")


def run(site, script):
    env = {**os.environ, "PYTHONPATH": str(site)}
    result = subprocess.run(
        [sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=250
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_a_blocked_plugin_is_never_imported_and_the_others_work(tmp_path, monkeypatch):
    install(tmp_path, "good", "goodccl")
    install(tmp_path, "crashes", "crashccl", top="import os; os.abort()")
    monkeypatch.setenv("ACCEL_PLUGINS_BLOCK", "crashccl, typo")
    script = """
import accel_plugins, pytest, subprocess, sys
assert init("goodccl") == "goodccl"
with pytest.raises(accel_plugins.SetupError, match="blocked.*ake it out of ACCEL_PLUGINS_BLOCK"):
    accel_plugins.init_process_group("crashccl")
doctor = subprocess.run([sys.executable, "-m", "accel_plugins", "doctor"], capture_output=True, text=True)
assert "blocks crashccl" in doctor.stdout and "blocks typo" in doctor.stdout, doctor
"""
    run(tmp_path, INIT + script)


def test_installed_plugins_work_and_broken_ones_explain_themselves_on_use(tmp_path):
    install(tmp_path, "good", "goodccl")
    install(tmp_path, "card", "cardccl", "mtia")
    install(tmp_path, "absent", "absentccl", "ipu", requires=["no_such_vendor"])
    install(tmp_path, "raises", "raisesccl", top="raise OSError('no libfoo.so')")
    install(tmp_path, "exits", "exitsccl", top="raise SystemExit(3)")
    install(tmp_path, "twin1", "twinccl")
    install(tmp_path, "twin2", "twinccl")
    install(tmp_path, "squatter", "mpi")
    script = """
import sys
assert not {"accel_plugins.engine", "accel_shm.communicator", "rich", "click"} & set(sys.modules)
assert dist.get_default_backend_for_device("mtia") == "cardccl"
assert "ipu" not in dist.Backend.default_device_backend_map
assert init(None) == init("cpu:gloo") == "gloo"
assert init("goodccl") == init("cpu:goodccl") == "goodccl"
assert "no libfoo.so" in init("raisesccl") and "SystemExit" in init("exitsccl")
assert "twin1:Backend" in init("twinccl") and "twin2:Backend" in init("twinccl")
assert "no_such_vendor is not installed" in init("absentccl")
assert "MPI" in init("mpi")
"""
    run(tmp_path, INIT + script)


@pytest.mark.parametrize(
    "first", ["import eager", "from accel_plugins.loading.registry import registry; registry.plugins()"]
)
def test_a_plugin_that_imports_torch_may_be_imported_before_it(tmp_path, first):
    install(tmp_path, "eager", "eagerccl", top="import torch")
    run(tmp_path, f"{first}\n{INIT}\nassert init('eagerccl') == 'eagerccl', init('eagerccl')")


def test_registering_a_taken_name_is_refused_and_torchs_backend_still_works():
    def main(rank, size):
        import accel_plugins

        with pytest.raises(accel_plugins.PluginError, match="already uses that name"):
            accel_plugins.register(toy(name="ucc"))
        with pytest.raises(accel_plugins.PluginError):
            accel_plugins.register(toy(name="shm"))
        with pytest.raises(accel_plugins.PluginError):
            accel_plugins.register(toy(name="gloo"))
        init("shm", rank, size)
        assert accel_plugins.probe_backend("gloo")

    run_ranks(main, 1)


def test_registering_before_torch_is_imported_does_not_upset_its_hook():
    script = """
import accel_plugins
accel_plugins.register(type("Early", (accel_plugins.NativePlugin,), {"name": "early", "device_type": "cpu"}))
import torch
assert {"early", "shm"} <= set(torch.distributed.Backend.backend_list)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.skipif(torch.__version__ < "2.14", reason="this torch has no entry point for backends")
def test_torch_finds_a_backend_by_its_own_entry_point_when_autoloading_is_off():
    script = """
import torch, torch.distributed as dist
assert "shm" not in dist.Backend.backend_list
dist.init_process_group("shm", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
"""
    environment = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=120)
