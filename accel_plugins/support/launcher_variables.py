"""Reads what torchrun, MPI launchers and job schedulers tell a process through its environment."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from accel_plugins.api.errors import SetupError


@dataclass(frozen=True)
class Launcher:
    """The names of one launcher's variables. A name is empty where it has no such variable."""

    rank: str
    world_size: str = ""
    local_rank: str = ""
    local_size: str = ""
    hosts: str = ""


#: Users also set these by hand, under any other launcher.
TORCHRUN = Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = Launcher(
    "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"
)
_MPICH = Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_CRAY = Launcher("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")
_MVAPICH = Launcher(
    "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"
)
_PALS = Launcher("PALS_RANKID", local_rank="PALS_LOCAL_RANKID", local_size="PALS_LOCAL_SIZE")
_PMIX = Launcher("PMIX_RANK")
_FLUX = Launcher("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", hosts="FLUX_JOB_NNODES")
_SLURM = Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", hosts="SLURM_STEP_NUM_NODES")

# In order of precedence: each may itself run inside a job of those after it.
_LAUNCHERS = (TORCHRUN, _OPEN_MPI, _MPICH, _CRAY, _MVAPICH, _PALS, _PMIX, _FLUX, _SLURM)
# Depending on its --mpi option, srun sets these too.
_SET_BY_SRUN = (_MPICH, _CRAY, _PALS, _PMIX, _SLURM)
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")


def number(name: str) -> int | None:
    """Return a variable's value. Scripts write -1 for none, so that counts as unset."""
    value = os.environ.get(name, "")
    if value in ("", "-1"):
        return None
    if not value.isdecimal():
        raise SetupError(f"{name} is {value!r}. Set it to a whole number, or unset it.")
    return int(value)


def launchers() -> list[Launcher]:
    """Return the launchers to ask, leaving out one that has only started the user's shell or batch script."""
    tasks = number(_SLURM.world_size)
    ignored = [_SLURM] if tasks is None and not number(_SLURM.rank) else []
    if _in_interactive_slurm_step():
        ignored += [
            launcher
            for launcher in _SET_BY_SRUN
            if not number(launcher.rank) and number(launcher.world_size) in (None, tasks)
        ]
    return [launcher for launcher in _LAUNCHERS if launcher not in ignored]


def rank_variable() -> str:
    """Return the name of the variable that holds this process's rank. It is empty without a launcher."""
    return next((launcher.rank for launcher in launchers() if number(launcher.rank) is not None), "")


def world_size() -> int | None:
    """Return the size of the job in which ``rank_variable`` counts, and not that of a job around it."""
    variable = rank_variable()
    for launcher in launchers():
        by_hand = launcher is TORCHRUN or variable == TORCHRUN.rank
        same_job = by_hand or number(launcher.rank) in (None, number(variable))
        if same_job and (size := number(launcher.world_size)) is not None:
            return size
    return None


def spans_hosts() -> bool:
    """Say whether a launcher has started this job on several hosts."""
    if not rank_variable():
        return False
    for launcher in launchers():
        if ranks_here := number(launcher.local_size):
            return ranks_here < (world_size() or 1)
        if hosts := number(launcher.hosts):
            return hosts > 1
    return False


def hides_devices() -> bool:
    """Say whether a variable such as CUDA_VISIBLE_DEVICES keeps some of the host's devices from view."""
    masks = (value for name, value in os.environ.items() if "_VISIBLE_" in name or name == "ZE_AFFINITY_MASK")
    # NVIDIA's containers use these words, and choose their devices for all ranks alike.
    return any(mask not in ("", "all", "void") for mask in masks)


def _in_interactive_slurm_step() -> bool:
    if "SLURM_PTY_PORT" not in os.environ or _MPICH.local_rank in os.environ:
        return False
    if number(_SLURM.world_size) in (None, 1):
        return True
    # An srun that is typed in such a shell passes SLURM_PTY_PORT on, so only the task's command can tell.
    try:
        command = Path(f"/proc/{number('SLURM_TASK_PID')}/cmdline").read_bytes()
    except OSError:
        return False
    program, *arguments = os.fsdecode(command).rstrip("\0").split("\0")
    return Path(program).name.lstrip("-") in _SHELLS and all(word.startswith("-") for word in arguments)
