"""Data whose right answer is exact in its dtype, and that any rank can work out for any other."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

#: Data repeats with this period. It is prime, so that no misplaced block of a round size looks right.
PERIOD = 509
#: Buffers are filled and checked in pieces of this many elements, so that neither takes much memory.
_PIECE = PERIOD * 2048
_LARGEST = {"bool": 1, "float8_e4m3fn": 15, "float8_e4m3fnuz": 15, "float8_e5m2": 7, "float8_e5m2fnuz": 7}
_REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


@dataclass(frozen=True)
class Pattern:
    """One period of the data that each of a group's ranks gives to one part of one call."""

    seed: tuple[int, ...]
    dtype: str
    count: int
    group_size: int
    reduce_op: str | None

    def of(self, source: int) -> np.ndarray:
        largest = _LARGEST.get(self.dtype, 127)
        length = min(self.count, PERIOD)
        random = np.random.default_rng((*self.seed, source))
        if self.dtype == "bool":
            # Mostly the op's identity, so that a large group doesn't give the same answer everywhere.
            rare = random.integers(0, self.group_size + 1, length) == 0
            return (rare ^ (self.reduce_op in (None, "product", "min", "band"))).astype(np.int64)
        if self.dtype == "float8_e8m0fnu":  # It holds only powers of two.
            return 1 << random.integers(0, 7, length)
        turn = (np.arange(length) + self.seed[0] + source) % self.group_size
        if self.reduce_op in ("sum", "avg"):
            return random.integers(1, max(largest // self.group_size, 1) + 1, length) * (turn < largest)
        values = random.integers(1, largest + 1, length)
        # One rank decides each element. A large group would otherwise overflow, or always give the same.
        neutral = {"product": 1, "max": 1, "bor": 0, "min": largest, "band": largest}.get(
            self.reduce_op or ""
        )
        return values if neutral is None else np.where(turn == 0, values, neutral)

    def reduced(self) -> np.ndarray:
        assert self.reduce_op is not None
        result = _REDUCERS[self.reduce_op].reduce([self.of(source) for source in range(self.group_size)])
        if self.dtype == "bool":
            return np.minimum(result, 1)
        return result / self.group_size if self.reduce_op == "avg" else result


def fill(buffer: torch.Tensor, period: np.ndarray) -> None:
    piece = _tiled(period, buffer.numel(), buffer.dtype)
    for start in range(0, buffer.numel(), _PIECE):
        target = buffer[start : start + _PIECE]
        target.copy_(piece[: target.numel()])


def first_wrong(buffer: torch.Tensor, period: np.ndarray, averaged_over: int | None) -> str | None:
    """Describe the first element that isn't as ``period`` says. Only an average may be off by rounding."""
    exact = _tiled(period, buffer.numel(), buffer.dtype)
    for start in range(0, buffer.numel(), _PIECE):
        found = buffer[start : start + _PIECE].cpu()
        if torch.equal(found.view(torch.uint8), exact[: found.numel()].view(torch.uint8)):
            continue
        expected = _tiled(period, found.numel(), torch.float64)
        error = (found.to(torch.complex128 if found.is_complex() else torch.float64) - expected).abs()
        wrong = ~(error <= _tolerance(expected, found.dtype, averaged_over))
        if wrong.any():
            index = int(wrong.nonzero()[0])
            return f"element {start + index} is {found[index].item()}, not {expected[index].item():g}"
    return None


def _tolerance(expected: torch.Tensor, dtype: torch.dtype, averaged_over: int | None) -> torch.Tensor | float:
    if averaged_over is None:
        return 0.0
    if not (dtype.is_floating_point or dtype.is_complex):
        return 1 - 0.5 / averaged_over
    # A backend may divide before it adds, and then every term is rounded.
    return expected * min(torch.finfo(dtype).eps * averaged_over, 0.25)


def _tiled(period: np.ndarray, count: int, dtype: torch.dtype) -> torch.Tensor:
    count = min(count, _PIECE)
    return torch.from_numpy(period).to(dtype).repeat(-(-count // PERIOD))[:count]
