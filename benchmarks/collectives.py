"""The targets that compare two backends, measured by the code behind ``accel-plugins bench``."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from figure import KIB, MIB, Figure

from accel_plugins.bench import verdicts
from accel_plugins.bench.plan import Cell, Repeats, Sweep
from accel_plugins.bench.results import speedups
from accel_plugins.bench.runner import Runner, resolve_backends
from accel_plugins.launch import Ranks
from accel_plugins.support.units import format_size

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "batch_isend_irecv")
SMALL = (8, 256, 4 * KIB)
LARGE = (4 * MIB, 16 * MIB, 64 * MIB)


def shm_against_gloo() -> Iterator[Figure]:
    ratios = compare("shm", "gloo", [*SMALL, 32 * KIB, 256 * KIB, MIB, *LARGE])
    small = [ratio for cell, ratio in ratios.items() if cell.size <= 4 * KIB]
    large = [ratio for cell, ratio in ratios.items() if cell.size >= 256 * KIB]
    yield Figure("shm's speedup over gloo, mean up to 4 KiB", geometric_mean(small), at_least=10)
    yield Figure("shm's speedup over gloo, mean from 256 KiB to 64 MiB", geometric_mean(large), at_least=3)
    worst = min(ratios, key=ratios.__getitem__)
    yield Figure(f"shm's speedup over gloo, worst cell ({worst})", ratios[worst], at_least=1)


def more_ranks_than_cores() -> Iterator[Figure]:
    for world_size in (4, 8):
        ratios = compare("shm", "gloo", [32, 4 * KIB, 256 * KIB, 4 * MIB], world_size)
        what = f"shm's speedup over gloo with {world_size} ranks"
        yield Figure(f"{what}, mean", geometric_mean(ratios.values()), at_least=1)
        worst = min(ratios, key=ratios.__getitem__)
        yield Figure(f"{what}, worst cell ({worst})", ratios[worst], at_least=1)


def relay_against_gloo() -> Iterator[Figure]:
    yield from slowdown("relay's time over gloo's", compare("relay", "gloo", LARGE), at_most=1.25)


def derived_against_native() -> Iterator[Figure]:
    ratios = compare("shm_transfer", "shm", LARGE, imports=["shm_transfer"])
    native = {cell: ratio for cell, ratio in ratios.items() if cell.collective != "batch_isend_irecv"}
    yield from slowdown("derived collectives' time over shm's native ones", native, at_most=2)


def slowdown(what: str, ratios: dict[Cell, float], at_most: float) -> Iterator[Figure]:
    yield Figure(f"{what}, mean from 4 MiB", 1 / geometric_mean(ratios.values()), at_most=at_most)
    worst = min(ratios, key=ratios.__getitem__)
    yield Figure(f"{what}, worst cell ({worst})", 1 / ratios[worst], at_most=at_most)


def compare(
    backend: str, reference: str, sizes: Sequence[int], world_size: int = 2, imports: Sequence[str] = ()
) -> dict[Cell, float]:
    """Print both backends' times, and return the backend's speedup in each cell."""
    target, backends = resolve_backends([reference, backend], "cpu", world_size, imports)
    print(f"{world_size} ranks, microseconds {'':12}{reference:>13}{backend:>13}  speedup")
    with Ranks(target) as ranks:
        runner = Runner(ranks, backends, timeout=120)
        for cell in Sweep(collectives=COLLECTIVES, sizes=sizes).cells(world_size):
            iterations = 15 if cell.size >= 16 * MIB else 50 if cell.size >= MIB or world_size > 2 else 300
            (results,) = runner.run([cell], Repeats(warmup=2, iterations=iterations))
            if faults := list(verdicts.faults(runner.report)):
                raise RuntimeError("\n".join(faults))
            before, after = (result.median_us for result in results)
            call = f"{cell.collective:22}{format_size(cell.size):>12}"
            print(f"{call}{before:13.1f}{after:13.1f}{before / after:9.2f}", flush=True)
        ranks.stop()
    return speedups(runner.report.results, backend, reference)
