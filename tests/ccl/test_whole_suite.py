"""Every level of the suite, on the strict stand-ins and across islands."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3700)]


@pytest.mark.parametrize(
    "options",
    [
        "--import stand_in_backend --backend standin --world-size 3",
        "--import streamed_backend --device sim --backend streamed --world-size 3",
        "--backend simccl --world-size 3",
        *(f"--backend {name} --islands {sizes}" for name in ("shm", "simccl") for sizes in ("2,2", "2,1")),
    ],
)
def test_every_level_passes(options, library, build_library):
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    libraries = {"STAND_IN_LIBRARY": library, "STREAMED_LIBRARY": build_library("streamed")}
    devices = {"ACCEL_PLUGINS_SIM": "3"} if "streamed" in options else {}
    subprocess.run(
        [sys.executable, "-m", "accel_plugins", "test", "--level", "all", *options.split()],
        env={**os.environ, "PYTHONPATH": path, **libraries, **devices},
        check=True,
        timeout=3600,
    )
