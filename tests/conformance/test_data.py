"""The suite's comparisons can fail."""

import functools
import math
import random

import pytest
import torch

from accel_plugins.conformance import rounding
from accel_plugins.conformance.buffers import Buffer, first_difference
from accel_plugins.support.exact_data import PREMUL_FACTOR, pattern, window

CPU = torch.device("cpu")


@pytest.mark.parametrize("layout", ["dense", "offset", "strided", "transposed", "channels_last", "rotated"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "float8_e5m2", "float32", "complex128"])
def test_a_buffer_notices_any_changed_byte(dtype, layout):
    values = window(pattern(dtype, None, 1).inputs[0], 0, (2, 3, 4, 5))
    output = Buffer("output", None, values, CPU, layout, is_moved=True)
    assert output.tensor.is_contiguous() == (layout in ("dense", "offset"))
    assert output.problem() is not None
    output.tensor.copy_(values)
    assert output.problem() is None
    memory = torch.empty(0, dtype=torch.uint8).set_(output.tensor.untyped_storage())
    for index in random.Random(0).sample(range(len(memory)), 40):
        memory[index] ^= 1
        assert output.problem() is not None
        memory[index] ^= 1


def test_a_difference_gives_the_first_index_and_both_values():
    expected = torch.tensor([[0.0, math.nan], [3.0, 4.0]])
    assert first_difference("x", torch.tensor([[-0.0, -math.nan], [3.0, 4.0]]), expected) is None
    got = torch.tensor([[0.0, math.nan], [3.5, 5.0]])
    assert first_difference("x", got, expected) == "x[1, 0] is 3.5, expected 3.0; 2 of 4 differ"


def test_moved_data_keeps_the_sign_of_zero_and_the_payload_of_a_nan():
    expected = torch.tensor([0, 0x7FA0_0001], dtype=torch.int32).view(torch.float32)
    for got, bits in (([-(2**31), 0x7FA0_0001], "0x80000000"), ([0, 0x7FE0_0001], "0x7fe00001")):
        got = torch.tensor(got, dtype=torch.int32).view(torch.float32)
        assert first_difference("x", got, expected) is None
        assert f"has the bits {bits}" in first_difference("x", got, expected, tolerance=None)


@pytest.mark.parametrize("dtype", ["float8_e5m2", "float16", "bfloat16", "float32", "float64"])
def test_any_24_moved_floats_have_every_kind(dtype):
    limits = torch.finfo(getattr(torch, dtype))
    for row in pattern(dtype, None, 3).inputs:
        values = row.double().unfold(0, 24, 1)
        bits = row.view(getattr(torch, f"int{limits.bits}")).unfold(0, 24, 1)
        is_quiet = bits & int(0.5 / limits.eps) != 0
        kinds = (
            *((values == 0) & sign for sign in (bits < 0, bits >= 0)),
            *(values == infinity for infinity in (math.inf, -math.inf)),
            *(values.isnan() & kind for kind in (is_quiet, ~is_quiet)),
            *(values.abs() == limit for limit in (limits.tiny, limits.max)),
            (values != 0) & (values.abs() < limits.tiny),
        )
        assert all(kind.any(1).all() for kind in kinds)


def in_a_tree(step, rows):
    half = len(rows) // 2
    return step(in_a_tree(step, rows[:half]), in_a_tree(step, rows[half:])) if half else rows[0]


@pytest.mark.parametrize("ranks", [2, 3, 10])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_error_bound_admits_any_order_and_no_missing_rank(dtype, ranks):
    for reduce_op, factor in (("sum", 1), ("product", 1), ("avg", 1 / ranks), ("premul_sum", PREMUL_FACTOR)):
        data = rounding.inexact(dtype, reduce_op, ranks)
        step = torch.mul if reduce_op == "product" else torch.add
        rows = random.Random(ranks).sample(list(data.inputs), ranks)
        factor = torch.tensor(factor, dtype=data.inputs.dtype)
        for fold in (functools.reduce, in_a_tree):
            for total in (fold(step, rows) * factor, fold(step, [row * factor for row in rows])):
                assert first_difference("x", total, data.reduced, data.tolerance) is None
        assert first_difference("x", in_a_tree(step, rows[1:]) * factor, data.reduced, data.tolerance)


@pytest.mark.parametrize("ranks", [2, 5, 64])
def test_truncation_is_a_bias_and_rounding_to_nearest_or_at_random_is_not(ranks):
    data = rounding.two_terms("bfloat16", ranks)
    exact = data.inputs.float().sum(0).view(torch.int32)

    def cut(bits):
        return (bits & ~0xFFFF).view(torch.float32).bfloat16()

    assert "towards zero" in rounding.bias(cut(exact), data.reduced)
    assert "down" in rounding.bias(cut(exact + 0xFFFF * (exact < 0).int()), data.reduced)
    noise = torch.randint(0x10000, exact.shape, dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    for total in (functools.reduce(torch.add, data.inputs), cut(exact + 0x8000), cut(exact + noise)):
        assert first_difference("x", total, data.reduced, data.tolerance) is None
        assert rounding.bias(total, data.reduced) is None
