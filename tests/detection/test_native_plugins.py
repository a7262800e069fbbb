"""The native plugins, against stand-ins for the vendors' packages and for a torch that sees GPUs."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import accel_plugins
from ranks import run_ranks
from vendor_stand_ins import TORCH, install_stand_in, pretend_gpus, use_site

DEVICES = {"gaudi": "hpu", "ascend": "npu"}


def alone(function, **env):
    return run_ranks(lambda *_: function(), 1, env=env)[0]


def sum_of_ranks(device_type):
    """The stand-ins' backends take CPU tensors, so they are called without torch's dispatch by device."""
    value = torch.tensor([dist.get_rank() + 1])
    dist.group.WORLD._get_backend(torch.device(device_type)).allreduce([value]).wait()
    return value.item()


def test_every_device_has_its_default_backend():
    defaults = {"cpu": "gloo", "cuda:1": "nccl", torch.device("xpu"): "xccl", "hpu": "hccl", "npu": "hccl"}
    assert {device: accel_plugins.default_backend(device) for device in defaults} == defaults
    with pytest.raises(accel_plugins.SetupError, match=r"knows the device 'gpu'.*cuda"):
        accel_plugins.default_backend("gpu")


def test_a_package_that_is_not_installed_leaves_torch_alone():
    assert "hccl" not in dist.Backend.backend_list
    assert dist.Backend.default_device_backend_map.get("hpu", "fake") == "fake"


@pytest.mark.parametrize("vendor", DEVICES)
@pytest.mark.parametrize(
    ("built_for", "env", "problem"),
    [
        (None, {}, "package missing"),
        ("2.5.1", {"STAND_IN_DEVICES": "2"}, "wrong torch"),
        (TORCH, {}, "no device"),
        (TORCH, {"STAND_IN_DEVICES": "2", "STAND_IN_WITHOUT_BACKEND": "1"}, "not built in"),
        (TORCH, {"STAND_IN_DEVICES": "2"}, None),
    ],
)
def test_hccl_probes_tell_the_obstacles_apart(tmp_path, vendor, built_for, env, problem):
    site = install_stand_in(vendor, tmp_path, built_for) if built_for else str(tmp_path)

    def probe():
        use_site(site)
        return accel_plugins.probe_backend("hccl", DEVICES[vendor]), accel_plugins.probe_backend("hccl")

    found, on_any_device = alone(probe, **env)
    assert (found.problem, found.devices) == (problem, 0 if problem else 2)
    assert on_any_device.problem == problem
    assert bool(found.reason) == bool(found.remedy) == bool(problem)


@pytest.mark.parametrize(("backend", "device_type"), [("nccl", "cuda"), ("xccl", "xpu")])
@pytest.mark.parametrize(
    ("gpu_build", "count", "built", "problem"),
    [
        (False, 0, False, "wrong torch"),
        (True, 0, True, "no device"),
        (True, 2, False, "not built in"),
        (True, 2, True, None),
    ],
)
def test_gpu_probes_tell_the_obstacles_apart(backend, device_type, gpu_build, count, built, problem):
    def probe():
        pretend_gpus(device_type, count, backend_built=built)
        if not gpu_build:
            setattr(torch.version, device_type, None)
        return accel_plugins.probe_backend(backend)

    assert alone(probe).problem == problem


@pytest.mark.parametrize(("release", "advised"), [("2.8.0", True), ("2.9.0", False)])
def test_the_discontinued_intel_packages_are_advised_only_on_their_last_torch(release, advised):
    def remedy():
        pretend_gpus("xpu", 1, backend_built=False)
        torch.__version__ = release
        return accel_plugins.probe_backend("xccl").remedy

    assert ("oneccl-bind-pt" in alone(remedy)) == advised


def test_a_rocm_build_gets_nccl():
    def detect():
        pretend_gpus("cuda", 8)
        torch.version.cuda, torch.version.hip = None, "6.4"
        return accel_plugins.detect()

    found = alone(detect)
    assert (found.backend, found.device_type, found.device_count) == ("nccl", "cuda", 8)


@pytest.mark.parametrize(
    ("built_for", "gpus", "problem"),
    [
        (None, 1, "package missing"),
        ("2.5.10+xpu", 1, "wrong torch"),
        (TORCH, 0, "no device"),
        (TORCH, 1, None),
    ],
)
def test_the_intel_extension_is_probed_without_an_import(tmp_path, built_for, gpus, problem):
    site = install_stand_in("intel", tmp_path, built_for) if built_for else str(tmp_path)

    def probe():
        use_site(site)
        pretend_gpus("xpu", gpus)
        return accel_plugins.probe_backend("ccl").problem, "intel_extension_for_pytorch" in sys.modules

    assert alone(probe) == (problem, False)


def test_an_xpu_without_xccl_gets_the_ccl_bindings(tmp_path):
    site = install_stand_in("intel", tmp_path)

    def start(rank, size):
        use_site(site)
        selected = pretend_gpus("xpu", 2, backend_built=False)
        torch.accelerator.device_count = torch.xpu.device_count
        device = accel_plugins.init_process_group(init_method=os.environ["INIT_METHOD"])
        return str(device), selected, dist.get_backend(), sum_of_ranks("xpu")

    assert run_ranks(start, 2) == [("xpu:0", [0], "ccl", 3), ("xpu:1", [1], "ccl", 3)]


@pytest.mark.parametrize("launcher", [True, False])
@pytest.mark.parametrize(("visible", "cards"), [(None, ["0", "1"]), ("4,6", ["4", "6"])])
def test_each_gaudi_rank_gets_its_own_card_at_index_0(tmp_path, launcher, visible, cards):
    site = install_stand_in("gaudi", tmp_path)

    def start(rank, size):
        use_site(site)
        if not launcher:
            for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
                del os.environ[variable]
            __import__("habana_frameworks.torch")
        device = accel_plugins.init_process_group(
            init_method=os.environ["INIT_METHOD"], rank=rank, world_size=size
        )
        return str(device), torch.hpu.acquired_card, dist.get_backend(), sum_of_ranks("hpu")

    env = {"STAND_IN_DEVICES": "8"} | ({"HABANA_VISIBLE_MODULES": visible} if visible else {})
    assert run_ranks(start, 2, env=env) == [("hpu:0", card, "hccl", 3) for card in cards]


def test_a_gaudi_rank_with_no_card_is_refused_and_not_sent_to_the_cpu(tmp_path):
    site = install_stand_in("gaudi", tmp_path)

    def start(rank, size):
        use_site(site)
        with pytest.raises(
            accel_plugins.SetupError, match="3 ranks on this host need a hpu device each, but 2"
        ):
            accel_plugins.init_process_group(init_method=os.environ["INIT_METHOD"])

    env = {"STAND_IN_DEVICES": "8", "HABANA_VISIBLE_MODULES": "5,6", "LOCAL_WORLD_SIZE": "3"}
    run_ranks(start, 3, env=env)


def test_a_gaudi_rank_that_is_shown_one_card_takes_it(tmp_path):
    site = install_stand_in("gaudi", tmp_path)

    def start(rank, size):
        use_site(site)
        os.environ["HABANA_VISIBLE_MODULES"] = str(5 + rank)
        accel_plugins.init_process_group(init_method=os.environ["INIT_METHOD"])
        return torch.hpu.acquired_card, sum_of_ranks("hpu")

    assert run_ranks(start, 2, env={"STAND_IN_DEVICES": "8"}) == [("5", 3), ("6", 3)]


def test_ascend_ranks_get_hccl_on_npu(tmp_path):
    site = install_stand_in("ascend", tmp_path)

    def start(rank, size):
        use_site(site)
        # The stand-in has no C++ half, through which torch would count its devices.
        torch.accelerator.device_count = lambda: 2
        device = accel_plugins.init_process_group(init_method=os.environ["INIT_METHOD"])
        return str(device), torch.npu.current, dist.get_backend(), sum_of_ranks("npu")

    expected = [("npu:0", 0, "hccl", 3), ("npu:1", 1, "hccl", 3)]
    assert run_ranks(start, 2, env={"STAND_IN_DEVICES": "2"}) == expected


ONLY_TORCH = """
import sys, torch, torch.distributed as dist
assert ("habana_frameworks.torch" in sys.modules) == {autoload}
assert dist.get_default_backend_for_device("hpu") == "hccl"
assert dist.get_default_backend_for_device("cpu") == "gloo"
for _ in range(2):
    dist.init_process_group("cpu:gloo,hpu:hccl", store=dist.HashStore(), rank=0, world_size=1)
    assert torch.hpu.acquired_card == "any"
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("autoload", [False, True])
def test_a_script_that_imports_only_torch_reaches_a_native_backend(tmp_path, autoload):
    site = install_stand_in("gaudi", tmp_path, autoload=autoload)
    env = {**os.environ, "PYTHONPATH": site, "STAND_IN_DEVICES": "1"}
    subprocess.run(
        [sys.executable, "-c", ONLY_TORCH.format(autoload=autoload)], env=env, check=True, timeout=200
    )


