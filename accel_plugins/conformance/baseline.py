"""An earlier report, against which no case may stop passing."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from accel_plugins.api.errors import SetupError
from accel_plugins.conformance.results import CaseResult, Run
from accel_plugins.launch import Target
from accel_plugins.support.selection import select

_NAMED_LOSSES = 10


class Baseline:
    """The cases that passed in an earlier JSON report."""

    def __init__(self, path: Path) -> None:
        self._path = path
        #: For each backend and device, the level of each case that passed.
        self.passed: dict[tuple[str, str], dict[str, str]] = {}
        try:
            report = json.loads(path.read_bytes())
            if report["format"] != 1:
                raise SetupError(f"{path} has format {report['format']!r}, and this release reads only 1.")
            for run in report["runs"]:
                passes = [case for case in run["cases"] if case["verdict"] == "pass"]
                levels = {str(case["id"]): case.get("level", "collectives") for case in passes}
                if levels:
                    self.passed[str(run["backend"]), str(run["device"])] = levels
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise SetupError(f"{path} is not a report from `accel-plugins test --json`: {error!r}") from error
        if not self.passed:
            raise SetupError(f"no case passed in {path}, so it can't serve as a baseline.")

    def absent_runs(self, targets: Sequence[Target], every_backend: bool) -> list[Run]:
        """Return a failed run for each backend that has vanished, if the user asked for every backend.

        :raises SetupError: If there would be nothing to compare.
        """
        tested = {(target.backend, target.device_type) for target in targets}
        absent = [key for key in self.passed if key not in tested]
        if every_backend:
            problem = f"It passed cases in {self._path}, and is not present now."
            return [
                Run(backend=name, device=device, world_size=0, problems=[problem]) for name, device in absent
            ]
        if len(absent) == len(self.passed):
            held = ", ".join(f"{backend} on {device}" for backend, device in absent)
            raise SetupError(f"{self._path} is a baseline for {held}, which this run doesn't test.")
        return []

    def losses(
        self, run: Run, results: Sequence[CaseResult], expression: str, levels: Sequence[str]
    ) -> Iterator[str]:
        """Describe the cases that passed, are selected now, and don't pass or no longer exist."""
        earlier = self.passed.get((run.backend, run.device), {})
        now = {result.id: result.verdict for result in results}
        wanted = select(expression, {*earlier, *now})
        lost = [
            f"{case_id} ({now.get(case_id, 'not run')})"
            for case_id, level in earlier.items()
            if case_id in wanted and level in levels and now.get(case_id) != "pass"
        ]
        if lost:
            more = f" and {len(lost) - _NAMED_LOSSES} more" if len(lost) > _NAMED_LOSSES else ""
            names = ", ".join(lost[:_NAMED_LOSSES])
            yield f"{len(lost)} case(s) passed in {self._path} and don't now: {names}{more}"
