"""The backend over UCX passes the suite, by itself and between islands."""

import ctypes.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ON_THIS_HOST = {
    "UCX_TLS": "self,posix,sysv,cma",
    "UCX_NET_DEVICES": "lo",
    "UCX_POSIX_ERROR_HANDLING": "y",
    "UCX_SYSV_ERROR_HANDLING": "y",
    "PYTHONPATH": str(Path(__file__).parents[2] / "examples"),
    "ACCEL_PLUGINS_BETWEEN_ISLANDS": "ucx",
}


@pytest.mark.heavy
@pytest.mark.skipif(not ctypes.util.find_library("ucp"), reason="needs UCX on LD_LIBRARY_PATH")
@pytest.mark.parametrize(
    "target", ["--backend ucx --world-size 3", "--backend shm --islands 2,1 -k 'float32 and not any_source'"]
)
def test_it_passes(target):
    command = [sys.executable, "-m", "accel_plugins", "test", "--import", "ucx_backend", *shlex.split(target)]
    result = subprocess.run(
        command, env=os.environ | ON_THIS_HOST, capture_output=True, text=True, timeout=280
    )
    assert result.returncode == 0, result.stdout + result.stderr
