"""``--in-process`` and the ``mpi4py`` plugin, under the mpiexec of MPICH and of Open MPI, on loopback."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from accel_mpi import Mpi
from trace_files import Comm, write_job

COMMAND = [sys.executable, "-m", "accel_plugins"]
MPICH, OPEN_MPI = "mpiexec.mpich", "mpiexec.openmpi"
OPTIONS = {
    MPICH: "-launcher fork -iface lo",
    OPEN_MPI: "--allow-run-as-root --oversubscribe --bind-to none "
    "--mca oob_tcp_if_include lo --mca btl self,vader",
}
ONE_CASE = "all_reduce[float32-sum-n37]"
VENDOR = ["--import", "vendor_over_mpi", "--backend", "acme", "--cases", "vendor_over_mpi"]


@pytest.fixture
def mpiexec(tmp_path):
    def run(launcher, *arguments):
        if shutil.which(launcher) is None or importlib.util.find_spec("mpi4py") is None:
            pytest.skip(f"it needs {launcher} and mpi4py")
        variables = {"MPIEXEC_TIMEOUT": "280", "UCX_TLS": "self,sm", "MPI4PY_LIBMPI": "libmpi.so.40"}
        if launcher == MPICH:  # Debian gives the library another name than mpi4py's wheel asks for
            (tmp_path / "libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
            variables.update(LD_LIBRARY_PATH=str(tmp_path), MPI4PY_LIBMPI="libmpi.so.12")
        report = tmp_path / "report.json"
        command = [launcher, *OPTIONS[launcher].split(), "-n", "2", *COMMAND, *arguments]
        result = subprocess.run(
            [*command, "--in-process", "--json", report],
            env=os.environ | variables,
            cwd=Path(__file__).parent,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=290,
        )
        # After a rank has exited by itself, the launcher doesn't wait for the report.
        for _ in range(300):
            if report.exists() and report.read_text().endswith("\n"):
                return result, json.loads(report.read_text())
            time.sleep(0.1)
        pytest.fail(result.stdout + result.stderr)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("launcher", OPTIONS)
def test_the_plugin_passes(mpiexec, launcher):
    selection = "(n37 and (float32 or uint8)) or tags or any_source or barrier or new_group or random0"
    result, report = mpiexec(launcher, "test", "--backend", "mpi", "-k", selection)
    assert result.returncode == 0, result.stdout + result.stderr
    (run,) = report["runs"]
    assert {case["verdict"] for case in run["cases"]} == {"pass"}
    assert ("MPICH" if launcher == MPICH else "Open MPI") in run["ranks"][1]["versions"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "ending", "verdict", "says"),
    [
        (MPICH, "crash", "crash", "Segmentation fault"),
        (OPEN_MPI, "hang", "hang", "in _stick"),
        (MPICH, "exit", "crash", "exited"),
    ],
)
def test_a_lost_rank_ends_the_run_with_a_report_that_names_the_case(mpiexec, launcher, ending, verdict, says):
    selection = f"{ONE_CASE} or ending[{ending}] or afterwards"
    result, report = mpiexec(launcher, "test", *VENDOR, "-k", selection, "--timeout", "5")
    (run,) = report["runs"]
    assert [case["verdict"] for case in run["cases"]] == ["pass", verdict, "skipped"]
    assert says in run["cases"][1]["message"] + run["cases"][1]["detail"]
    assert f"lost in ending[{ending}]" in run["problems"][0]
    assert result.returncode == 1 or (ending == "exit" and result.returncode)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="this torch can't shrink a group")
def test_a_shrunk_world_has_other_ranks_than_mpis(mpiexec):
    result, report = mpiexec(
        OPEN_MPI, "test", "--backend", "mpi", "--cases", "shrinking_mpi", "-k", "renumbered"
    )
    assert [case["verdict"] for case in report["runs"][0]["cases"]] == ["pass"], result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("launcher", OPTIONS)
def test_small_integers_wrap_round_and_a_tag_that_mpi_cannot_take_is_refused(mpiexec, launcher):
    result, report = mpiexec(
        launcher, "test", "--backend", "mpi", "--cases", "awkward_for_mpi", "-k", "awkward"
    )
    assert [case["verdict"] for case in report["runs"][0]["cases"]] == ["pass"] * 2, result.stdout


@pytest.mark.parametrize("size", [2, 3, 1000])
def test_no_call_gives_mpi_more_elements_in_all_than_an_int_counts(size):
    for op in ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"):
        assert all(0 < each.byte_limit(size) * size < 2**31 for each in Mpi.capabilities.supports(op))


@pytest.mark.slow
def test_bench_takes_the_flag(mpiexec):
    result, report = mpiexec(OPEN_MPI, "bench", "--backend", "mpi", "--collective", "all_reduce", "-e", "64")
    assert result.returncode == 0, result.stderr
    assert [(row["backend"], row["wrong"]) for row in report["results"]] == [("mpi4py", 0)] * 2


@pytest.mark.slow
def test_replay_takes_the_flag(mpiexec, tmp_path):
    job = write_job(tmp_path / "job", [[Comm("allreduce", (1024,))]] * 2)
    result, report = mpiexec(MPICH, "replay", job, "--backend", "mpi")
    assert (result.returncode, "All values were right." in result.stdout) == (0, True), result.stderr
    assert report["ranks"][1]["ops"] == {"all_reduce": 1}


def test_without_a_launcher_the_flag_is_refused():
    result = subprocess.run([*COMMAND, "test", "--in-process"], capture_output=True, text=True, timeout=100)
    assert (result.returncode, "there is no launcher" in result.stderr) == (2, True)
