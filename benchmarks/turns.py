"""The seven calls of the speed targets, and a way for two ranks to time several sides in turns."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from statistics import geometric_mean, median

import torch
import torch.distributed as dist
from figure import MIB

from accel_plugins.bench.calls import _all_gather, _reduce_scatter
from accel_plugins.bench.timing import TURNS
from accel_plugins.support.units import format_size

Run = Callable[[], object]
#: By a call's name and its size, the seconds of each side.
Times = dict[tuple[str, int], list[float]]


def seven_calls(group: dist.ProcessGroup, output: torch.Tensor, input: torch.Tensor) -> dict[str, Run]:
    peer, half = 1 - dist.get_rank(), len(input) // 2
    batch = [dist.P2POp(dist.isend, input, peer, group), dist.P2POp(dist.irecv, output, peer, group)]
    return {
        "all_reduce": partial(dist.all_reduce, input, group=group),
        "all_reduce, async": lambda: dist.all_reduce(input, group=group, async_op=True).wait(),
        "all_gather": partial(_all_gather, output, input[:half], group),
        "reduce_scatter": partial(_reduce_scatter, output[:half], input, group=group),
        "all_to_all": partial(dist.all_to_all_single, output, input, group=group),
        "broadcast": partial(dist.broadcast, input, 0, group),
        "batch_isend_irecv": lambda: [work.wait() for work in dist.batch_isend_irecv(batch)],
    }


def time_in_turns(
    sizes: Sequence[int],
    sides: Sequence[Callable[[torch.Tensor, torch.Tensor], Mapping[str, Run]]],
    meet: Run,
    settings: Mapping[int, Callable[[], AbstractContextManager[object]]] = {},
) -> Times:
    """Return each call's median time on its slower rank.

    :param sides: Each is given an output and an input, and returns its calls. Those of the last are timed.
    :param meet: Starts the ranks together before each call.
    :param settings: By a side's index, what holds while it is timed.
    """
    times = {}
    gc.disable()
    for size in sizes:
        output, input = torch.zeros(size // 4), torch.zeros(size // 4)
        calls, repeats = [side(output, input) for side in sides], max(4, min(200, 32 * MIB // size))
        for name in calls[-1]:
            samples: list[list[float]] = [[] for _ in sides]
            for _ in range(TURNS):
                for index, side in enumerate(calls):
                    with settings.get(index, nullcontext)():
                        samples[index] += [_time(side[name], input, meet) for _ in range(repeats + 1)][1:]
            dist.all_reduce(slower := torch.tensor(samples, dtype=torch.float64), dist.ReduceOp.MAX)
            times[name, size] = [median(row) for row in slower.tolist()]
    gc.enable()
    return times


def show(times: Times, headings: Iterable[str]) -> dict[str, float]:
    """Print the times, and return for each cell the first side's over the last's."""
    print(f"{'microseconds':30}", *(f"{heading:>10}" for heading in headings), f"{'ratio':>7}")
    ratios = {}
    for (name, size), seconds in times.items():
        ratio = ratios[f"{name} {format_size(size)}"] = seconds[0] / seconds[-1]
        print(
            f"{name:20}{format_size(size):>10}", *(f"{each * 1e6:10.1f}" for each in seconds), f"{ratio:7.2f}"
        )
    return ratios


def mean(ratios: Mapping[str, float]) -> float:
    return geometric_mean(ratios.values())


def _time(run: Run, input: torch.Tensor, meet: Run) -> float:
    input.fill_(1)  # or else it would stay in its reader's cache
    meet()
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
