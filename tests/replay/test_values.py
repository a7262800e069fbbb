"""The data is exact in every dtype, and the check notices what a faulty backend would do."""

import functools

import pytest
import torch

from accel_plugins.capabilities import DTYPES
from accel_plugins.replay import values

STEPS = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def filled(period, dtype, count=1200):
    buffer = torch.empty(count, dtype=getattr(torch, dtype))
    values.fill(buffer, period)
    return buffer


@pytest.mark.parametrize("group_size", [1, 3, 130])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_reduction_that_rounds_at_every_step_is_still_exact(dtype, group_size):
    wide = torch.float32 if "float8" in dtype else getattr(torch, dtype)
    ops = list(STEPS)[: 2 if "complex" in dtype else 4 if "float" in dtype else None]
    for op in ops:
        pattern = values.Pattern((1, 2), dtype, 600, group_size, op)
        inputs = [filled(pattern.of(source), dtype, 600) for source in range(group_size)]
        total = functools.reduce(lambda a, b, op=op: STEPS[op](a.to(wide), b.to(wide)).to(a.dtype), inputs)
        assert values.first_wrong(total, pattern.reduced(), None) is None, op
        assert values.first_wrong(torch.zeros_like(total), pattern.reduced(), None), op


@pytest.mark.parametrize("dtype", ["int32", "bfloat16", "float32"])
def test_an_average_may_be_rounded_but_not_skipped(dtype):
    pattern = values.Pattern((1, 2), dtype, 1200, 3, "avg")
    total = sum(filled(pattern.of(source), dtype) for source in range(3))
    assert values.first_wrong((total / 3).to(total.dtype), pattern.reduced(), 3) is None
    assert values.first_wrong(total, pattern.reduced(), 3).startswith("element 0 is")


def test_a_wrong_element_is_found_anywhere_in_a_large_buffer():
    period = values.Pattern((1,), "float32", 2_500_000, 2, None).of(0)
    buffer = filled(period, "float32", 2_500_000)
    assert values.first_wrong(buffer, period, None) is None
    assert values.first_wrong(buffer.roll(1024), period, None)
    buffer[2_400_001] = float("nan")
    assert values.first_wrong(buffer, period, None).startswith("element 2400001 is nan, not ")
