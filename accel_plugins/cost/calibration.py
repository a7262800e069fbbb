"""Measures a cost model, and tries it on sizes that it hasn't seen."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accel_plugins.cost.model import COALESCED_TENSORS, OPERATIONS, CostModel, Curve
from accel_plugins.launch import Ranks, values

_SMALLEST_BYTES = 256


@dataclass
class Trial:
    """A size that was measured but left out of the model."""

    op: str
    group_size: int
    bytes: int
    seconds: float
    model_seconds: float = 0.0
    nccl_formula_seconds: float | None = None


def group_sizes(world_size: int) -> list[int]:
    return [size for size in range(2, world_size + 1) if world_size % size == 0]


def calibrate(
    ranks: Ranks, max_bytes: int, iterations: int, timeout: float, on_curve: Callable[[], object]
) -> tuple[CostModel, list[Trial]]:
    def call(function: str, *arguments: Any) -> list[Any]:
        return values(ranks.call(f"accel_plugins.cost.measure:{function}", *arguments, timeout=timeout))

    curves: dict[str, dict[int, Curve]] = {op: {} for op in OPERATIONS}
    trials = []
    for group_size in group_sizes(ranks.target.world_size):
        call("join_groups", group_size)
        sizes = _sizes(group_size, max_bytes)
        for op in OPERATIONS:
            slowest = map(max, zip(*call("time_collective", op, sizes, iterations), strict=True))
            points = tuple(zip(sizes, slowest, strict=True))
            curves[op][group_size] = points[::2]
            trials += [Trial(op, group_size, size, seconds) for size, seconds in points[1::2]]
            on_curve()
    bandwidths, flops = zip(*call("time_device"), strict=True)
    model = CostModel(
        backend=ranks.target.backend,
        device=ranks.target.device_type,
        collectives=curves,
        memory_bytes_per_second=min(bandwidths),
        flops_per_second={dtype: min(each[dtype] for each in flops) for dtype in flops[0]},
    )
    formula = call("nccl_formula", [(trial.op, trial.bytes, trial.group_size) for trial in trials])[0]
    for trial, seconds in zip(trials, formula, strict=True):
        op = trial.op.removesuffix("_coalesced")
        tensors = 1 if op == trial.op else COALESCED_TENSORS
        trial.model_seconds = model.collective_seconds(op, trial.bytes, trial.group_size, tensors)
        trial.nccl_formula_seconds = seconds
    return model, trials


def _sizes(group_size: int, max_bytes: int) -> list[int]:
    """Return sizes that double, which are fitted, and between each two a size that is only tried."""
    # Each must split into whole float32 elements for every rank and every coalesced tensor.
    sizes = [max(2 * 4 * COALESCED_TENSORS, _SMALLEST_BYTES // group_size // 32 * 32) * group_size]
    while len(sizes) == 1 or 2 * sizes[-1] <= max_bytes:
        sizes += [sizes[-1] * 3 // 2, sizes[-1] * 2]
    return sizes


def median_errors(trials: Sequence[Trial]) -> dict[str, dict[str, float | None]]:
    """Return the median relative error of the model and of the NCCL formula, by operation and for ``all``."""

    def median(selected: Sequence[Trial], estimate: str) -> float | None:
        pairs = [(getattr(trial, estimate), trial.seconds) for trial in selected]
        errors = [abs(estimated - real) / real for estimated, real in pairs if estimated is not None]
        return statistics.median(errors) if errors else None

    selections = {op: [trial for trial in trials if trial.op == op] for op in OPERATIONS} | {
        "all": list(trials)
    }
    return {
        name: {"model": median(each, "model_seconds"), "nccl_formula": median(each, "nccl_formula_seconds")}
        for name, each in selections.items()
    }


def summary(model: CostModel, errors: dict[str, dict[str, float | None]]) -> Iterator[str]:
    layout = "{:<32} {:>10} {:>9} {:>11} {:>12}"
    yield f"Groups of {model.largest_group}. Errors are medians over all sizes left out of the fit."
    yield layout.format("operation", "latency us", "best GB/s", "model error", "NCCL formula")
    for name, error in errors.items():
        figures = ["", ""]
        if name in model.collectives:
            curve = model.collectives[name][model.largest_group]
            figures = [
                f"{curve[0][1] * 1e6:,.0f}",
                f"{max(size / seconds for size, seconds in curve) / 1e9:.2f}",
            ]
        yield layout.format(
            name, *figures, *("-" if each is None else f"{each:.0%}" for each in error.values())
        )
