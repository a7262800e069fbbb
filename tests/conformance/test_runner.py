import json
import runpy

import pytest

from accel_plugins import SetupError
from accel_plugins.conformance.baseline import Baseline
from accel_plugins.conformance.plan import SuitePlan
from accel_plugins.conformance.report import observed
from accel_plugins.conformance.results import exit_status, to_json

STAND_INS = ["conformance.stand_ins"]
WITH_OWN_CASES = SuitePlan(modules=("conformance.stand_ins",))
INT16 = "all_reduce[int16-sum-n37]"
FLOAT = "all_reduce[float32-sum-n37]"


def verdicts(run):
    return {case.id: case.verdict for case in run.cases}


def test_a_crash_costs_one_case_and_the_third_gives_up_the_operation(suite):
    run = suite("gloo", "dying or sound", plan=WITH_OWN_CASES)
    assert list(verdicts(run).values()) == ["crash"] * 3 + ["skipped"] * 2 + ["pass"]
    crash = run.cases[0]
    assert crash.message == "rank 1 was killed by SIGSEGV"
    assert "the firmware says no" in crash.detail
    assert "in _die" in crash.detail
    assert crash.rerun.endswith("--cases conformance.stand_ins --timeout 90 -k 'dying[number0]'")
    assert "dying hung or crashed 3 times" in run.cases[3].message


def test_a_hang_names_the_rank_and_keeps_its_stack(suite):
    (hang,) = suite("gloo", "stuck", plan=WITH_OWN_CASES, timeout=3).cases
    assert (hang.verdict, hang.message[:21]) == ("hang", "rank 1 gave no answer")
    assert "in _stick" in hang.detail


def test_repeating_finds_a_flaky_fault(suite):
    (case,) = suite("gloo", "flaky", plan=WITH_OWN_CASES, repeat=4).cases
    assert (case.verdict, case.message) == ("wrong", "rank 0: a bit flipped (in 1 of 4 runs)")


def test_what_is_declared_must_work(suite):
    run = suite("boastful", f"{INT16} or {FLOAT} or supports_coalescing", imports=STAND_INS)
    assert verdicts(run) == {INT16: "error", FLOAT: "pass", "batch_isend_irecv[supports_coalescing]": "wrong"}


def test_what_is_not_declared_may_be_refused_or_right_but_never_wrong(suite):
    known, unknown = "reduce[bool-sum-n37-root0]", "all_reduce[bool-sum-n37]"
    fixed = "all_reduce[float32-sum-n1]"
    run = suite("modest", f"{INT16} or {fixed} or {known} or {unknown}", imports=STAND_INS)
    assert verdicts(run) == {INT16: "unsupported", fixed: "pass", known: "known", unknown: "wrong"}
    assert [sighting.fault.summary for sighting in run.known_faults] == ["Still there."]
    assert run.notes == [
        "Ranks differ in LOCAL_RANK: 0 on rank 0; 1 on rank 1",
        "A known fault now passes; remove it or narrow its versions: Long since fixed.",
    ]


def test_a_backend_that_cannot_start_has_failed(suite):
    run = suite("stillborn", "", imports=STAND_INS)
    assert verdicts(run) == {"init_process_group[first]": "error"}
    assert "ZeroDivisionError" in run.cases[0].message


def test_a_backend_with_no_plugin_gets_its_capabilities_written(suite, tmp_path):
    expression = (
        "(all_reduce and n37) or (all_gather and n5x3) or (all_gather and n37) or (send and n37) or tags"
    )
    run = suite("unplugged", expression, imports=STAND_INS)
    (tmp_path / "observed.py").write_text(observed.to_python(run))
    capabilities = runpy.run_path(tmp_path / "observed.py")["capabilities"]
    assert capabilities.find("all_reduce", "int64", "bxor")
    assert capabilities.find("transfer", "int16")
    assert not capabilities.find("all_reduce", "int16")
    assert not capabilities.find("all_reduce", "bool", "sum")
    assert capabilities.refuses == ("uneven_all_gather",)
    assert (capabilities.tags, capabilities.supports_coalescing) == (True, False)


def test_a_case_that_passed_in_the_baseline_must_still_pass(suite, tmp_path):
    passes = [{"id": case_id, "verdict": "pass"} for case_id in (INT16, FLOAT, "gone[n37]", "other[n1]")]
    report = {"format": 1, "runs": [{"backend": "gloo", "device": "cpu", "cases": passes}]}
    (path := tmp_path / "before.json").write_text(json.dumps(report))
    run = suite("gloo", f"{INT16} or {FLOAT} or gone", baseline=Baseline(path))
    assert run.problems == [
        f"2 case(s) passed in {path} and don't now: {INT16} (unsupported), gone[n37] (not run)"
    ]
    assert exit_status([run]) == 1

    path.write_text(to_json([run]))
    assert exit_status([suite("gloo", f"{INT16} or {FLOAT}", baseline=Baseline(path))]) == 0


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "is not a report"),
        (b"\xff\xfe\x00", "is not a report"),
        (b"[1]", "is not a report"),
        (b'{"format": 2, "runs": []}', "has format 2"),
        (b'{"format": 1, "runs": [{"cases": "abc"}]}', "is not a report"),
        (b'{"format": 1, "runs": []}', "no case passed"),
    ],
)
def test_a_damaged_baseline_is_refused(tmp_path, content, expected):
    (path := tmp_path / "before.json").write_bytes(content)
    with pytest.raises(SetupError, match=expected):
        Baseline(path)


def test_a_run_of_no_case_is_never_a_success(suite):
    assert exit_status([suite("gloo", "no_such_case")]) == 2
    assert exit_status([suite("gloo", "split_group")]) == 2


def test_stock_gloo_shows_its_known_faults_and_no_other(suite):
    known = [
        "all_reduce[float32-sum-n2x3x4x5-strided]",
        "broadcast[float32-n2x3x4x5-root0-mixed]",
        "all_reduce[bool-sum-n37]",
        "reduce_scatter_tensor[float32-sum-scalar]",
    ]
    refused = [
        INT16,
        "all_reduce[float8_e4m3fn-sum-n37]",
        "all_gather_into_tensor[float32-n5x3-stacked]",
        "all_to_all[float32-n5x3-uneven]",
        "batch_isend_irecv[float32-n5x3-self_send]",
    ]
    run = suite("gloo", " or ".join([*known, *refused, FLOAT]))
    expected = {**dict.fromkeys(known, "known"), **dict.fromkeys(refused, "unsupported"), FLOAT: "pass"}
    assert verdicts(run) == expected
    assert len(run.known_faults) >= len(known + refused)
    assert exit_status([run]) == 0
