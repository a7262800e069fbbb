"""What a rank does for ``calibrate``: it times the operators that a compiled graph would call."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from accel_plugins.cost.model import COALESCED_TENSORS
from accel_plugins.support.synchronizing import synchronize

if TYPE_CHECKING:
    from accel_plugins.launch import Rank

#: Each size is visited this often, so that a disturbance of the machine doesn't bend one part of a curve.
_PASSES = 5
#: Sizes above this get fewer calls in each pass.
_SMALL_BYTES = 1 << 20
_functional = torch.ops._c10d_functional


def join_groups(rank: Rank, group_size: int) -> None:
    """Split the world as a mesh would. The groups are then measured side by side, as they would run."""
    if group_size == rank.world_size:
        rank.state["group"] = dist.group.WORLD
    else:
        rank.state["group"], _ = dist.new_subgroups(group_size)


def time_collective(rank: Rank, op: str, sizes: Sequence[int], iterations: int) -> list[float]:
    """Return the median seconds of each size."""
    group = rank.state["group"]
    samples: list[list[float]] = [[] for _ in sizes]
    for _ in range(_PASSES):
        for size, seconds in zip(sizes, samples, strict=True):
            run = _prepare(op, size, group, rank.device)
            calls = -(-iterations // _PASSES) * _SMALL_BYTES // max(size, _SMALL_BYTES)
            dist.barrier(group)
            seconds += _time(run, rank.device, max(calls, 2))
    return [statistics.median(seconds) for seconds in samples]


def time_device(rank: Rank) -> tuple[float, dict[str, float]]:
    """Return the bytes a second of a pointwise operator, and the FLOP/s of a matrix product by dtype."""
    side = 512 if rank.device.type == "cpu" else 4096
    vector = torch.zeros(16 * side * side).to(rank.device)
    add = partial(torch.add, vector, vector.clone(), out=vector.clone())
    bandwidth = 3 * vector.nbytes / statistics.median(_time(add, rank.device, 9))
    flops = {}
    stores = rank.plugin.capabilities.device_computes if rank.plugin else None
    for dtype in ("float32", "bfloat16", "float16"):
        if dtype == "float32" or stores is None or dtype in stores:
            matrix = torch.ones(side, side, dtype=getattr(torch, dtype)).to(rank.device)
            seconds = _time(partial(torch.mm, matrix, matrix), rank.device, 5)
            flops[dtype] = 2 * side**3 / statistics.median(seconds)
    return bandwidth, flops


def nccl_formula(rank: Rank, cases: Sequence[tuple[str, int, int]]) -> list[float | None]:
    if rank.rank != 0:  # Inductor is slow to import.
        return []
    from accel_plugins.cost.inductor import nccl_formula_seconds

    return [nccl_formula_seconds(*case) for case in cases]


def _prepare(op: str, size: int, group: dist.ProcessGroup, device: torch.device) -> Callable[[], object]:
    ranks, name = group.size(), group.group_name
    count = COALESCED_TENSORS if op.endswith("_coalesced") else 1
    elements = size // 4 // count // (ranks if op.startswith("all_gather") else 1)
    tensors = [torch.zeros(elements).to(device) for _ in range(count)]
    if op == "send_recv":
        return partial(_pass_round, tensors[0], tensors[0].clone(), group)
    splits = [elements // ranks] * ranks
    by_operation: dict[str, tuple[Any, ...]] = {
        "all_reduce": ("sum",),
        "all_gather_into_tensor": (ranks,),
        "reduce_scatter_tensor": ("sum", ranks),
        "all_to_all_single": (splits, splits),
        "broadcast": (0,),
    }
    arguments = by_operation[op.removesuffix("_coalesced")]
    # Inductor makes these in place wherever it can, so their copy of the input is left out.
    function = getattr(_functional, f"{op}_" if op.startswith(("all_reduce", "broadcast")) else op).default

    def run() -> None:
        results = (
            function(tensors, *arguments, name) if count > 1 else [function(tensors[0], *arguments, name)]
        )
        for result in results:
            _functional.wait_tensor.default(result)

    return run


def _pass_round(outgoing: torch.Tensor, incoming: torch.Tensor, group: dist.ProcessGroup) -> None:
    me, ranks = group.rank(), group.size()
    send = dist.P2POp(dist.isend, outgoing, group=group, group_peer=(me + 1) % ranks)
    receive = dist.P2POp(dist.irecv, incoming, group=group, group_peer=(me - 1) % ranks)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()


def _time(run: Callable[[], object], device: torch.device, calls: int) -> list[float]:
    """Time each of ``calls`` calls, after one that warms up."""
    seconds = []
    for _ in range(1 + calls):
        started = time.perf_counter()
        run()
        synchronize(device)
        seconds.append(time.perf_counter() - started)
    return seconds[1:]
