"""A segment's check notices what a faulty backend would do, and nothing else."""

import functools

import pytest
import torch

from accel_plugins.replay.calls import ITEM_SIZES
from accel_plugins.support.exact_data import PERIOD, pattern


def filled(segment):
    buffer = torch.empty(segment.count, dtype=segment.values.dtype)
    segment.fill(buffer)
    return buffer


@pytest.mark.parametrize("dtype", ITEM_SIZES)
def test_every_element_of_an_output_that_was_not_written_is_wrong(dtype):
    for reduce_op, source in ((None, 1), ("sum", None), ("avg", None)):
        segment = pattern(dtype, reduce_op, 3).segment(source, 17, PERIOD + 5)
        assert segment.count_wrong(filled(segment)) == 0
        assert segment.count_wrong(filled(segment.poison())) == segment.count


@pytest.mark.parametrize("ranks", [3, 7, 24, 130])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_an_average_may_be_rounded_but_not_skipped_or_short_of_a_rank(dtype, ranks):
    data = pattern(dtype, "avg", ranks)
    average = data.segment(None, 0, len(data.reduced))
    terms = list(data.inputs * torch.tensor(1 / ranks, dtype=data.inputs.dtype))
    assert average.first_wrong(functools.reduce(torch.add, terms)) is None
    assert average.count_wrong(data.inputs.sum(0)) == average.count
    if ranks < 100:  # beyond that, one rank's share is below bfloat16's rounding
        assert average.count_wrong(functools.reduce(torch.add, terms[1:]))


def test_integers_are_compared_to_their_last_bit():
    segment = pattern("int64", "sum", 2).segment(None, 0, 10)
    assert segment.count_wrong(filled(segment) ^ 1) == 10


def test_any_byte_above_zero_is_true():
    segment = pattern("bool", "sum", 2).segment(None, 0, 100)
    assert segment.count_wrong((filled(segment).view(torch.uint8) * 2).view(torch.bool)) == 0


def test_a_wrong_element_is_found_anywhere_in_a_large_buffer():
    segment = pattern("float32", None, 2).segment(0, 9, 2_500_000)
    buffer = filled(segment)
    assert segment.first_wrong(buffer) is None
    assert segment.first_wrong(buffer.roll(1024)).startswith("element 0 is")
    right, buffer[2_400_001] = buffer[2_400_001].item(), float("nan")
    assert segment.first_wrong(buffer) == f"element 2400001 is nan, not {right}"


def test_moved_data_is_compared_bit_for_bit():
    segment = pattern("float32", None, 2).segment(0, 0, 100)
    assert segment.count_wrong(filled(segment) + 0.0)  # which changes -0.0 and signalling NaNs only
