"""Runs in the process that holds one file's tests. Each test starts its own ranks from there."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accel_plugins.api.errors import SetupError
from accel_plugins.conformance.outcome import Outcome
from accel_plugins.launch import Target
from accel_plugins.torch_tests.steering import Steering

_tests: dict[str, unittest.TestCase] = {}


def load(target: Target, evidence: Path, path: Path | None) -> list[str]:
    """Return the names of a file's tests, or of those in torch's wheel."""
    if importlib.util.find_spec("expecttest") is None:
        raise SetupError("torch's test classes need expecttest. Install it with `pip install expecttest`.")
    Steering(target, evidence).install()
    name = f"{__package__}.in_wheel" if path is None else _make_importable(path)
    for test in _flatten(unittest.TestLoader().loadTestsFromModule(importlib.import_module(name))):
        if type(test).__module__ == name or type(test).__name__ in vars(sys.modules[name]):
            _tests[".".join(test.id().split(".")[-2:])] = test
    return list(_tests)


def run(name: str) -> Outcome:
    """A failure has only its ``detail``."""
    result = unittest.TestResult()
    unittest.TestSuite([_tests.pop(name)]).run(result)
    if problems := [text for _, text in (*result.errors, *result.failures)]:
        return Outcome("error", detail=problems[0])
    if result.skipped or result.expectedFailures or result.unexpectedSuccesses:
        reason = result.skipped[0][1] if result.skipped else "the test is marked as an expected failure"
        return Outcome("skipped", reason, reason)
    return Outcome("pass")


def _make_importable(path: Path) -> str:
    """As pytest does: from the first folder above it that is no package."""
    parts, folder = [path.stem], path.resolve().parent
    while (folder / "__init__.py").exists():
        parts, folder = [folder.name, *parts], folder.parent
    sys.path[:0] = str(folder), str(path.resolve().parent)  # upstream runs each file as a script
    return ".".join(parts)


def _flatten(suite: Any) -> Iterator[unittest.TestCase]:
    for each in suite:
        yield from _flatten(each) if isinstance(each, unittest.TestSuite) else [each]
