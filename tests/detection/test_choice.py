import os
import sys
import time

import pytest

import accel_plugins
from accel_plugins import NativePlugin, Probe, SetupError
from ranks import run_ranks
from vendor_stand_ins import install_stand_in, pretend_gpus, use_site


def detect_after(prepare=lambda: None, *, plugins=(), env=None, **request):
    def detect(rank, size):
        prepare()
        try:
            return accel_plugins.detect(**request)
        except SetupError as error:
            return str(error)

    return run_ranks(detect, 1, plugins=plugins, env=env)[0]


def plugin(name, device_type, probe=lambda self: Probe(devices=2), **members):
    return type(
        name.title(), (NativePlugin,), dict(name=name, device_type=device_type, probe=probe, **members)
    )


def test_a_cuda_build_with_no_gpu_gets_gloo_and_a_reason_for_every_other_plugin():
    found = detect_after(lambda: pretend_gpus("cuda", 0))
    assert (found.backend, found.device_type, found.warnings) == ("gloo", "cpu", ())
    assert "no GPU is visible" in found.passed_over["nccl", "cuda"]
    assert "habana-torch-plugin is not installed" in found.passed_over["hccl", "hpu"]
    assert "gloo comes first on cpu" in found.passed_over["oneccl", "cpu"]
    assert ("gloo", "cpu") not in found.passed_over


@pytest.mark.parametrize("vendor", ["gaudi", "ascend", "intel"])
def test_a_stray_package_does_not_beat_a_gpu(tmp_path, vendor):
    site = install_stand_in(vendor, tmp_path)
    found = detect_after(lambda: (use_site(site), pretend_gpus("cuda", 4)))
    assert (found.backend, found.device_count, found.warnings) == ("nccl", 4, ())


def test_a_discrete_gpu_beats_an_integrated_one_unless_that_is_asked_for():
    def two_kinds():
        pretend_gpus("cuda", 1)
        pretend_gpus("xpu", 1)

    found = detect_after(two_kinds)
    assert found.backend == "nccl"
    assert "cuda comes first" in found.passed_over["xccl", "xpu"]
    assert detect_after(two_kinds, device="xpu").backend == "xccl"


def test_a_vendors_own_plugin_beats_the_shipped_ones_and_priority_settles_the_rest():
    plugins = [plugin("aaa", "mtia"), plugin("zzz", "xla", priority=1)]
    assert detect_after(lambda: pretend_gpus("cuda", 1), plugins=plugins[:1]).backend == "aaa"
    assert detect_after(plugins=plugins).backend == "zzz"


def test_a_cpu_plugin_never_displaces_gloo():
    assert detect_after(plugins=[plugin("eager", "cpu", priority=99)]).backend == "gloo"


def test_plugins_after_the_winner_are_not_probed():
    plugins = [plugin("first", "mtia", priority=1), plugin("second", "xla", lambda self: os._exit(3))]
    assert detect_after(plugins=plugins).backend == "first"


def test_an_argument_beats_its_variable():
    env = {"ACCEL_PLUGINS_BACKEND": "other"}
    plugins = [plugin("other", "cpu")]
    assert detect_after(plugins=plugins, env=env).backend == "other"
    assert detect_after(plugins=plugins, env=env, backend="GLOO").backend == "gloo"
    assert (
        detect_after(lambda: pretend_gpus("cuda", 1), env={"ACCEL_PLUGINS_DEVICE": "cpu"}).backend == "gloo"
    )


@pytest.mark.parametrize(
    ("request_", "env", "words"),
    [
        ({"device": "cuda"}, {}, ["device 'cuda' can't be used", "nccl on cuda: no GPU is visible"]),
        ({}, {"ACCEL_PLUGINS_BACKEND": "nccl"}, ["from ACCEL_PLUGINS_BACKEND", "no GPU is visible"]),
        ({}, {"ACCEL_PLUGINS_DEVICE": "cuda:1"}, ["Give the index in LOCAL_RANK"]),
        ({"backend": "hccl"}, {}, ["habana-torch-plugin is not", "torch-npu is not"]),
        ({"backend": "nccl", "device": "cpu"}, {}, ["nccl serves cuda, not cpu"]),
        ({"backend": "nccl2"}, {}, ["provides the backend 'nccl2'", "gloo"]),
        ({"device": "gpu"}, {}, ["knows the device 'gpu'"]),
        ({"backend": "cpu:gloo,nccl"}, {}, ["no list of backends"]),
        ({"backend": "cpu:gloo,cuda:nccl"}, {}, ["no GPU is visible"]),
    ],
)
def test_asking_for_what_is_absent_is_an_error_that_says_why(request_, env, words):
    message = detect_after(lambda: pretend_gpus("cuda", 0), env=env, **request_)
    assert all(word in message for word in words), message


def test_an_accelerator_without_a_usable_backend_gets_relay_and_a_warning():
    def gpu_without_nccl():
        os.environ["ACCEL_PLUGINS_NCCL_LIBRARY"] = "/nowhere/libnccl.so.2"
        pretend_gpus("cuda", 2, backend_built=False)

    found = detect_after(gpu_without_nccl)
    assert (found.backend, found.device_type, found.device_count) == ("relay", "cuda", 2)
    assert "through the host" in found.warnings[0]
    assert "built without NCCL" in found.warnings[0]
    assert detect_after(gpu_without_nccl, backend="relay").warnings == ()


def test_a_gpu_whose_driver_does_not_start_is_not_passed_over_in_silence():
    found = detect_after(lambda: pretend_gpus("cuda", 2, driver_works=False))
    assert found.backend == "gloo"
    assert "can't start their driver" in found.warnings[0]


@pytest.mark.parametrize(
    ("probe", "isolated", "words"),
    [
        (lambda self: 1 / 0, False, "raised ZeroDivisionError"),
        (lambda self: sys.exit(3), False, "raised SystemExit(3)"),
        (lambda self: True, False, "returned True instead of a Probe"),
        (lambda self: os._exit(127), True, "ended its process (exit status 127)"),
    ],
)
def test_a_faulty_probe_is_a_warning_and_detection_goes_on(probe, isolated, words):
    found = detect_after(plugins=[plugin("faulty", "mtia", probe)], isolated=isolated)
    assert found.backend == "gloo"
    assert words in found.warnings[0]


def test_an_isolated_probe_that_hangs_is_ended():
    def probe(rank, size):
        import multiprocessing

        from accel_plugins.detection.probing import probe_isolated

        found = probe_isolated(plugin("stuck", "mtia", lambda self: time.sleep(600))(), timeout=0.2)
        return found.reason, multiprocessing.active_children()

    assert run_ranks(probe, 1) == [("the probe did not answer within 0.2 s", [])]


@pytest.mark.parametrize(
    ("backend", "problem"),
    [
        ("gloo", None),
        ("GLOO", None),
        ("cpu:gloo", None),
        ("mpi", "not built in"),
        ("cpu:gloo,hpu:hccl", "package missing"),
        ("unheard_of", "package missing"),
        ("", "package missing"),
    ],
)
def test_probe_backend_answers_for_any_name(backend, problem):
    found = accel_plugins.probe_backend(backend)
    assert (bool(found), found.problem) == (problem is None, problem)
