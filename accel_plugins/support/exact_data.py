"""The data with which the suite, the benchmark and replay check a backend.

It depends on rank and position, spans its dtype, and reduces exactly in any order. A pattern has a prime
length and repeats, so a misplaced block of a round size shows, and any rank can work out any result cheaply.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

PERIOD = 4493
PREMUL_FACTOR = -0.5
#: Every rank holds the values of all ranks, so groups of over 64 get this shorter period.
_SHORT_PERIOD = 509
#: Buffers are filled and checked in pieces of about this many elements, so that neither takes much memory.
_PIECE = 1 << 20


@dataclass(frozen=True)
class Pattern:
    """One period of each rank's values, and of their reduction.

    :param tolerance: The relative error allowed in the reduction. Only an average has one.
    """

    inputs: Tensor
    reduced: Tensor
    tolerance: float = 0.0

    def segment(self, source: int | None, start: int, count: int) -> Segment:
        """Return some of the values of the rank ``source``, or with ``None`` of the reduction."""
        if source is None:
            return Segment(self.reduced, start, count, self.tolerance)
        return Segment(self.inputs[source], start, count, is_moved=True)


@dataclass(frozen=True)
class Segment:
    """``count`` of the repeating ``values`` from ``start`` on: what a flat buffer is given or must hold.

    :param is_moved: No arithmetic touches the values, so they are compared bit for bit.
    """

    values: Tensor
    start: int
    count: int
    tolerance: float = 0.0
    is_moved: bool = False

    def poison(self) -> Segment:
        """Return a segment that differs from this one in every element, for an output to start with."""
        bits = self.values if self.values.dtype == torch.bool else self.values.view(torch.uint8)
        return replace(self, values=(~bits).view(self.values.dtype))

    def fill(self, buffer: Tensor) -> None:
        for _, piece, values in self._pieces(buffer):
            piece.copy_(values)

    def count_wrong(self, buffer: Tensor) -> int:
        return sum(int(wrong.sum()) for _, wrong in self._mismatches(buffer))

    def first_wrong(self, buffer: Tensor) -> str | None:
        """Describe the first element of ``buffer`` that is wrong, if one is."""
        for offset, wrong in self._mismatches(buffer):
            index = offset + int(wrong.byte().argmax())
            expected = window(self.values, self.start + index, ())
            return f"element {index} is {buffer[index].cpu().item()}, not {expected.item()}"
        return None

    def _pieces(self, buffer: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield the offset of each piece of the buffer, the piece, and its values."""
        # A whole number of periods, so that all pieces have the same values.
        step = _PIECE - _PIECE % len(self.values)
        values = window(self.values, self.start, (min(self.count, step),))
        for offset in range(0, self.count, step):
            yield offset, buffer[offset : offset + step], values[: self.count - offset]

    def _mismatches(self, buffer: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield the offset of each piece that has wrong elements, and a mask of them."""
        for offset, piece, expected in self._pieces(buffer):
            got = piece.cpu()
            if np.array_equal(got.view(torch.uint8).numpy(), expected.view(torch.uint8).numpy()):
                continue
            if self.is_moved:
                wrong = (got.view(torch.uint8) != expected.view(torch.uint8)).view(len(got), -1).any(1)
            elif got.is_floating_point() or got.is_complex():
                wide = torch.complex128 if got.is_complex() else torch.float64
                wrong = ~torch.isclose(got.to(wide), expected.to(wide), rtol=self.tolerance, atol=0)
            elif got.dtype == torch.bool:
                wrong = got.view(torch.uint8).bool() != expected  # gloo's SUM stores true as a byte above 1
            else:
                wrong = got != expected
            if wrong.any():
                yield offset, wrong


def window(values: Tensor, start: int, shape: tuple[int, ...]) -> Tensor:
    """Return the repeating ``values`` from ``start`` on, in this shape. Don't write to the result."""
    period = len(values)
    start, count = start % period, math.prod(shape)
    if start + count > period:
        values = values.expand(-(-(start + count) // period), period).flatten()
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


def _period(ranks: int) -> int:
    return PERIOD if ranks <= 64 else _SHORT_PERIOD


def _any_bits(random: np.random.Generator, dtype: torch.dtype, ranks: int) -> Tensor:
    """Draw random bytes, and make every other number a special one. Any 24 in a row have every kind."""
    real = dtype.to_real()
    raw = random.integers(0, 256, (ranks, _period(ranks) * dtype.itemsize), dtype=np.uint8)
    words = raw.view(f"u{real.itemsize}")
    kept, forced = np.array(_special_bits(real), dtype=words.dtype).T
    # Neighbouring ranks have their special numbers at different places.
    for rank, row in enumerate(words):
        special = row[rank % 2 :: 2]
        kinds = (np.arange(len(special)) + rank // 2) % len(kept)
        special[:] = special & kept[kinds] | forced[kinds]
    return torch.from_numpy(raw).view(dtype)


def _special_bits(dtype: torch.dtype) -> list[tuple[int, int]]:
    """Return each kind of special number as the bits that stay random, and the bits that are set."""
    sign = 1 << (8 * dtype.itemsize - 1)
    # As integers: zero, the least, the greatest and -1. As floats: both zeros, and NaN of both signs.
    kinds = [(0, 0), (0, sign), (0, sign - 1), (0, 2 * sign - 1)]
    if not (dtype.is_floating_point and dtype.is_signed):
        return [*kinds, (0, 1)]
    quiet = 1 << (_digits(dtype) - 2)
    mantissa = 2 * quiet - 1
    infinity = sign - 1 - mantissa
    return [
        *kinds,
        (0, infinity),
        (0, sign | infinity),
        (sign | mantissa, infinity | quiet),  # a quiet NaN with a payload
        (sign | (quiet - 1), infinity | 1),  # a signalling NaN
        (sign | mantissa, 1),  # a subnormal
        (sign, mantissa + 1),  # the smallest normal number
        (sign, infinity - 1),  # the largest
    ]


def _sparse_bits(random: np.random.Generator, ranks: int) -> np.ndarray:
    """Each bit is set on about one rank, so that any rank can decide an OR."""
    halvings = max((ranks - 1).bit_length(), 1)
    words = (random.integers(-(2**63), 2**63, (ranks, _period(ranks))) for _ in range(halvings))
    return functools.reduce(np.bitwise_and, words)


def _bools(random: np.random.Generator, reduce_op: str | None, ranks: int) -> Pattern:
    if reduce_op in (None, "bxor"):
        inputs = random.random((ranks, _period(ranks))) < 0.5
        return Pattern(torch.tensor(inputs), torch.tensor(np.logical_xor.reduce(inputs)))
    rare = (_sparse_bits(random, ranks) & 1).astype(bool)
    if reduce_op in ("sum", "max", "bor"):
        return Pattern(torch.tensor(rare), torch.tensor(rare.any(axis=0)))
    return Pattern(torch.tensor(~rare), torch.tensor(~rare.any(axis=0)))


def _integers(random: np.random.Generator, dtype: torch.dtype, reduce_op: str, ranks: int) -> Pattern:
    # The arithmetic is done in int64, which holds only the lower half of uint64.
    limits = torch.iinfo(torch.int64 if dtype == torch.uint64 else dtype)
    signs = _signs(random, ranks) if dtype.is_signed else 1
    if reduce_op in ("sum", "avg"):
        inputs = _split(random, random.integers(limits.max // 2, limits.max, _period(ranks)), ranks) * signs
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
        inputs = random.integers(torch.iinfo(dtype).min, limits.max, (ranks, _period(ranks)), endpoint=True)
        reduced = {"min": np.minimum, "max": np.maximum, "bxor": np.bitwise_xor}[reduce_op].reduce(inputs)
    return Pattern(torch.tensor(inputs).to(dtype), torch.tensor(reduced).to(dtype))


def _floats(random: np.random.Generator, dtype: torch.dtype, reduce_op: str, ranks: int) -> Pattern:
    """Whole numbers that fit the mantissa in any partial result, times a power of two. None is subnormal."""
    limits = torch.finfo(dtype)
    digits = _digits(dtype)
    lowest, highest = round(math.log2(limits.tiny)), math.frexp(limits.max)[1] - 1 - digits
    headroom = {"avg": (ranks - 1).bit_length(), "premul_sum": 1}.get(reduce_op, 0)
    exponents = random.integers(
        min(lowest + headroom, highest), highest, (ranks, _period(ranks)), endpoint=True
    )
    scales = np.ldexp(1.0, exponents)
    totals = random.integers(2 ** (digits - 1), 2**digits, _period(ranks))
    signs, tolerance = _signs(random, ranks), 0.0
    if not dtype.is_signed:
        signs = np.abs(signs)
    if reduce_op == "product":
        inputs = _factors(random, digits, ranks) * signs * np.where(_one_rank(random, ranks), scales, 1)
        reduced = inputs.prod(axis=0)
    elif reduce_op in ("min", "max"):
        inputs = random.integers(1, 2**digits, (ranks, _period(ranks))) * signs * scales
        reduced = inputs.min(axis=0) if reduce_op == "min" else inputs.max(axis=0)
    elif reduce_op == "avg":
        odd_part = ranks // (ranks & -ranks)
        totals = np.where(totals >= odd_part, totals - totals % odd_part, totals)
        inputs = _split(random, totals, ranks) * signs[0] * scales[0]
        reduced = inputs.sum(axis=0) / ranks
        tolerance = _average_tolerance(dtype, ranks)
    else:
        inputs = _split(random, totals, ranks) * signs * scales[0]
        reduced = inputs.sum(axis=0) * (PREMUL_FACTOR if reduce_op == "premul_sum" else 1)
    return Pattern(torch.tensor(inputs).to(dtype), torch.tensor(reduced).to(dtype), tolerance)


def _digits(dtype: torch.dtype) -> int:
    """Return the bits of a float's precision."""
    if dtype == torch.float8_e5m2fnuz:  # torch.finfo gives it one bit too many
        return 3
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _average_tolerance(dtype: torch.dtype, ranks: int) -> float:
    """A library may scale each term by 1/ranks before it adds, which is exact only for a power of two."""
    if ranks.bit_count() == 1:
        return 0.0
    # Each sum is off by half a unit in the last place at most, and many such errors partly cancel.
    units = 1 + min(ranks / 2, math.sqrt(ranks))
    return min(units * 2.0 ** (1 - _digits(dtype)), 0.25)


def _complex(random: np.random.Generator, dtype: torch.dtype, reduce_op: str, ranks: int) -> Pattern:
    if reduce_op == "product":
        # One rank has any number, and the others turn it by right angles.
        real, imaginary = (_floats(random, dtype.to_real(), "max", ranks).inputs for _ in range(2))
        turns = np.array([1, 1j, -1, -1j])[random.integers(0, 4, (ranks, _period(ranks)))]
        inputs = np.where(
            _one_rank(random, ranks), torch.complex(real.double(), imaginary.double()).numpy(), turns
        )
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
    cuts = np.sort(random.integers(0, rest, (ranks - 1, _period(ranks)), endpoint=True), axis=0)
    return np.diff(np.vstack([np.zeros_like(rest), cuts, rest]), axis=0) + each


def _factors(random: np.random.Generator, bits: int, ranks: int) -> np.ndarray:
    """Return positive numbers whose product has at most ``bits`` bits."""
    widths = _split(random, np.full(_period(ranks), bits), ranks)
    largest = np.maximum(np.iinfo(np.int64).max >> (63 - widths), 1)
    return random.integers(largest // 2 + 1, largest, endpoint=True)


def _signs(random: np.random.Generator, ranks: int) -> np.ndarray:
    return random.choice([-1, 1], (ranks, _period(ranks)))


def _one_rank(random: np.random.Generator, ranks: int) -> np.ndarray:
    """Return a mask that picks one rank for each position."""
    return np.arange(ranks)[:, None] == random.integers(0, ranks, _period(ranks))
