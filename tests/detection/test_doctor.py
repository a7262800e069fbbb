import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

from accel_plugins.doctor.diagnosis import untested_note
from vendor_stand_ins import TORCH, install_stand_in, write_distribution

TROUBLE = """
import os, signal, time
from accel_plugins import NativePlugin, Plugin, Probe

def native(name, probe=None, **members):
    probe = probe or NativePlugin.probe
    return type(name, (NativePlugin,), dict(name=name, device_type="cpu", probe=probe, **members))

def crash(self):
    print("driver says goodbye", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

raises = native("raises", lambda self: open("/[/red]/missing"))
hangs = native("hangs", lambda self: time.sleep(600))
crashes = native("crashes", crash)
future = native("future", api_version=99)
vague = native("vague", versions=lambda self: 1 / 0)
twin, other_twin = native("twin"), native("twin")

class hollow(Plugin):
    name, device_type, communicator = "hollow", "cpu", "nowhere:Communicator"
"""


def doctor(tmp_path, *arguments, **env):
    report = tmp_path / "report.json"
    command = [sys.executable, "-m", "accel_plugins", "doctor", "--json", report, *arguments]
    env = {**os.environ, "PYTHONPATH": str(tmp_path), **env}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=250, check=False)
    assert "Traceback" not in result.stderr, result.stderr
    return result, json.loads(report.read_text()) if report.exists() else None


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


def test_a_healthy_host(tmp_path):
    result, report = doctor(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stdout
    assert report["format"] == 1
    assert report["torch"]["version"].startswith(TORCH)
    assert report["bridge"] in ("Python", "C++")
    assert report["default_backends"]["xpu"] == "xccl"
    assert (report["choice"]["backend"], report["choice"]["device_type"]) == ("gloo", "cpu")
    plugins = by_name(report["plugins"])
    assert [plugins[name]["flags"]["supports_coalescing"] for name in ("gloo", "nccl")] == [False, True]
    assert plugins["nccl"]["environment"] == {"CUDA_VISIBLE_DEVICES": ""}
    assert plugins["nccl"]["remedy"] in result.stdout
    assert "Choice: gloo on cpu" in result.stdout
    for wheel in ("nvidia-nccl-cu12", "nvidia-nccl-cu13"):
        for installed in metadata.distributions(name=wheel):
            assert plugins["pynccl"]["versions"]["nccl"] == installed.version


@pytest.mark.slow
def test_every_kind_of_trouble_is_reported_and_the_rest_still_is(tmp_path):
    (tmp_path / "trouble.py").write_text(TROUBLE)
    names = ["raises", "hangs", "crashes", "future", "vague", "hollow", "twin", "other_twin", "absent"]
    entries = "".join(f"{name} = trouble:{name}\n" for name in names)
    write_distribution(tmp_path, "trouble", entry_points=f"[accel_plugins]\n{entries}")
    result, report = doctor(tmp_path, "--timeout", "5", "--device", "cpu")

    assert result.returncode == 1
    plugins, broken = by_name(report["plugins"]), by_name(report["broken"])
    for said, words in [
        (plugins["raises"]["reason"], "raised FileNotFoundError"),
        (plugins["hangs"]["reason"], "did not answer within 5 s"),
        (plugins["crashes"]["reason"], "(Killed) after printing 'driver says goodbye'"),
        (plugins["hollow"]["reason"], "'nowhere:Communicator', which failed to load"),
        (broken["future"]["problem"], "Upgrade accel-plugins"),
        (broken["twin"]["problem"], "both claim it for cpu"),
        (broken["absent"]["problem"], "trouble:absent"),
    ]:
        assert words in said
        assert words in result.stdout
    assert plugins["vague"]["devices"] == plugins["gloo"]["devices"] == 1
    assert report["choice"]["backend"] == "gloo"


def test_a_vendor_package_that_breaks_importing_torch_is_explained(tmp_path):
    install_stand_in("gaudi", tmp_path, built_for="2.5.1", autoload=True)
    result, report = doctor(tmp_path, "--device", "hpu")
    assert result.returncode == 2
    assert "built for torch 2.5.1" in report["torch"]["import_error"]
    assert "habana-torch-plugin was built for torch 2.5" in report["choice"]["error"]


def test_an_import_that_fails_is_refused(tmp_path):
    result, report = doctor(tmp_path, "--import", "nowhere")
    assert (result.returncode, report) == (2, None)
    assert "--import nowhere failed" in result.stderr


@pytest.mark.parametrize(
    ("version", "words"),
    [
        ("2.8.0", None),
        ("2.10.0+cpu", None),
        ("2.16.3", None),
        ("2.17.0a0+git1234", "newer than any tested"),
        ("3.0.0", "newer than any tested"),
        ("2.7.1", "older than any tested"),
    ],
)
def test_an_untested_torch_is_pointed_out(version, words):
    note = untested_note(version)
    assert words in note if words else note is None


def test_it_fails_if_no_group_could_start_and_else_says_what_is_off_the_fast_path(tmp_path):
    empty = {"ACCEL_PLUGINS_CACHE": str(tmp_path / "cache"), "CXX": "no-such-compiler"}
    result, report = doctor(tmp_path, "--backend", "relay", **empty)
    if report["bridge"] == "C++":
        assert result.returncode == 2 and "'no-such-compiler' was not found" in report["choice"]["error"]
    else:
        assert result.returncode == 0 and [each["way"] for each in report["slow_calls"]] == ["derived"]
