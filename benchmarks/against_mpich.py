"""``shm``'s all_reduce against MPICH's, taking turns in the same two processes."""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from figure import KIB, MIB, Figure

from accel_plugins import SetupError
from accel_plugins.bench.plan import Cell
from accel_plugins.bench.results import Result
from accel_plugins.units import format_size

SIZES = (4, 4 * KIB, 256 * KIB, 4 * MIB, 16 * MIB, 64 * MIB)


def measure() -> Iterator[Figure]:
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if not (mpiexec and importlib.util.find_spec("mpi4py")):
        raise SetupError("it needs `pip install mpich mpi4py`.")
    with tempfile.TemporaryDirectory() as folder:
        command = [mpiexec, "-n", "2", sys.executable, __file__, folder]
        subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True, timeout=600)
        medians = json.loads(Path(folder, "medians.json").read_text())
    print(f"{'microseconds':12}{'MPICH':>12}{'shm':>12}  speedup")
    for size, (mpich, shm) in zip(SIZES, medians, strict=True):
        print(f"{format_size(size):>12}{mpich:12.1f}{shm:12.1f}{mpich / shm:9.2f}")
        if size >= 4 * MIB:
            yield Figure(
                f"shm's all_reduce speedup over MPICH at {format_size(size)}", mpich / shm, at_least=1.3
            )


def rank_main(folder: str) -> None:
    import torch
    import torch.distributed as dist
    from mpi4py import MPI

    from accel_plugins.bench.calls import TimedCall
    from accel_plugins.bench.timing import TURNS, time_calls

    world = MPI.COMM_WORLD
    if world.rank == 0:
        print(*MPI.Get_library_version().splitlines()[0].split())
    dist.init_process_group("shm", f"file://{folder}/store", rank=world.rank, world_size=world.size)
    medians = []
    for size in SIZES:
        cell = Cell("all_reduce", size, size // 4, "float32", "sum")
        call = TimedCall(cell, world.rank, world.size, torch.device("cpu"))
        runs = [partial(world.Allreduce, MPI.IN_PLACE, call.output.numpy()), call.bind(dist.group.WORLD)]
        assert not any(call.check(run, seed=1) for run in runs)
        samples: list[list[float]] = [[], []]
        for _ in range(TURNS):
            for run, seconds in zip(runs, samples, strict=True):
                world.Barrier()
                seconds += time_calls(run, lambda: None, 6 if size >= 16 * MIB else 30, 1)[1:]
        medians.append([Result.of_samples("", cell, world.allgather(each), 0).median_us for each in samples])
    if world.rank == 0:
        Path(folder, "medians.json").write_text(json.dumps(medians))
    dist.destroy_process_group()


if __name__ == "__main__":
    rank_main(sys.argv[1])