class Guarded(accel_plugins.NativePlugin):
    name = "guarded"
    device_type = "cpu"

    def probe(self):
        if os.environ.get("UNPLUGGED"):
            return accel_plugins.Probe(0, "no device", "the card is unplugged", "plug it in")
        return super().probe()

    def load(self):
        if self.name not in dist.Backend.backend_list and not os.environ.get("FORGETFUL"):
            dist.Backend.register_backend(self.name, dist.ProcessGroupGloo, devices=["cpu"])


def test_a_vendor_that_registers_only_a_free_name_finds_it_free():
    assert run_ranks(lambda *_: sum_of_ranks("cpu"), 2, "guarded", plugins=[Guarded]) == [3, 3]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("UNPLUGGED", "the card is unplugged; plug it in"), ("FORGETFUL", r"after `load\(\)`")],
)
def test_naming_an_unusable_native_backend_to_torch_gives_the_reason(fault, message):
    def start(rank, size):
        for _ in range(2):
            with pytest.raises(accel_plugins.SetupError, match=message):
                dist.init_process_group("guarded", store=dist.HashStore(), rank=0, world_size=1)

    run_ranks(start, 1, plugins=[Guarded], env={fault: "1"})


def test_a_package_that_the_program_imports_finds_its_name_free_and_everyone_else_taken(tmp_path):
    (tmp_path / "zed_torch.py").write_text(
        "import torch.distributed as dist\n"
        "if not dist.is_backend_available('zed'):\n"
        "    dist.Backend.register_backend('zed', dist.ProcessGroupGloo, devices=['cpu'])\n"
    )

    def main(rank, size):
        use_site(str(tmp_path))
        members = {"name": "zed", "device_type": "cpu", "requires": ["zed_torch"]}
        accel_plugins.register(type("Zed", (accel_plugins.NativePlugin,), members))
        assert dist.is_backend_available("zed")
        import zed_torch  # noqa: F401

        dist.init_process_group("zed", store=dist.HashStore(), rank=0, world_size=1)
        return dist.Backend.backend_list.count("zed")

    assert run_ranks(main, 1) == [1]
