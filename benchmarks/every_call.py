"""Every kind of call that jobs make, on each kind of backend, all taking turns in the same two processes."""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.testing._internal.distributed.fake_pg
from figure import Figure
from turns import Run

from accel_plugins import Capabilities, Communicator, Plugin, WrapPlugin, register, scaffold
from accel_plugins.bench.calls import _all_gather, _reduce_scatter
from accel_plugins.launch import Rank, resolve_target, run_on_ranks

BACKENDS = ("fake", "gloo", "shm", "relay", "transport", "table", "wrapped")
#: The float32 in a rank's tensor, and how many calls are timed in a turn.
SIZES = {"small": (774, 40), "large": (1_310_722, 4)}
TURNS = 5
PLAIN = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
)
#: By size, call and backend, in seconds.
Table = dict[str, dict[str, dict[str, float]]]


class Nothing(Communicator):
    def transfer(self, sends: object, recvs: object) -> None:
        pass

    def abort(self) -> None:
        pass


class Idle(Plugin):
    name, device_type, communicator = "idle", "cpu", Nothing
    capabilities = Capabilities(abort=True, independent_p2p=True)


class Wrapped(WrapPlugin):
    name, device_type, wraps = "wrapped", "cpu", "gloo"


def calls(group: dist.ProcessGroup, length: int, device: torch.device) -> dict[str, Run]:
    rank, half, chooser = dist.get_rank(), length // 2, random.Random(length)
    x, y = torch.zeros(length, device=device), torch.zeros(length, device=device)
    low, halves, pieces = x.bfloat16(), list(y.split(half)), list(x.chunk(32))
    # Sizes that don't come up twice in a run, as far as there are so many.
    shares = itertools.cycle(chooser.sample(range(1, half), min(half - 1, 999)))
    batch = [dist.P2POp(dist.isend, x, 1 - rank, group), dist.P2POp(dist.irecv, y, 1 - rank, group)]

    def experts() -> None:
        splits = [share := next(shares), length - share][:: 1 - 2 * rank]
        dist.all_to_all_single(y, x, splits, splits, group)

    def coalesced() -> None:
        with dist._coalescing_manager(group):
            for piece in pieces:
                dist.all_reduce(piece, group=group)

    all_reduce = partial(dist.all_reduce, group=group)
    return {
        "all_reduce": partial(all_reduce, x),
        "all_reduce, async": lambda: all_reduce(x, async_op=True).wait(),
        "all_reduce, future": lambda: all_reduce(x, async_op=True).get_future().wait(),
        "all_reduce, new size": lambda: all_reduce(x[next(shares) :]),
        "all_reduce, transposed": partial(all_reduce, x.view(2, half).t()),
        "all_reduce, bfloat16": partial(all_reduce, low),
        "all_reduce, AVG": partial(all_reduce, x, dist.ReduceOp.AVG),
        "all_reduce, 32 coalesced": coalesced,
        "all_reduce, functional": lambda: functional.all_reduce(x, "sum", group).wait(),
        "all_reduce, profiled": partial(all_reduce, x),
        "all_gather": partial(_all_gather, y, x[:half], group),
        "all_gather, in place": partial(_all_gather, y, halves[rank], group),
        "all_gather, list": partial(dist.all_gather, halves, x[:half], group),
        "reduce_scatter": partial(_reduce_scatter, y[:half], x, group=group),
        "all_to_all": partial(dist.all_to_all_single, y, x, group=group),
        "all_to_all, new splits": experts,
        "broadcast": partial(dist.broadcast, x, 0, group),
        "reduce": partial(dist.reduce, x, 0, group=group),
        "gather": partial(dist.gather, x[:half], None if rank else halves, 0, group),
        "scatter": partial(dist.scatter, x[:half], None if rank else halves, 0, group),
        "send, new size": lambda: (dist.recv if rank else dist.send)(x[next(shares) :], 1 - rank, group),
        "batch_isend_irecv": lambda: [work.wait() for work in dist.batch_isend_irecv(batch)],
        "barrier": partial(dist.barrier, group),
        "broadcast_object_list": partial(dist.broadcast_object_list, [bytes(length)], 0, group),
    }


def rank_main(rank: Rank, backends: tuple[str, ...]) -> Table:
    groups = {}
    for plugin in (Idle, Wrapped):
        register(plugin)
    for name in backends:
        if name in ("transport", "table"):
            register(getattr(__import__(f"accel_{name}.backend").backend, f"{name.title()}Plugin"))
        if name == "idle":  # it carries nothing to compare
            os.environ["ACCEL_PLUGINS_CHECK"] = "0"
        groups[name] = dist.new_group(backend=name)
    table: Table = {}
    for size, (length, repeats) in SIZES.items():
        sides = {name: calls(group, length, rank.device) for name, group in groups.items()}
        for call in sides[backends[0]]:
            takes_part = [
                name for name in backends if name != "idle" or call in ("all_reduce", "all_reduce, async")
            ]
            # `fake` leaves an object unreadable.
            takes_part = [name for name in takes_part if name != "fake" or "object" not in call]
            turns = [
                [_time(sides[name][call], repeats, "profiled" in call) for name in takes_part]
                for _ in range(TURNS)
            ]
            dist.all_reduce(slower := torch.tensor(turns, device=rank.device), dist.ReduceOp.MAX)
            table.setdefault(size, {})[call] = dict(
                zip(takes_part, slower.cpu().median(0).values.tolist(), strict=True)
            )
    return table


