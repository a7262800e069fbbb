"""``shm``'s large calls against MPICH's, taking turns in the same two processes."""

from __future__ import annotations

import importlib.util
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from figure import MIB, Figure
from turns import Run, mean, seven_calls, show, time_in_turns

from accel_plugins import SetupError

SIZES = (MIB, 4 * MIB, 16 * MIB, 64 * MIB)


def under_mpiexec(script: str) -> Any:
    """Run a script on two ranks with a folder, and return what it has pickled there as ``times``."""
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if not (mpiexec and importlib.util.find_spec("mpi4py")):
        raise SetupError("it needs `pip install mpich mpi4py`.")
    with tempfile.TemporaryDirectory() as folder:
        command = [mpiexec, "-n", "2", sys.executable, script, folder]
        subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True, timeout=600)
        return pickle.loads(Path(folder, "times").read_bytes())


def measure(way: str = "") -> Iterator[Figure]:
    ratios, what = show(under_mpiexec(__file__), ["MPICH", "shm"]), f"shm's speedup over MPICH{way}"
    yield Figure(f"{what}, mean from 1 to 64 MiB", mean(ratios), at_least=1.7)
    worst = min((cell for cell in ratios if not cell.endswith(" 1 MiB")), key=ratios.__getitem__)
    yield Figure(f"{what}, worst cell from 4 MiB ({worst})", ratios[worst], at_least=0.85)


def without_direct_reads() -> Iterator[Figure]:
    """As under Yama's scope 1, which is Ubuntu's default."""
    with mock.patch.dict(os.environ, ACCEL_PLUGINS_SHM_ONE_COPY="0", MPIR_CVAR_CH4_CMA_ENABLE="0"):
        yield from measure(" without direct reads")


def mpi_calls(output_tensor: torch.Tensor, input_tensor: torch.Tensor) -> dict[str, Run]:
    from mpi4py import MPI

    world, output, input = MPI.COMM_WORLD, output_tensor.numpy(), input_tensor.numpy()
    peer, half = 1 - world.rank, len(input) // 2
    return {
        "all_reduce": partial(world.Allreduce, MPI.IN_PLACE, input),
        "all_reduce, async": lambda: world.Iallreduce(MPI.IN_PLACE, input).Wait(),
        "all_gather": partial(world.Allgather, input[:half], output),
        "reduce_scatter": partial(world.Reduce_scatter_block, input, output[:half]),
        "all_to_all": partial(world.Alltoall, input, output),
        "broadcast": partial(world.Bcast, input, 0),
        "batch_isend_irecv": partial(world.Sendrecv, input, peer, recvbuf=output, source=peer),
    }


def rank_main(folder: str) -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if world.rank == 0:
        print(*MPI.Get_library_version().splitlines()[0].split())
    dist.init_process_group("shm", f"file://{folder}/store", rank=world.rank, world_size=world.size)
    times = time_in_turns(SIZES, [mpi_calls, partial(seven_calls, dist.group.WORLD)], world.Barrier)
    if world.rank == 0:
        Path(folder, "times").write_bytes(pickle.dumps(times))
    dist.destroy_process_group()


if __name__ == "__main__":
    rank_main(sys.argv[1])
