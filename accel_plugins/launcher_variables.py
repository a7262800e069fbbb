"""Reads a rank's place in the job from the variables that torchrun, SLURM and MPI launchers set."""

from __future__ import annotations

import os

from accel_plugins.errors import SetupError

# In order of precedence: torchrun or mpirun may itself run inside a SLURM job.
RANK = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "MV2_COMM_WORLD_RANK", "SLURM_PROCID")
WORLD_SIZE = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
LOCAL_RANK = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "SLURM_LOCALID",
)
LOCAL_WORLD_SIZE = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    None,  # SLURM gives only a list for all hosts
)


def first_set(names: tuple[str, ...]) -> int | None:
    """Return the value of the first of these variables that is set."""
    for name in names:
        if value := os.environ.get(name):
            if not value.isdecimal():
                raise SetupError(f"{name} is {value!r}. Set it to a whole number, or unset it.")
            return int(value)
    return None
