"""The suite's cases of the fused operators pass on each kind of backend, and catch planted faults."""

import json
import os
import subprocess
import sys

import pytest

from every_backend import generated

pytestmark = pytest.mark.slow

REGISTER = """
import accel_plugins
from accel_acme.backend import AcmePlugin

accel_plugins.register(AcmePlugin)
"""
PLANT = """
import inspect
from accel_plugins.one_sided import fused

exec(inspect.getsource(fused).replace({right!r}, {wrong!r}), vars(fused))
"""


def verdicts(folder, options, expression, module="", path=()):
    (folder / "first.py").write_text(module)
    command = [sys.executable, "-m", "accel_plugins", "test", "--level", "one-sided", "--import", "first"]
    command += [*options.split(), "-k", expression, "--json", folder / "report.json"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), *path])}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert result.returncode in (0, 1), result.stdout + result.stderr
    (run,) = json.loads((folder / "report.json").read_text())["runs"]
    return [case["verdict"] for case in run["cases"]]


@pytest.mark.parametrize(
    "kind",
    [
        "simccl",
        "transport",
        *(pytest.param(each, marks=pytest.mark.heavy) for each in ("shm", "relay", "ccl")),
    ],
)
def test_they_pass(kind, tmp_path):
    backend, module, path = kind, "", []
    if kind in ("transport", "ccl"):
        backend, module, path = "acme", REGISTER, [f"{generated(kind, 'cpu').name}/acme/src"]
    options = f"--backend {backend} --device {'sim' if kind == 'simccl' else 'cpu'} --world-size 3"
    found = verdicts(tmp_path, options, "fused_ or async_tensor_parallel", module, path)
    assert set(found) == {"pass"} and len(found) > 60


@pytest.mark.parametrize(
    ("right", "wrong", "case"),
    [
        ("arrival.wait()", "pass", "fused_all_gather_matmul and n517x521 and stream"),
        (
            "_wait(work)\n    return",
            "pass\n    return",
            "fused_matmul_reduce_scatter and n517x521 and stream",
        ),
        (
            "movedim(0, first).contiguous()",
            "movedim(0, first)",
            "fused_matmul_reduce_scatter and n2x3x7 and dim1",
        ),
    ],
    ids=["multiplies too early", "returns too early", "other strides"],
)
def test_they_catch_a_fault(right, wrong, case, tmp_path):
    options = "--backend simccl --device sim --world-size 2"
    assert "wrong" in verdicts(tmp_path, options, case, PLANT.format(right=right, wrong=wrong))
