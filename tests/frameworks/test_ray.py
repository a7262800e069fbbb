"""The real Ray, and verl on it. Each job has namespaces of its own, whose only network is loopback."""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from installed_backends import environment_for, on_installed

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(500)]

# When the first process of a PID namespace ends, so do all of Ray's.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ON_LOOPBACK = ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it would look for this host's outer address
    "RAY_enable_worker_prestart": "0",
    "HF_HUB_OFFLINE": "1",
}


@on_installed
@pytest.mark.parametrize("package", ["ray", "verl"])
def test_the_job_passes(package, backend, tmp_path):
    if not find_spec(package):
        pytest.skip(f"{package} is not installed")
    if subprocess.run([*UNSHARE, *ON_LOOPBACK, "true"], timeout=30).returncode:
        pytest.skip("needs network namespaces, and `ip`")
    job = Path(__file__).with_name(f"{package}_job.py")
    with tempfile.TemporaryDirectory() as folder:  # pytest's path is too long for Ray's sockets
        environment = environment_for(backend, tmp_path) | SETTINGS | {"RAY_TMPDIR": folder}
        command = [*UNSHARE, *ON_LOOPBACK, sys.executable, job, backend]
        assert subprocess.run(command, env=environment, timeout=480).returncode == 0
