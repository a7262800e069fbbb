"""The cost model: measured times, the rules for what lies between and beyond them, and its file."""

from __future__ import annotations

import bisect
import json
import math
import os
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from accel_plugins.api.errors import SetupError

_COALESCING = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor")
#: The functional collectives. ``send_recv`` stands for isend, irecv and their batches.
OPERATIONS = (
    *_COALESCING,
    "all_to_all_single",
    "broadcast",
    "send_recv",
    *(f"{op}_coalesced" for op in _COALESCING),
)
#: The coalesced forms are measured with this many tensors.
COALESCED_TENSORS = 4
_MAX_FILE_BYTES = 16 << 20

#: Bytes and seconds, by rising size. The bytes are those of the larger buffer, as in nccl-tests.
Curve = tuple[tuple[int, float], ...]


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """What one backend and one device take.

    :param collectives: A curve for each operation and each group size.
    :param memory_bytes_per_second: What a pointwise operator reads and writes.
    :param flops_per_second: What a matrix product achieves, by dtype.
    """

    backend: str
    device: str
    collectives: dict[str, dict[int, Curve]]
    memory_bytes_per_second: float
    flops_per_second: dict[str, float]

    @property
    def largest_group(self) -> int:
        return min(max(curves) for curves in self.collectives.values())

    def collective_seconds(self, op: str, size: int, group_size: int, tensors: int = 1) -> float:
        """Price a collective of ``size`` bytes. With several ``tensors`` it is the coalesced form."""
        if group_size == 1:
            return 2 * size / self.memory_bytes_per_second
        single = self._between_groups(op, size, group_size)
        if tensors == 1 or op not in _COALESCING:
            return single
        surcharge = max(self._between_groups(f"{op}_coalesced", size, group_size) - single, 0)
        return single + surcharge * (tensors - 1) / (COALESCED_TENSORS - 1)

    def compute_seconds(self, moved_bytes: int, flops: int = 0, dtype: str = "float32") -> float:
        rates = self.flops_per_second
        if (
            dtype == "float16" and dtype not in rates
        ):  # Accelerators run both 16-bit dtypes on the same units.
            dtype = "bfloat16"
        rate = rates.get(dtype, rates["float32"])
        return max(moved_bytes / self.memory_bytes_per_second, flops / rate)

    def saturating_bytes(self, op: str, group_size: int) -> int:
        """Return the smallest measured size that reaches 90% of the operation's best throughput."""
        curves = self.collectives[op]
        curve = curves[min(curves, key=lambda measured: abs(measured - group_size))]
        best = max(size / seconds for size, seconds in curve)
        return next(size for size, seconds in curve if size / seconds >= 0.9 * best)

    def _between_groups(self, op: str, size: int, group_size: int) -> float:
        curves = self.collectives[op]
        if min(curves) <= group_size <= max(curves):
            return _interpolate([(n, _along(curves[n], size)) for n in sorted(curves)], group_size)
        nearest = min(curves, key=lambda measured: abs(measured - group_size))
        latency, total = _along(curves[nearest], 0), _along(curves[nearest], size)
        if op == "send_recv":
            return total
        # Latency grows as in a tree, and the bytes that a rank moves as in a ring.
        rounds = math.log2(group_size) / math.log2(nearest)
        volume = (1 - 1 / group_size) / (1 - 1 / nearest)
        return latency * rounds + max(total - latency, 0) * volume

    def to_json(self) -> dict[str, Any]:
        return {"format": 1, **asdict(self)}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> CostModel:
        remedy = "Make one with `accel-plugins calibrate`."
        try:
            with Path(path).open("rb") as file:
                content = json.loads(file.read(_MAX_FILE_BYTES))
            if content["format"] != 1:
                raise SetupError(
                    f"the cost model {path} has the format {content['format']!r}, not 1. {remedy}"
                )
            rates = content["flops_per_second"]
            return cls(
                backend=_name(content["backend"]),
                device=_name(content["device"]),
                collectives={op: _read_curves(content["collectives"][op]) for op in OPERATIONS},
                memory_bytes_per_second=_positive(content["memory_bytes_per_second"]),
                flops_per_second={dtype: _positive(rates[dtype]) for dtype in sorted({"float32", *rates})},
            )
        except OSError as error:
            raise SetupError(f"the cost model {path} can't be read: {error.strerror}. {remedy}") from error
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise SetupError(f"{path} is not a cost model, or is damaged: {cause}. {remedy}") from error


def _along(curve: Curve, size: int) -> float:
    (smallest, latency), (largest, longest) = curve[0], curve[-1]
    if size >= largest:
        return longest * size / largest
    return latency if size <= smallest else _interpolate(curve, size)


def _interpolate(points: Curve | list[tuple[int, float]], x: int) -> float:
    after = bisect.bisect_left(points, (x,))
    if points[after][0] == x:
        return points[after][1]
    (x0, y0), (x1, y1) = points[after - 1], points[after]
    return y0 + (y1 - y0) * (x - x0) / (x1 - x0)


def _read_curves(by_group_size: dict[str, Any]) -> dict[int, Curve]:
    curves = {
        int(group_size): tuple((_byte_count(size), _positive(seconds)) for size, seconds in points)
        for group_size, points in by_group_size.items()
    }
    if not curves or min(curves) < 2:
        raise ValueError("an operation lacks a group of 2 or more ranks")
    for curve in curves.values():
        if len(curve) < 2 or any(before[0] >= after[0] for before, after in pairwise(curve)):
            raise ValueError("a curve needs two or more points, by rising size")
    return dict(sorted(curves.items()))


def _name(value: Any) -> str:
    if not (isinstance(value, str) and value):
        raise ValueError(f"{value!r} is not the name of a backend or a device")
    return value


def _positive(value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{value!r} is not a positive number")
    return float(value)


def _byte_count(value: Any) -> int:
    if not _positive(value).is_integer():
        raise ValueError(f"{value!r} is not a whole number of bytes")
    return int(value)
