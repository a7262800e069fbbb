"""A run passes only on evidence, and an exception is a refusal only if it is a clean one."""

import io

import pytest
from rich.console import Console

from accel_plugins.conformance.report import html, markdown, terminal
from accel_plugins.conformance.results import CaseResult, Run, exit_status

INT32 = "all_reduce[int32-sum-n37]"


@pytest.mark.parametrize(
    ("backend", "case_id", "cause"),
    [
        ("dead", INT32, "no call works"),
        ("dead", "new_group[before_any_call]", "no call works"),
        ("two_faced", INT32, "not refused alike"),
        ("one_sided", "all_reduce[float32-sum-n0]", "not refused alike"),
        ("sulking", INT32, "left the group unusable"),
    ],
)
def test_an_exception_that_is_no_clean_refusal_is_an_error(suite, backend, case_id, cause):
    run = suite(backend, case_id, imports=["conformance.refusing"])
    (case,) = run.cases
    assert (case.verdict, cause in case.cause, exit_status([run])) == ("error", True, 1)


def test_refusals_barriers_and_empty_calls_do_not_make_a_pass(suite):
    hollow = "barrier[late_rank0] or all_reduce[float32-sum-n0] or all_reduce[float32-sum-n31-ranks1]"
    run = suite("gloo", f"all_reduce[int16-sum-n37] or {hollow}")
    assert run.counts == {"pass": 3, "unsupported": 1}
    assert (exit_status([run]), run.problems[0][:27]) == (1, "Nothing of substance passed")
    assert exit_status([suite("gloo", hollow)]) == 0


def test_every_report_leads_with_what_was_exercised_and_shows_a_mass_of_skips():
    cases = [
        CaseResult(
            id=f"send[{number}]", op="send", verdict="skipped" if number else "pass", cause="no room" * number
        )
        for number in (0, 1, 1, 1)
    ]
    run = Run(backend="mine", device="cpu", world_size=2, cases=cases)
    console = Console(file=io.StringIO())
    terminal.show(console, run)
    for text in (console.file.getvalue(), html.to_html([run]), markdown.to_markdown([run])):
        assert text.index("the 1 case that moves data and can run here passed") < text.index("all pass")
        assert "3 of 4 cases were skipped. The commonest reason: no room" in text
