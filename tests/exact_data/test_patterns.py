"""The expected values are right in any order of reduction."""

import functools
import math
import random
import tracemalloc
from fractions import Fraction

import pytest
import torch

from accel_plugins import DTYPES
from accel_plugins.conformance.buffers import first_difference
from accel_plugins.support.exact_data import PERIOD, PREMUL_FACTOR, pattern, reduce_ops_for, window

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


@pytest.mark.parametrize("ranks", [1, 2, 3, 7, 64, 128])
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


@pytest.mark.parametrize("ranks", [2, 5, 64, 1000])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "float64"])
def test_sums_and_products_never_wrap_or_round(dtype, ranks):
    for reduce_op, exact in (("sum", sum), ("product", math.prod)):
        data = pattern(dtype, reduce_op, ranks)
        columns = data.inputs[:, :30].T.tolist()
        assert [exact(map(Fraction, column)) for column in columns] == data.reduced[:30].tolist()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_sums_span_the_range_and_show_a_missing_rank(dtype):
    data, limits = pattern(dtype, "sum", 4), torch.finfo(getattr(torch, dtype))
    magnitudes = data.inputs.double().abs()
    assert magnitudes.max() > limits.max / 64
    assert limits.tiny <= magnitudes.min() < limits.tiny / limits.eps


def test_a_window_repeats_the_pattern():
    values = torch.arange(PERIOD)
    assert window(values, PERIOD - 2, (2, 2)).tolist() == [[PERIOD - 2, PERIOD - 1], [0, 1]]


@pytest.mark.parametrize(
    "dtype", ["uint16", "uint32", "uint64", "float8_e4m3fnuz", "float8_e5m2fnuz", "complex32"]
)
def test_dtypes_that_only_a_trace_may_reduce_are_exact_too(dtype):
    for reduce_op, exact in (("sum", sum), ("product", math.prod)):
        data = pattern(dtype, reduce_op, 3)
        assert [exact(column) for column in data.inputs.T.tolist()] == data.reduced.tolist()


def test_a_large_group_takes_little_memory():
    tracemalloc.start()
    try:
        pattern("float32", "sum", 1024)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 32 << 20
