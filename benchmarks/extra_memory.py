"""How far a 1 GiB all_reduce raises a rank's peak resident memory, shared pages included."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from figure import GIB, KIB, MIB, Figure

from accel_plugins.launch import Rank, resolve_target, run_on_ranks


def measure() -> Iterator[Figure]:
    for backend, route, islands in (
        ("shm", "native", (2,)),
        ("shm_transfer", "derived", (2,)),
        ("relay", "relay", (2,)),
        ("shm", "across islands", (2, 2)),
    ):
        target = replace(resolve_target(backend, "cpu", sum(islands), ["shm_transfer"]), islands=islands)
        extra = max(run_on_ranks("extra_memory:rank_main", (), target, timeout=300))
        print(f"{backend}: {extra / MIB:.1f} MiB")
        yield Figure(f"extra memory of a 1 GiB all_reduce, {route}", 100 * extra / GIB, "%", at_most=10)


def rank_main(rank: Rank) -> int:
    import torch
    import torch.distributed as dist

    tensor = torch.full((GIB // 4,), 1.0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    dist.all_reduce(tensor)
    extra = status_bytes("VmHWM") - before
    assert tensor.min() == tensor.max() == rank.world_size
    return extra


def status_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * KIB
