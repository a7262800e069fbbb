"""Ranks under the real mpiexec of MPICH and of Open MPI, on loopback. `.ci/install-packages` has both."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

# With an empty cache, the simulated device and the C++ bridge are compiled first.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

LAUNCHERS = {
    "mpiexec.mpich": "-launcher fork -iface lo",
    "mpiexec.openmpi": "--allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo",
}

SCRIPT = """
import os, torch, torch.distributed as dist, accel_plugins
device = accel_plugins.init_process_group()
dist.all_reduce(total := torch.ones(1, device=device))
os.write(1, f"{dist.get_rank()} {device} {total.item()}\\n".encode())
dist.destroy_process_group()
"""

COMMAND = """
from accel_plugins.launch import resolve_target, run_on_ranks
target = resolve_target("simccl", "sim")
results = run_on_ranks("launch_jobs:add_ranks", [1], target, 100)
if target.reports:
    print(target.devices, results)
"""


@pytest.fixture(params=LAUNCHERS)
def mpiexec(request):
    if shutil.which(request.param) is None:
        pytest.skip(f"{request.param} is not installed")

    def run(script, **variables):
        with socket.create_server(("127.0.0.1", 0)) as server:
            variables.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(server.getsockname()[1]))
        command = [request.param, *LAUNCHERS[request.param].split(), "-n", "2", sys.executable, "-c", script]
        # At this timeout both launchers end their ranks themselves.
        env = {**os.environ, **variables, "MPIEXEC_TIMEOUT": "800"}
        output = subprocess.check_output(command, env=env, cwd=Path(__file__).parent, text=True, timeout=850)
        return sorted(output.splitlines())

    return run


def test_each_rank_of_a_script_gets_its_own_device(mpiexec):
    assert mpiexec(SCRIPT, ACCEL_PLUGINS_SIM="2") == ["0 sim:0 2.0", "1 sim:1 2.0"]


def test_a_command_runs_on_ranks_that_each_see_one_device(mpiexec):
    assert mpiexec(COMMAND, ACCEL_PLUGINS_SIM="1", CUDA_VISIBLE_DEVICES="0") == ["1 [(0, 3), (1, 3)]"]
