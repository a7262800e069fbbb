import pytest

from accel_plugins import SetupError
from accel_plugins.support.selection import select

IDS = ["all_reduce[int8-n1]", "all_reduce[uint8-n17]", "reduce[int8-n1]", "fsdp2[train]"]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("", [0, 1, 2, 3]),
        ("int8", [0, 2]),
        ("reduce[int8-n1]", [2]),
        ("ALL_REDUCE and not (n1 or train)", [1]),
        ("fsdp", [3]),
        ("nothing", []),
    ],
)
def test_whole_words_win_over_parts(expression, expected):
    assert select(expression, IDS) == {IDS[index] for index in expected}


def test_a_known_fault_never_matches_part_of_a_word():
    assert select("fsdp", IDS, partial_words=False) == set()


@pytest.mark.parametrize("expression", ["int8 n1", "int8 and", "(int8", "int8)(n1", "()", "not", "(" * 500])
def test_a_malformed_expression_is_refused(expression):
    with pytest.raises(SetupError, match="is not a -k expression"):
        select(expression, IDS)
