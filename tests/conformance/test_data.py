"""The suite's expected values are right in any order of reduction, and its comparisons can fail."""

import functools
import math
import random
from fractions import Fraction

import pytest
import torch

from accel_plugins import DTYPES
from accel_plugins.conformance.buffers import Buffer, first_difference
from accel_plugins.conformance.patterns import PERIOD, PREMUL_FACTOR, pattern, reduce_ops_for, window

CPU = torch.device("cpu")
STEPS = {
    "sum": torch.add,
    "avg": torch.add,
    "premul_sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def wide(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


@pytest.mark.parametrize("ranks", [1, 2, 3, 7, 64])
@pytest.mark.parametrize("dtype", DTYPES)
def test_rounding_after_every_step_in_any_order_gives_the_expected_value(dtype, ranks):
    for reduce_op in reduce_ops_for(dtype):
        data = pattern(dtype, reduce_op, ranks)
        rows = list(data.inputs)
        random.Random(ranks).shuffle(rows)
        total = functools.reduce(lambda a, b, op=reduce_op: STEPS[op](wide(a), wide(b)).to(a.dtype), rows)
        if reduce_op == "avg" and total.is_complex():
            total = torch.view_as_complex(torch.view_as_real(total) / ranks)
        elif reduce_op == "avg":
            total = wide(total).div(ranks, rounding_mode=None if total.is_floating_point() else "trunc")
        elif reduce_op == "premul_sum":
            total = wide(total) * PREMUL_FACTOR
        assert first_difference(reduce_op, total.to(data.reduced.dtype), data.reduced) is None


@pytest.mark.parametrize("ranks", [2, 5, 64])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "float64"])
def test_sums_and_products_never_wrap_or_round(dtype, ranks):
    for reduce_op, exact in (("sum", sum), ("product", math.prod)):
        data = pattern(dtype, reduce_op, ranks)
        columns = data.inputs[:, :100].T.tolist()
        assert [exact(map(Fraction, column)) for column in columns] == data.reduced[:100].tolist()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_sums_span_the_range_and_show_a_missing_rank(dtype):
    data, limits = pattern(dtype, "sum", 4), torch.finfo(getattr(torch, dtype))
    magnitudes = data.inputs.double().abs()
    assert magnitudes.max() > limits.max / 64
    assert limits.tiny <= magnitudes.min() < limits.tiny / limits.eps


def test_a_window_repeats_the_pattern():
    values = torch.arange(PERIOD)
    assert window(values, PERIOD - 2, (2, 2)).tolist() == [[PERIOD - 2, PERIOD - 1], [0, 1]]


@pytest.mark.parametrize("layout", ["dense", "offset", "strided", "transposed", "channels_last", "rotated"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "float8_e5m2", "float32", "complex128"])
def test_a_buffer_notices_any_changed_byte(dtype, layout):
    values = window(pattern(dtype, None, 1).inputs[0], 0, (2, 3, 4, 5))
    output = Buffer("output", None, values, CPU, layout)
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
