"""What the ranks do in ``soak.py``. Each part returns how many elements were wrong."""

from __future__ import annotations

import ctypes
import gc
import os
import random
import shutil
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import heap
import numpy.random  # noqa: F401 - a worker that is forked while a thread imports it would hang
import torch
import torch.distributed as dist
from extra_memory import status_bytes
from figure import KIB, MIB

from accel_plugins.bench.calls import TimedCall
from accel_plugins.bench.plan import COLLECTIVES, Sweep
from accel_plugins.launch import Rank

THREADS = 4
# Mostly small, since races need many calls; the large size takes a transport several steps.
SIZES = {8: 45, 1000: 45, 70 * KIB: 9, MIB + 24: 1}


class Mix:
    """Checked calls on one group, blocking or not. Ranks with the same seed draw the same ones."""

    def __init__(self, rank: Rank, group: dist.ProcessGroup, seed: int) -> None:
        self._rank, self._group, self._chance = rank, group, random.Random(seed)

    def step(self) -> int:
        chance, rank = self._chance, self._rank
        sweep = Sweep(
            collectives=[chance.choice(list(COLLECTIVES))],
            sizes=chance.choices(list(SIZES), list(SIZES.values())),
            dtypes=[chance.choice(["float32", "bfloat16", "int64"])],
            reduce_ops=[chance.choice(["sum", "max"])],
            roots=[chance.randrange(rank.world_size)],
        )
        (cell,) = sweep.cells(rank.world_size)
        call = TimedCall(cell, rank.rank, rank.world_size, rank.device)
        run = call.bind(self._group)
        if chance.random() < 0.5 and cell.collective != "batch_isend_irecv":
            run = partial(_start_and_wait, run)
        return call.check(run, chance.getrandbits(32))


def _start_and_wait(run: Callable[..., dist.Work]) -> None:
    run(async_op=True).wait()


def operations(rank: Rank, count: int, seed: int) -> int:
    """Run threads on a group each, while a DataLoader forks workers and lets them exit."""
    if "groups" not in rank.state:
        rank.state["groups"] = [dist.new_group() for _ in range(THREADS)]
        rank.state["pool"] = ThreadPoolExecutor(THREADS)

    def work(thread: int) -> int:
        mix = Mix(rank, rank.state["groups"][thread], seed * THREADS + thread)
        return sum(mix.step() for _ in range(max(1, count // THREADS)))

    wrong = rank.state["pool"].map(work, range(THREADS))
    assert list(torch.utils.data.DataLoader(range(4), batch_size=None, num_workers=2)) == [0, 1, 2, 3]
    return sum(wrong)


def groups(rank: Rank, count: int, seed: int) -> int:
    wrong = 0
    for serial in range(count):
        group = dist.new_group()
        mix = Mix(rank, group, seed * count + serial)
        wrong += sum(mix.step() for _ in range(3))
        dist.destroy_process_group(group)
    return wrong


def until_killed(rank: Rank, victim: int, with_loader: bool, seed: int) -> tuple[int, float]:
    """Also return how long after the victim's death this rank raised. The group's timeout is half an hour."""

    def kill() -> None:
        rank.store.set("death", str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)

    mix = Mix(rank, dist.group.WORLD, seed)
    if with_loader:
        # In a session of its own the worker outlives the rank, as it does under a launcher.
        loader = torch.utils.data.DataLoader(
            range(100), batch_size=None, num_workers=1, worker_init_fn=lambda _: os.setsid()
        )
        next(batches := iter(loader))
        rank.state["batches"] = batches
    dist.barrier()
    if rank.rank == victim:
        threading.Timer(random.Random(seed).uniform(0, 0.2), kill).start()
    wrong = 0
    try:
        while True:
            wrong += mix.step()
    except dist.DistBackendError:
        if not rank.store.check(["death"]):
            raise
        return wrong, time.monotonic() - float(rank.store.get("death"))


def usage(rank: Rank) -> dict[str, float]:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # it leaves the free end of each thread's arena, often 2 MiB
    # Let threads that were told to end do so.
    time.sleep(0.5)
    return {
        "memory (MiB)": status_bytes("RssAnon") / MIB,
        "heap in use (MiB)": heap.bytes_in_use() / MIB,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "/dev/shm (MiB)": shutil.disk_usage("/dev/shm").used / MIB,
    }
