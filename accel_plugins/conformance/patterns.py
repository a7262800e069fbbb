"""Data that depends on rank and position, spans its dtype, and reduces exactly in any order.

A pattern has a prime length and repeats, so a tensor of any size costs one copy, and so does its reduction.
"""

from __future__ import annotations

import functools
import math
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

PERIOD = 4493
PREMUL_FACTOR = -0.5


@dataclass(frozen=True)
class Pattern:
    """Each rank's values, and their reduction.

    :param tolerance: The relative error allowed. It is 0 but for the average over a number of ranks whose
        reciprocal is not exact, since libraries may multiply by that.
    """

    inputs: Tensor
    reduced: Tensor
    tolerance: float = 0.0


def window(values: Tensor, start: int, shape: tuple[int, ...]) -> Tensor:
    """Return the repeating ``values`` from ``start`` on, in this shape. Don't write to the result."""
    start, count = start % PERIOD, math.prod(shape)
    if start + count > PERIOD:
        values = values.repeat(-(-(start + count) // PERIOD))
    return values[start : start + count].view(shape)


def reduce_ops_for(dtype_name: str) -> tuple[str, ...]:
    """Return the reduce ops that have a meaning for a dtype."""
    dtype = getattr(torch, dtype_name)
    if dtype.is_complex:
        return ("sum", "product", "avg")
    if dtype.is_floating_point:
        return ("sum", "product", "min", "max", "avg", "premul_sum")
    logical = ("sum", "product", "min", "max", "band", "bor", "bxor")
    return logical if dtype == torch.bool else (*logical, "avg")


@functools.lru_cache(maxsize=256)
def pattern(dtype_name: str, reduce_op: str | None, ranks: int) -> Pattern:
    """Return the pattern for a reduce op, or without one for moving data."""
    dtype = getattr(torch, dtype_name)
    random = np.random.default_rng(zlib.crc32(f"{dtype_name}{reduce_op}".encode()))
    if dtype == torch.bool:
        return _bools(random, reduce_op, ranks)
    if reduce_op is None:
        inputs = _any_bits(random, dtype, ranks)
        return Pattern(inputs, inputs[0])
    if dtype.is_complex:
        return _complex(random, dtype, reduce_op, ranks)
    if dtype.is_floating_point:
        return _floats(random, dtype, reduce_op, ranks)
    return _integers(random, dtype, reduce_op, ranks)


def _any_bits(random: np.random.Generator, dtype: torch.dtype, ranks: int) -> Tensor:
    """Every finite value is possible."""
    raw = torch.from_numpy(random.integers(0, 256, (ranks, PERIOD * dtype.itemsize), dtype=np.uint8))
    if dtype.is_floating_point or dtype.is_complex:
        real = dtype.to_real()
        infinite = ~raw.view(real).double().isfinite()
        raw.view(ranks, -1, real.itemsize)[infinite] = 0x3C
    return raw.view(dtype)


def _sparse_bits(random: np.random.Generator, ranks: int) -> np.ndarray:
    """Each bit is set on about one rank, so that any rank can decide an OR."""
    words = random.integers(-(2**63), 2**63, (max((ranks - 1).bit_length(), 1), ranks, PERIOD))
    return np.bitwise_and.reduce(words)


def _bools(random: np.random.Generator, reduce_op: str | None, ranks: int) -> Pattern:
    if reduce_op in (None, "bxor"):
        inputs = random.random((ranks, PERIOD)) < 0.5
        return Pattern(torch.tensor(inputs), torch.tensor(np.logical_xor.reduce(inputs)))
    rare = (_sparse_bits(random, ranks) & 1).astype(bool)
    if reduce_op in ("sum", "max", "bor"):
        return Pattern(torch.tensor(rare), torch.tensor(rare.any(axis=0)))
    return Pattern(torch.tensor(~rare), torch.tensor(~rare.any(axis=0)))


def _integers(random: np.random.Generator, dtype: torch.dtype, reduce_op: str, ranks: int) -> Pattern:
    limits = torch.iinfo(dtype)
    signs = _signs(random, ranks) if dtype.is_signed else 1
    if reduce_op in ("sum", "avg"):
        inputs = _split(random, random.integers(limits.max // 2, limits.max, PERIOD), ranks) * signs
        reduced = inputs.sum(axis=0)
        if reduce_op == "avg":
            reduced = np.sign(reduced) * (np.abs(reduced) // ranks)
    elif reduce_op == "product":
        inputs = _factors(random, limits.max.bit_length(), ranks) * signs
        reduced = inputs.prod(axis=0)
    elif reduce_op in ("band", "bor"):
        inputs = _sparse_bits(random, ranks)
        reduced = np.bitwise_or.reduce(inputs)
        if reduce_op == "band":
            inputs, reduced = ~inputs, ~reduced
    else:
        inputs = random.integers(limits.min, limits.max, (ranks, PERIOD), endpoint=True)
        reduced = {"min": np.minimum, "max": np.maximum, "bxor": np.bitwise_xor}[reduce_op].reduce(inputs)
    return Pattern(torch.tensor(inputs).to(dtype), torch.tensor(reduced).to(dtype))


def _floats(random: np.random.Generator, dtype: torch.dtype, reduce_op: str, ranks: int) -> Pattern:
    """Whole numbers that fit the mantissa in any partial result, times a power of two. None is subnormal."""
    limits = torch.finfo(dtype)
    digits = 1 - round(math.log2(limits.eps))
    lowest, highest = round(math.log2(limits.tiny)), math.frexp(limits.max)[1] - 1 - digits
    headroom = {"avg": (ranks - 1).bit_length(), "premul_sum": 1}.get(reduce_op, 0)
    exponents = random.integers(min(lowest + headroom, highest), highest, (ranks, PERIOD), endpoint=True)
    scales = np.ldexp(1.0, exponents)
    totals = random.integers(2 ** (digits - 1), 2**digits, PERIOD)
    signs, tolerance = _signs(random, ranks), 0.0
    if reduce_op == "product":
        inputs = _factors(random, digits, ranks) * signs * np.where(_one_rank(random, ranks), scales, 1)
        reduced = inputs.prod(axis=0)
    elif reduce_op in ("min", "max"):
        inputs = random.integers(1, 2**digits, (ranks, PERIOD)) * signs * scales
        reduced = inputs.min(axis=0) if reduce_op == "min" else inputs.max(axis=0)
    elif reduce_op == "avg":
        odd_part = ranks // (ranks & -ranks)
        totals = np.where(totals >= odd_part, totals - totals % odd_part, totals)
        inputs = _split(random, totals, ranks) * signs[0] * scales[0]
        reduced = inputs.sum(axis=0) / ranks
        tolerance = 0.0 if odd_part == 1 else min((ranks / 2 + 1) * limits.eps, 0.25)
    else:
        inputs = _split(random, totals, ranks) * signs * scales[0]
        reduced = inputs.sum(axis=0) * (PREMUL_FACTOR if reduce_op == "premul_sum" else 1)
    return Pattern(torch.tensor(inputs).to(dtype), torch.tensor(reduced).to(dtype), tolerance)


def _complex(random: np.random.Generator, dtype: torch.dtype, reduce_op: str, ranks: int) -> Pattern:
    if reduce_op == "product":
        # One rank has any number, and the others turn it by right angles.
        real, imaginary = (_floats(random, dtype.to_real(), "max", ranks).inputs for _ in range(2))
        turns = np.array([1, 1j, -1, -1j])[random.integers(0, 4, (ranks, PERIOD))]
        inputs = np.where(_one_rank(random, ranks), torch.complex(real, imaginary).numpy(), turns)
        return Pattern(torch.tensor(inputs).to(dtype), torch.tensor(inputs.prod(axis=0)).to(dtype))
    first, second = (_floats(random, dtype.to_real(), reduce_op, ranks) for _ in range(2))
    return Pattern(
        torch.complex(first.inputs, second.inputs),
        torch.complex(first.reduced, second.reduced),
        first.tolerance,
    )


def _split(random: np.random.Generator, totals: np.ndarray, ranks: int) -> np.ndarray:
    """Share each total among the ranks, giving every one something if there is enough."""
    each = (totals >= ranks).astype(np.int64)
    rest = totals - each * ranks
    cuts = np.sort(random.integers(0, rest, (ranks - 1, PERIOD), endpoint=True), axis=0)
    return np.diff(np.vstack([np.zeros_like(rest), cuts, rest]), axis=0) + each


def _factors(random: np.random.Generator, bits: int, ranks: int) -> np.ndarray:
    """Return positive numbers whose product has at most ``bits`` bits."""
    widths = _split(random, np.full(PERIOD, bits), ranks)
    largest = np.maximum(np.iinfo(np.int64).max >> (63 - widths), 1)
    return random.integers(largest // 2 + 1, largest, endpoint=True)


def _signs(random: np.random.Generator, ranks: int) -> np.ndarray:
    return random.choice([-1, 1], (ranks, PERIOD))


def _one_rank(random: np.random.Generator, ranks: int) -> np.ndarray:
    return np.arange(ranks)[:, None] == random.integers(0, ranks, PERIOD)
