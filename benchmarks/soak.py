"""Runs a CPU backend for a long time, and looks for wrong values, hangs, slow failures and leaks.

    python benchmarks/soak.py --backend shm
    python benchmarks/soak.py --backend relay --scale 0.1 kills

Nothing else should be using /dev/shm meanwhile. The exit status is 1 if anything is found.

Every value is checked. The operations come from 4 threads with a group each, while a DataLoader forks
workers. In a quarter of the kills, the victim's worker outlives it. Growth is that of the worst rank, from
the first tenth of the work to the end, and reading the heap needs glibc 2.33. Some growth is expected:

- glibc gives threads arenas of their own, and each keeps free memory. ``MALLOC_ARENA_MAX=1`` shows how much.
- torch keeps a work registry for every thread that has waited in gloo, as ``gloo_growth.py`` shows, and a
  destroyed group's tag in ``_world.tags_to_pg``. Together they add under 1 KiB for each group.
- ``relay`` starts a thread when all its others are busy, and ends one that has been idle for 2 s.
"""

from __future__ import annotations

import random
import shutil
import statistics
import sys
import time
from collections.abc import Iterator

import click
from figure import MIB, Figure

from accel_plugins.launch import RankFailure, Ranks, resolve_target, values

#: How much each resource may grow once a tenth of the work has warmed the caches.
ALLOWED_GROWTH = {
    "memory (MiB)": 8,
    "heap in use (MiB)": 8,
    "descriptors": 0,
    "threads": 0,
    "/dev/shm (MiB)": 0,
}


def operations(ranks: Ranks, scale: float) -> Iterator[Figure]:
    yield from watch_growth(ranks, "operations", round(100_000 * scale))


def groups(ranks: Ranks, scale: float) -> Iterator[Figure]:
    yield from watch_growth(ranks, "groups", round(1000 * scale))


def watch_growth(ranks: Ranks, what: str, count: int) -> Iterator[Figure]:
    ranks.start()
    wrong, usage = 0, []
    for tenth in range(10):
        share = max(1, count // 10)
        wrong += sum(values(ranks.call(f"soak_ranks:{what}", share, tenth, timeout=600 + share / 20)))
        usage.append(values(ranks.call("soak_ranks:usage", timeout=60)))
        by_rank = "; ".join(
            f"{name} {' '.join(f'{each[name]:.5g}' for each in usage[-1])}"
            for name in ("memory (MiB)", "heap in use (MiB)", "threads")
        )
        print(f"{'':7} {share * (tenth + 1)} {what}: {wrong} wrong; {by_rank}", flush=True)
    values(ranks.stop())
    yield Figure(f"{count} {what}, wrong elements", wrong, "", at_most=0)
    for name, allowed in ALLOWED_GROWTH.items():
        growth = max(last[name] - first[name] for first, last in zip(usage[0], usage[-1], strict=True))
        yield Figure(f"{count} {what}, growth in {name}", growth, "", at_most=allowed)


def kills(ranks: Ranks, scale: float) -> Iterator[Figure]:
    count, chance = max(2, round(200 * scale)), random.Random(0)
    shared_before = shutil.disk_usage("/dev/shm").used
    wrong, delays = 0, []
    for seed in range(count):
        victim, with_loader = chance.randrange(ranks.target.world_size), seed % 4 == 1
        ranks.start()
        replies = ranks.call("soak_ranks:until_killed", victim, with_loader, seed, timeout=60, grace=30)
        if replies.pop(victim).summary != "was killed by SIGKILL":
            raise click.ClickException(f"rank {victim} ended before its kill, in round {seed}")
        for wrong_here, delay in values(replies):
            wrong += wrong_here
            delays.append(delay)
    # A DataLoader's worker takes up to five seconds to notice that it is an orphan.
    time.sleep(6)
    left = (shutil.disk_usage("/dev/shm").used - shared_before) / MIB
    yield Figure(f"{count} kills, wrong elements", wrong, "", at_most=0)
    yield Figure(f"{count} kills, median time to a survivor's error", statistics.median(delays), " s")
    yield Figure(f"{count} kills, longest time to a survivor's error", max(delays), " s", at_most=2)
    yield Figure(f"{count} kills, left in /dev/shm", left, " MiB", at_most=0)


def recovery(ranks: Ranks, scale: float) -> Iterator[Figure]:
    import soak_recovery  # it loads torch, and starts its ranks one at a time

    ranks.kill()
    count = max(2, round(200 * scale))
    yield from soak_recovery.measure(ranks.target.backend, ranks.target.world_size, count, ALLOWED_GROWTH)


PARTS = {part.__name__: part for part in (operations, groups, kills, recovery)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--backend", required=True)
@click.option("--world-size", type=click.IntRange(min=2), default=3, show_default=True)
@click.option("--scale", type=click.FloatRange(min=0, min_open=True), default=1.0, help="Scale the counts.")
def main(parts: tuple[str, ...], backend: str, world_size: int, scale: float) -> None:
    all_met = True
    with Ranks(resolve_target(backend, "cpu", world_size)) as ranks:
        for part in parts or PARTS:
            start = time.monotonic()
            try:
                figures = list(PARTS[part](ranks, scale))
            except RankFailure as failure:
                raise click.ClickException(f"during {part}: {failure}") from failure
            print(*figures, f"{'':7} {part} took {time.monotonic() - start:.0f} s", sep="\n", flush=True)
            all_met &= all(figure.met for figure in figures)
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main()
