"""``shm`` on tensors from its pool: against the memory's limit, against MPICH, and in an FSDP2 step."""

from __future__ import annotations

import gc
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import torch
import torch.distributed as dist
from against_mpich import under_mpiexec
from figure import MIB, Figure
from torch.distributed.fsdp import FSDPModule
from training_step import training_step, transformer, with_fsdp2
from turns import Run

import accel_plugins
from accel_plugins.bench.calls import _all_gather
from accel_plugins.bench.timing import TURNS, time_calls
from accel_plugins.launch import Rank, resolve_target, run_on_ranks
from accel_plugins.support.units import format_size

SIZES = (MIB // 4, 4 * MIB, 16 * MIB, 64 * MIB)
#: By name, a call and the tensor that it reads.
Sides = Mapping[str, tuple[Run, torch.Tensor]]
#: By a side's name, its seconds at each size.
Times = dict[str, list[float]]


def measure() -> Iterator[Figure]:
    for ranks in (2, 4):
        times = run_on_ranks("pool:against_limit", (), resolve_target("shm", "cpu", ranks), timeout=600)[0]
        show(times, f"{ranks} ranks")
        for name, most in (("all_reduce", 1.3), ("all_gather", 1.5)):
            what = f"{name} over add_ with {ranks} ranks, mean from 4 to 64 MiB"
            yield Figure(f"unpooled {what}", mean(times, f"{name}, unpooled", "add_"))
            yield Figure(
                f"pooled {what}", mean(times, name, "add_"), **({"at_most": most} if ranks == 2 else {})
            )


def against_mpich() -> Iterator[Figure]:
    show(times := under_mpiexec(__file__), "2 ranks")
    yield Figure(
        "pooled all_reduce's speedup over MPICH, mean from 4 to 64 MiB",
        mean(times, "MPICH", "shm"),
        at_least=5,
    )


def fsdp2() -> Iterator[Figure]:
    for ranks in (2, 4):
        without, pooled = run_on_ranks(
            "pool:fsdp2_steps", (), resolve_target("shm", "cpu", ranks), timeout=600
        )[0]
        print(f"{ranks} ranks: {without * 1e3:.1f} ms without the pool, {pooled * 1e3:.1f} ms with it")
        yield Figure(f"an FSDP2 step with the pool over one without, {ranks} ranks", pooled / without)


def against_limit(rank: Rank) -> Times:
    def sides(count: int) -> Sides:
        plain, pooled = torch.empty(count), accel_plugins.empty(count)
        found = {"add_": (partial(plain.add_, 1), plain)}
        for suffix, tensor in (("", pooled), (", unpooled", plain)):
            share = tensor.chunk(rank.world_size)[rank.rank]
            found[f"all_reduce{suffix}"] = partial(dist.all_reduce, tensor), tensor
            found[f"all_gather{suffix}"] = partial(_all_gather, tensor, share, dist.group.WORLD), tensor
        return found

    return time_sides(sides)


def beside_mpich(folder: str) -> None:
    from mpi4py import MPI

    def sides(count: int) -> Sides:
        plain, pooled = torch.empty(count), accel_plugins.empty(count)
        return {
            "MPICH": (partial(world.Allreduce, MPI.IN_PLACE, plain.numpy()), plain),
            "shm": (partial(dist.all_reduce, pooled), pooled),
        }

    world = MPI.COMM_WORLD
    dist.init_process_group("shm", f"file://{folder}/store", rank=world.rank, world_size=world.size)
    times = time_sides(sides)
    if world.rank == 0:
        print(*MPI.Get_library_version().splitlines()[0].split())
        Path(folder, "times").write_bytes(pickle.dumps(times))
    dist.destroy_process_group()


def fsdp2_steps(rank: Rank) -> list[float]:
    steps = []
    for uses_pool in (False, True):
        model = with_fsdp2(transformer(), dist.group.WORLD)
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_allocate_memory_from_process_group_for_comm(uses_pool)
        steps.append(training_step(model, rank.rank))
    samples: list[list[float]] = [[], []]
    for _ in range(TURNS):
        for step, seconds in zip(steps, samples, strict=True):
            dist.barrier()
            seconds += time_calls(step, lambda: None, 5, 1)[1:]
    assert steps[0]() == steps[1](), "the pool has changed the loss"
    return [median(seconds) for seconds in samples]


def time_sides(sides_for: Callable[[int], Sides]) -> Times:
    """Return the median times from the first rank's start to the last one's end. The sides take turns."""
    times: Times = {}
    gc.disable()
    for size in SIZES:
        sides, repeats = sides_for(size // 4), max(4, min(100, 64 * MIB // size))
        spans: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
        for _ in range(TURNS):
            for name, side in sides.items():
                spans[name] += [_span(*side) for _ in range(repeats + 1)][1:]
        for name, own in spans.items():
            dist.all_reduce(widest := torch.tensor(own, dtype=torch.float64), dist.ReduceOp.MAX)
            times.setdefault(name, []).append(median(widest.sum(1).tolist()))
    gc.enable()
    return times


def _span(run: Run, input: torch.Tensor) -> tuple[float, float]:
    """Return minus the start, and the end."""
    input.fill_(1)  # or else it would stay in its reader's cache
    dist.barrier()
    start = time.perf_counter()
    run()
    end = time.perf_counter()
    dist.barrier()  # with more ranks than cores, the next fill would hold up the others
    return -start, end


def mean(times: Times, slower: str, faster: str) -> float:
    cells = zip(SIZES, times[slower], times[faster], strict=True)
    return geometric_mean(one / other for size, one, other in cells if size >= 4 * MIB)


def show(times: Times, heading: str) -> None:
    print(f"{heading + ', microseconds':24}", *(f"{format_size(size):>10}" for size in SIZES))
    for name, seconds in times.items():
        print(f"{name:24}", *(f"{each * 1e6:10.1f}" for each in seconds))


if __name__ == "__main__":
    beside_mpich(sys.argv[1])
