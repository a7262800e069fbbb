"""The suite's comparisons can fail."""

import math
import random

import pytest
import torch

from accel_plugins.conformance.buffers import Buffer, first_difference
from accel_plugins.exact_data import pattern, window

CPU = torch.device("cpu")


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
