"""Each case that a planted fault names is one of the default level's, so that level catches them all."""

import re

import pytest

from conformance.planted import FAULTS

BACKENDS = ["conformance.planted.backends"]


def test_there_are_enough_of_them():
    assert len({fault.plugin.name for fault in FAULTS}) >= 40


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.plugin.name)
def test_the_fault_is_caught_with_the_right_verdict(suite, fault):
    timeout = 1.5 if fault.verdict == "hang" else 90
    # These rest on a rank being late, which a busy machine can undo by stalling the other.
    repeat = 8 if re.search("late|dropped|in_flight", fault.case) else 1
    run = suite(
        fault.plugin.name,
        fault.case,
        fault.world_size,
        BACKENDS,
        timeout=timeout,
        repeat=repeat,
        exit_first=True,
    )
    fault.assert_caught(run)


@pytest.mark.parametrize("world_size", sorted({fault.world_size for fault in FAULTS}))
def test_the_same_cases_report_nothing_on_the_correct_backend(suite, world_size):
    cases = {fault.case for fault in FAULTS if fault.world_size == world_size}
    run = suite("shm", " or ".join(cases), world_size)
    assert {case.id: (case.verdict, case.message) for case in run.cases} == dict.fromkeys(cases, ("pass", ""))
    assert run.notes == run.problems == []
