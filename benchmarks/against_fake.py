"""Small calls against torch's ``fake``: on ``shm``, and on a C library that does nothing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401 (registers torch's `fake`)
from figure import KIB, Figure
from turns import Times, mean, seven_calls, show, time_in_turns

import accel_plugins
from accel_plugins.launch import Rank, resolve_target, run_on_ranks

SIZES = (8, 256, 4 * KIB)
TARGETS = {"shm": 2, "idle": 1.5, "idle_blocking": 1.5}
NAMES = {"shm": "shm", "idle": "a nonblocking CclTable that does nothing", "idle_blocking": "a blocking one"}


def measure() -> Iterator[Figure]:
    times = run_on_ranks("against_fake:rank_main", (), resolve_target("gloo", "cpu", 2), timeout=600)[0]
    for backend, target in TARGETS.items():
        ratios = show(times[backend], [backend, "fake"])
        yield Figure(f"{NAMES[backend]}: time over fake's, mean up to 4 KiB", mean(ratios), at_most=target)


def rank_main(rank: Rank) -> dict[str, Times]:
    # The SDK's patches slow every group down. That is its own cost, so `fake` goes without.
    torchs_own = {owner: dict(vars(owner)) for owner in (dist.ProcessGroup, dist.Work)}
    for name, is_nonblocking in (("idle", True), ("idle_blocking", False)):
        accel_plugins.register(idle_plugin(name, is_nonblocking))
    groups = {name: dist.new_group(backend=name) for name in ("shm", "fake")}
    # A library that moves nothing can't carry the headers by which ranks compare their calls.
    os.environ["ACCEL_PLUGINS_CHECK"] = "0"
    groups |= {name: dist.new_group(backend=name) for name in ("idle", "idle_blocking")}
    meet, settings = partial(dist.barrier, groups["shm"]), {1: partial(restored, torchs_own)}
    return {
        name: time_in_turns(
            SIZES, [partial(seven_calls, groups[each]) for each in (name, "fake")], meet, settings
        )
        for name in TARGETS
    }


def idle_plugin(name: str, is_nonblocking: bool) -> type[accel_plugins.Plugin]:
    library = accel_plugins.build_extension(Path(__file__).with_name("idle_ccl.cpp"))
    table = accel_plugins.CclTable(
        libraries=[library], prefix="idle", in_progress=7, nonblocking=is_nonblocking
    )
    communicator = type("IdleCommunicator", (accel_plugins.CclCommunicator,), {"table": table})
    return type(
        "Idle", (accel_plugins.CclPlugin,), {"name": name, "device_type": "cpu", "communicator": communicator}
    )


@contextlib.contextmanager
def restored(originals: dict[type, dict[str, object]]) -> Iterator[None]:
    changed = [
        (owner, name, original, vars(owner)[name])
        for owner, members in originals.items()
        for name, original in members.items()
        if vars(owner)[name] is not original
    ]
    for owner, name, original, _ in changed:
        setattr(owner, name, original)
    yield
    for owner, name, _, patched in changed:
        setattr(owner, name, patched)