def _time(run: Run, repeats: int, is_profiled: bool) -> float:
    with (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        if is_profiled
        else contextlib.nullcontext()
    ):
        run()
        dist.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return (time.perf_counter() - start) / repeats


def run_and_show(backend: str, device: str, backends: tuple[str, ...]) -> Table:
    table = run_on_ranks(
        "every_call:rank_main", (backends,), resolve_target(backend, device, 2), timeout=900
    )[0]
    for size, rows in table.items():
        print(f"{size + ', microseconds':26}", *(f"{name:>9}" for name in backends))
        for call, times in rows.items():
            print(
                f"{call:26}",
                *(f"{times[name] * 1e6:9.0f}" if name in times else " " * 9 for name in backends),
            )
    return table


def summary(
    what: str, ratios: dict[str, float], mean: float, worst: float, is_speed: bool
) -> Iterator[Figure]:
    bound, cell = (
        "at_least" if is_speed else "at_most",
        (min if is_speed else max)(ratios, key=ratios.__getitem__),
    )
    yield Figure(f"{what}, mean", statistics.geometric_mean(ratios.values()), **{bound: mean})
    yield Figure(f"{what}, worst ({cell})", ratios[cell], **{bound: worst})


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        cleanup.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        for name, template in (("transport", "transport"), ("table", "ccl")):
            sys.path.append(str(scaffold.write_package(name, template).resolve().parents[1]))
        library = Path("table/src/accel_table/libstandin.so")
        subprocess.run(
            [
                "cc",
                "-shared",
                "-fPIC",
                "-O2",
                "-fwrapv",
                "-pthread",
                "table/standin/standin.c",
                "-o",
                library,
            ],
            check=True,
        )
        table = run_and_show("shm", "cpu", (*BACKENDS, "idle"))

    def ratios(over: str, under: str, sizes: tuple[str, ...] = tuple(SIZES)) -> dict[str, float]:
        rows = ((f"{size} {call}", times) for size in sizes for call, times in table[size].items())
        return {cell: times[over] / times[under] for cell, times in rows if {over, under} <= times.keys()}

    small, large = table["small"], table["large"]
    yield from summary("shm's time over fake's, small calls", ratios("shm", "fake", ("small",)), 2, 4, False)
    yield from summary("shm's speed over gloo", ratios("gloo", "shm"), 2, 2, True)
    yield Figure(
        "shm's all_gather in place, over apart",
        large["all_gather, in place"]["shm"] / large["all_gather"]["shm"],
        at_most=1,
    )
    for (cell, ratio), most in zip(ratios("idle", "fake", ("small",)).items(), (4, 5), strict=True):
        yield Figure(f"a transfer that does nothing, over fake, {cell}", ratio, at_most=most)
    for call, most in (("all_reduce, AVG", 2), ("all_to_all, new splits", 3)):
        yield Figure(
            f"a table's {call}, over its own all_reduce",
            small[call]["table"] / small["all_reduce"]["table"],
            at_most=most,
        )
    yield from summary("the transport template's speed over gloo", ratios("gloo", "transport"), 2, 0.8, True)
    yield from summary("relay's speed over gloo", ratios("gloo", "relay"), 1, 0.5, True)
    plain = {
        cell: ratio
        for cell, ratio in ratios("wrapped", "gloo", ("large",)).items()
        if cell.split(maxsplit=1)[1] in PLAIN
    }
    yield from summary("wrapped gloo's time over gloo's, large plain collectives", plain, 1.1, 1.1, False)


def without_the_compiled_path() -> Iterator[Figure]:
    with mock.patch.dict(os.environ, ACCEL_PLUGINS_COMPILED="0"):
        small = run_and_show("shm", "cpu", ("fake", "idle"))["small"]
    for call, most in (("all_reduce", 8), ("all_reduce, async", 15)):
        ratio = small[call]["idle"] / small[call]["fake"]
        yield Figure(f"a transfer that does nothing, in Python, over fake, {call}", ratio, at_most=most)


def on_sim() -> Iterator[Figure]:
    """Its device is a simulator, so only one call over another says anything."""
    small = run_and_show("simccl", "sim", ("simccl",))["small"]
    slowest = max(small, key=lambda call: small[call]["simccl"])
    yield Figure(
        f"simccl's slowest small call ({slowest}), over its all_reduce",
        small[slowest]["simccl"] / small["all_reduce"]["simccl"],
    )
