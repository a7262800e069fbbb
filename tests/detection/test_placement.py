import os
import subprocess
from dataclasses import astuple

import pytest

from accel_plugins import SetupError
from accel_plugins.support import launcher_variables
from accel_plugins.support.placement import Placement, find_placement, rendezvous_arguments

TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4"
SRUN = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1"
OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4"
)
MPICH = "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4"
SBATCH = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8"
CRAY = "PMI_RANK=5 PMI_SIZE=8 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=4"
PALS = "PMIX_RANK=5 PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4"
FLUX = "FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8 FLUX_TASK_LOCAL_ID=1"
ONE_TASK = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=1"


@pytest.fixture
def place(monkeypatch):
    def place(variables, rank=-1, world_size=-1, local_rank=None, init_method=None):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", dict(item.split("=") for item in variables.split()))
            return find_placement(rank, world_size, local_rank, init_method)

    return place


@pytest.mark.parametrize(
    ("variables", "arguments", "expected"),
    [
        ("", {}, (0, 1, 0, 1)),
        (TORCHRUN, {}, (5, 8, 1, 4)),
        (SRUN, {}, (5, 8, 1, 2)),
        (OPEN_MPI, {}, (5, 8, 1, 4)),
        (MPICH, {}, (5, 8, 1, 4)),
        (CRAY, {}, (5, 8, 1, 4)),
        (f"{PALS} WORLD_SIZE=8", {}, (5, 8, 1, 4)),
        (PALS, {"world_size": 8}, (5, 8, 1, 4)),
        (FLUX, {}, (5, 8, 1, 2)),
        (f"{FLUX} PMI_RANK=5 PMI_SIZE=8 {ONE_TASK}", {}, (5, 8, 1, 2)),
        (f"{SRUN} PMIX_RANK=5", {}, (5, 8, 1, 2)),
        (f"{SBATCH} PMIX_RANK=5 WORLD_SIZE=8", {}, (5, 8, 5, 8)),
        (f"{SRUN} RANK=2", {}, (2, 8, 1, 2)),
        (f"{SRUN} LOCAL_RANK=-1", {}, (5, 8, 1, 2)),
        (SRUN, {"local_rank": -1}, (5, 8, 1, 2)),
        (SBATCH, {}, (0, 1, 0, 1)),
        (f"{SBATCH} {TORCHRUN}", {}, (5, 8, 1, 4)),
        ("", {"rank": 2, "world_size": 3}, (2, 3, 2, 3)),
        ("", {"init_method": "file:///x?rank=2&world_size=3"}, (2, 3, 2, 3)),
        ("LOCAL_RANK=0", {"rank": 2, "world_size": 3}, (2, 3, 0, 1)),
        (TORCHRUN, {"local_rank": 0}, (5, 8, 0, 1)),
        # Spawned by one task, whose local rank they have all inherited.
        (SBATCH, {"rank": 2, "world_size": 3}, (2, 3, 2, 3)),
        ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0", {"rank": 2, "world_size": 3}, (2, 3, 2, 3)),
        # Survivors of a larger job keep their devices.
        (TORCHRUN, {"rank": 3, "world_size": 6}, (3, 6, 1, 4)),
    ],
)
def test_rank_size_local_rank_and_ranks_on_this_host(place, variables, arguments, expected):
    assert astuple(place(variables, **arguments))[:4] == expected


@pytest.mark.parametrize(
    ("variables", "arguments", "message"),
    [
        ("RANK=1", {}, "RANK says .* Set WORLD_SIZE"),
        ("RANK=0", {}, "RANK says .* Set WORLD_SIZE"),
        ("PMIX_RANK=0", {}, "PMIX_RANK says .* Set WORLD_SIZE"),
        (PALS, {}, "PALS_RANKID says .* Set WORLD_SIZE"),
        (f"{ONE_TASK} PMIX_RANK=5", {}, "PMIX_RANK says .* Set WORLD_SIZE"),
        ("", {"rank": 0}, "Pass world_size="),
        ("WORLD_SIZE=2", {}, "Pass rank="),
        ("", {"rank": 2, "world_size": 2}, "no rank 2 in a world of 2"),
        ("", {"world_size": 0}, "no rank 0 in a world of 0"),
        ("", {"local_rank": -2}, "count from 0"),
        ("LOCAL_RANK=first", {}, "LOCAL_RANK is 'first'"),
    ],
)
def test_a_place_that_makes_no_sense_is_refused(place, variables, arguments, message):
    with pytest.raises(SetupError, match=message):
        place(variables, **arguments)


def test_launched_ranks_with_no_address_are_told_to_set_one(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(SetupError, match="Set MASTER_ADDR"):
        rendezvous_arguments(Placement(1, 2, 1, 2))


@pytest.mark.parametrize(
    ("task", "variables", "world_size"),
    [
        (["bash", "-s"], "", 1),
        (["bash", "-s"], "PMIX_RANK=0 PMI_RANK=0 PMI_SIZE=8", 1),
        # An mpiexec, and then an srun, that were typed in that shell.
        (["bash", "-s"], "PMI_RANK=0 PMI_SIZE=8 MPI_LOCALRANKID=0", 8),
        (["bash", "-c", "cat; true"], "", 8),
        (["cat"], "", 8),
    ],
)
def test_a_shell_in_a_slurm_step_of_many_tasks_is_no_rank(place, task, variables, world_size):
    step = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1"
    with subprocess.Popen(task, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b"echo\n")
        process.stdin.flush()
        process.stdout.readline()  # An answer shows that it has started.
        assert place(f"{step} SLURM_TASK_PID={process.pid} {variables}").world_size == world_size


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (CRAY, True),
        (f"{FLUX} FLUX_JOB_NNODES=2", True),
        (f"{FLUX} FLUX_JOB_NNODES=1 {ONE_TASK} SLURM_STEP_NUM_NODES=2", False),
        (f"{ONE_TASK} SLURM_STEP_NUM_NODES=2 RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", False),
    ],
)
def test_the_innermost_launcher_says_whether_a_job_spans_hosts(monkeypatch, variables, expected):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", dict(item.split("=") for item in variables.split()))
        assert launcher_variables.spans_hosts() == expected
