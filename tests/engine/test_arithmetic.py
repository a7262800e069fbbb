import functools
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from accel_plugins import reduce_into

INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
EXACT = {
    "sum": sum,
    "product": lambda values: functools.reduce(operator.mul, values),
    "min": min,
    "max": max,
    "avg": lambda values: abs(sum(values)) // len(values) * (1 if sum(values) > 0 else -1),
    "band": lambda values: functools.reduce(operator.and_, values),
    "bor": lambda values: functools.reduce(operator.or_, values),
    "bxor": lambda values: functools.reduce(operator.xor, values),
}


def reduced(values, dtype, op, into=0):
    parts = [torch.tensor([value], dtype=dtype) for value in values]
    before = [part.clone() for part in parts]
    reduce_into(parts[into], parts, op)
    for index, (part, original) in enumerate(zip(parts, before, strict=True)):
        assert index == into or torch.equal(part.view(torch.uint8), original.view(torch.uint8))
    return parts[into].item()


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.data(), st.sampled_from(INTEGERS), st.sampled_from(list(EXACT)))
def test_integers_reduce_exactly_over_their_whole_range(data, dtype, op):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = data.draw(
        st.lists(st.sampled_from([low, high]) | st.integers(low, high), min_size=1, max_size=6)
    )
    wrapped = (EXACT[op](values) - low) % (high - low + 1) + low
    assert reduced(values, dtype, op, into=data.draw(st.integers(0, len(values) - 1))) == wrapped


@pytest.mark.parametrize(
    ("values", "dtype", "op", "expected"),
    [
        ([256, 1, 1], torch.bfloat16, "sum", 258),
        ([60000, 60000], torch.float16, "avg", 60000),
        ([16, 1, 1], torch.float8_e4m3fn, "sum", 18),
        ([1j, 2, 3j], torch.complex64, "product", -6),
        ([True, True], torch.bool, "bxor", False),
    ],
)
def test_narrow_values_are_rounded_once(values, dtype, op, expected):
    assert reduced(values, dtype, op) == expected
