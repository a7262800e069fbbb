"""The verdicts as JUnit XML, for a CI gate. Whatever fails the run is a failure or an error in it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from accel_plugins.conformance.outcome import FAILURES
from accel_plugins.conformance.results import Run

_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def to_junit(runs: Sequence[Run]) -> str:
    root = ElementTree.Element("testsuites")
    for run in runs:
        suite = ElementTree.SubElement(root, "testsuite", name=run.title, time=str(run.seconds))
        for case in run.cases:
            test = _test(suite, f"{run.backend}.{run.device}.{case.op}", case.id, case.seconds)
            if case.verdict != "pass":
                tag = (
                    "skipped"
                    if case.verdict not in FAILURES
                    else "failure"
                    if case.verdict == "wrong"
                    else "error"
                )
                note = ElementTree.SubElement(test, tag, type=case.verdict, message=case.message)
                note.text = "\n".join(filter(None, (case.detail, case.rerun)))
        all_skipped = "every selected case was skipped" * (run.counts["skipped"] == len(run.cases))
        for number, problem in enumerate(filter(None, (run.setup_error or all_skipped, *run.problems)), 1):
            test = _test(suite, f"{run.backend}.{run.device}", f"the run[{number}]", 0)
            ElementTree.SubElement(test, "error", message=problem)
        for name, path in (
            ("tests", "*"),
            ("failures", "*/failure"),
            ("errors", "*/error"),
            ("skipped", "*/skipped"),
        ):
            suite.set(name, str(len(suite.findall(path))))
    return _NOT_IN_XML.sub("?", ElementTree.tostring(root, "unicode")) + "\n"


def _test(suite: ElementTree.Element, group: str, name: str, seconds: float) -> ElementTree.Element:
    return ElementTree.SubElement(suite, "testcase", classname=group, name=name, time=f"{seconds:.3f}")
