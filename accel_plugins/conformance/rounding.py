"""Data whose reduction has to be rounded, and what any right order of arithmetic may make of it."""

from __future__ import annotations

import functools
import zlib

import numpy as np
import torch
from torch import Tensor

from accel_plugins.support.exact_data import PERIOD, PREMUL_FACTOR, Pattern, pattern

#: Fewer elements can't tell a bias from chance.
LEAST_FOR_BIAS = 1024
#: In units in the last place. Truncation gives about 0.4. Rounding at random gives 0, give or take 0.013.
BIAS_LIMIT = 0.15


def error_bound(dtype_name: str, ranks: int) -> float:
    """Return the relative error that no order of arithmetic on ``inexact`` data can exceed.

    A term meets at most ``ranks - 1`` sums or products, and two roundings for a factor such as 1/ranks. One
    more is the expected value's own. Each is allowed a whole unit, and nothing cancels.
    """
    return (1 + torch.finfo(getattr(torch, dtype_name)).eps) ** (ranks + 2) - 1


@functools.lru_cache(maxsize=32)
def inexact(dtype_name: str, reduce_op: str, ranks: int) -> Pattern:
    """Return values that use every bit of the mantissa. At each position all ranks have the same sign."""
    random = np.random.default_rng(zlib.crc32(f"inexact{dtype_name}{reduce_op}".encode()))
    dtype = getattr(torch, dtype_name)
    spread = 4 / ranks if reduce_op == "product" else 3
    magnitudes = 2 ** random.uniform(-spread, spread, (ranks, PERIOD))
    inputs = torch.tensor(magnitudes * random.choice([-1, 1], PERIOD)).to(dtype)
    factor = {"avg": 1 / ranks, "premul_sum": PREMUL_FACTOR}.get(reduce_op, 1)
    reduced = inputs.double().prod(0) if reduce_op == "product" else inputs.double().sum(0) * factor
    # For float64 the line above rounds as often as the backend does.
    roundings = 2 * ranks if dtype == torch.float64 else ranks
    return Pattern(inputs, reduced.to(dtype), error_bound(dtype_name, roundings))


@functools.lru_cache(maxsize=32)
def two_terms(dtype_name: str, ranks: int) -> Pattern:
    """Return sums in which only two ranks are not zero, so that every order of addition rounds just once."""
    random = np.random.default_rng(zlib.crc32(f"two_terms{dtype_name}".encode()))
    dtype = getattr(torch, dtype_name)
    # Terms of unlike size make ties rare, so the rule for ties doesn't matter.
    terms = np.zeros((ranks, PERIOD))
    terms[0], terms[1:2] = random.uniform(16, 32, PERIOD), random.uniform(1, 2, PERIOD)
    inputs = torch.tensor(random.permuted(terms, axis=0) * random.choice([-1, 1], PERIOD)).to(dtype)
    return Pattern(inputs, inputs.double().sum(0).to(dtype), torch.finfo(dtype).eps)


@functools.lru_cache(maxsize=32)
def ties(dtype_name: str, ranks: int) -> Pattern:
    """Like ``two_terms``, but every other sum lies halfway between two floats."""
    dtype = getattr(torch, dtype_name)
    terms = two_terms(dtype_name, ranks).inputs
    inputs = torch.where(terms.abs() > 2, terms / 16, terms)
    return Pattern(inputs, inputs.double().sum(0).to(dtype))


def bias(got: Tensor, nearest: Tensor) -> str | None:
    """Say which way sums lean from the correctly rounded ones, if they do."""
    if got.numel() < LEAST_FOR_BIAS:
        return None
    # Neighbouring floats of one sign have neighbouring bit patterns.
    bits = getattr(torch, f"int{8 * got.itemsize}")
    outwards = (got.view(bits) - nearest.view(bits)).double()
    leanings = {("away from zero", "towards zero"): outwards, ("up", "down"): outwards * nearest.sign()}
    for directions, units in leanings.items():
        if abs(mean := units.mean().item()) > BIAS_LIMIT:
            return f"sums are rounded {directions[mean < 0]}, by {abs(mean):.2f} of the last place on average"
    return None


@functools.lru_cache(maxsize=32)
def wrapping(dtype_name: str, reduce_op: str, ranks: int) -> Pattern:
    """Integers whose sums and products overflow. They wrap in torch, and so in any order."""
    inputs = pattern(dtype_name, "bxor", ranks).inputs | int(reduce_op == "product")
    return Pattern(inputs, functools.reduce(torch.mul if reduce_op == "product" else torch.add, inputs))
