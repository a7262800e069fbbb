"""What a rank does with ``--nccl-tests``: it times all iterations as one, on buffers that keep moving."""

from __future__ import annotations

import gc
import itertools
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

import torch.distributed as dist

from accel_plugins.bench.calls import TimedCall, bind_as_group
from accel_plugins.bench.plan import IN_PLACE_ONLY, Cell, Repeats
from accel_plugins.bench.timing import synchronizer

if TYPE_CHECKING:
    from accel_plugins.launch import Rank

#: In place, these overwrite what they have yet to send. nccl-tests times that, and doesn't check it.
_UNDEFINED_IN_PLACE = ("all_to_all", "batch_isend_irecv")


def measure(rank: Rank, cell: Cell, repeats: Repeats) -> tuple[float, int | None]:
    """Return the mean seconds of a call, and the number of wrong elements if they are checked."""
    assert repeats.nccl_tests is not None
    (group,), together = rank.state["groups"], repeats.calls_per_iteration
    total = repeats.iterations * together
    slots = min(repeats.nccl_tests.buffer_bytes // cell.size, total) if cell.size else 1
    copies = cell.collective in IN_PLACE_ONLY and not cell.in_place
    call = TimedCall(cell, rank.rank, rank.world_size, rank.device, slots, copies)
    moved = [call.moved(slot) for slot in range(slots)]
    # The slots come round again after at most as many iterations.
    iterations = [
        bind_as_group([moved[(index * together + each) % slots] for each in range(together)], group)
        for index in range(min(repeats.iterations, slots))
    ]
    synchronize, barrier = synchronizer(rank.device), partial(dist.barrier, group)
    for run in itertools.islice(itertools.cycle(iterations), repeats.warmup + 1):
        run()
    synchronize()
    barrier()
    timed = itertools.islice(itertools.cycle(iterations), repeats.iterations)
    seconds = time_together(timed, synchronize, barrier, repeats.nccl_tests.blocking) / total
    if not repeats.checks or (cell.in_place and cell.collective in _UNDEFINED_IN_PLACE):
        return seconds, None
    return seconds, sum(call.check(call.bind(group), seed) for seed in range(1, repeats.checks + 1))


def time_together(
    iterations: Iterable[Callable[[], object]],
    synchronize: Callable[[], object],
    barrier: Callable[[], object],
    blocking: int,
) -> float:
    """Return the seconds that all iterations took.

    :param blocking: After each iteration, 1 waits and holds a barrier, 2 only waits, and 3 is like 1 but
        leaves the barrier out of the time.
    """
    gc.disable()
    try:
        start = time.perf_counter()
        for run in iterations:
            run()
            if blocking:
                synchronize()
            if blocking == 1:
                barrier()
            elif blocking == 3:
                paused = time.perf_counter()
                barrier()
                start += time.perf_counter() - paused
        synchronize()
        return time.perf_counter() - start
    finally:
        gc.enable()
