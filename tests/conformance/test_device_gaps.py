"""A device's gaps are told from a backend's faults."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ON_SIM = ["--device", "sim", "--import", "conformance.young_device"]
COMPLEX, NEGATED = "send[complex64-n37-root0]", "all_reduce[float32-sum-n128-negative_bit]"


def command(tmp_path, *words, **variables):
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    words = [sys.executable, "-m", "accel_plugins", *words, "--json", tmp_path / "report.json"]
    result = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=280)
    assert (tmp_path / "report.json").exists(), result.stdout + result.stderr
    return result, json.loads((tmp_path / "report.json").read_text())


def verdicts(report):
    return {case["id"]: case["verdict"] for case in report["runs"][0]["cases"]}


def test_a_gap_is_the_devices_with_lines_that_show_it_and_a_backends_fault_beside_it_is_not(tmp_path):
    passing = "fsdp2[sharded-lazy]", "all_reduce[float32-sum-n128-async-late-poll]"
    test = "test", *ON_SIM, "--world-size", "2", "--level", "all", "-k"
    result, report = command(tmp_path, *test, " or ".join([COMPLEX, NEGATED, *passing]), "--backend", "relay")
    assert verdicts(report) == {COMPLEX: "device", NEGATED: "device", **dict.fromkeys(passing, "pass")}
    assert result.returncode == 0 and "need to view them as real ones" in result.stdout
    (script,) = (case["detail"] for case in report["runs"][0]["cases"] if case["id"] == COMPLEX)
    environment = {**os.environ, "ACCEL_PLUGINS_SIM": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    shown = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "AssertionError: view_as_real gave a copy" in shown.stderr

    result, report = command(tmp_path, *test, COMPLEX, "--backend", "garbling", "--import", "garbling")
    assert (result.returncode, verdicts(report)) == (1, {COMPLEX: "wrong"})


def test_doctor_names_each_gap_though_one_ends_its_process(tmp_path):
    result, report = command(tmp_path, "doctor", *ON_SIM, ACCEL_PLUGINS_SIM="1")
    gaps = {each["name"] for each in report["gaps"]}
    assert {"streams", "synchronize", "view_as_real", "negated_view"} <= gaps and "resize" not in gaps
    assert "FSDP and distributed checkpoint need" in result.stdout


def test_frameworks_train_on_a_device_with_one_queue(tmp_path):
    test = "test", "--device", "sim", "--backend", "simccl", "--world-size", "2", "--level", "frameworks"
    _, report = command(tmp_path, *test, "-k", "sharded or checkpoint", ACCEL_PLUGINS_SIM_NARROW="1")
    assert verdicts(report) == dict.fromkeys(
        ("fsdp2[sharded]", "fsdp1[sharded]", "checkpoint[resharded]"), "pass"
    )


@pytest.mark.skipif(
    not (find_spec("torchvulkan") and os.environ.get("VK_ICD_FILENAMES")), reason="see .ci/on-vulkan"
)
@pytest.mark.parametrize("level", ["collectives", "frameworks"])
def test_relay_on_torchvulkan(level, tmp_path):
    target = "--import", "torchvulkan", "--device", "vulkan", "--backend", "relay", "--share-devices"
    result, report = command(tmp_path, "test", *target, "--world-size", "2", "--level", level)
    assert result.returncode == 0, result.stdout
    wanted = ("fsdp2[sharded]", "checkpoint[resharded]") if level == "frameworks" else (COMPLEX,)
    assert {verdicts(report)[each] for each in wanted} == {"pass"}
