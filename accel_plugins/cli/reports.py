"""What the commands that judge a backend have in common: their choice of cases, and their reports."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import click

from accel_plugins.api.errors import SetupError
from accel_plugins.cli import options, outputs
from accel_plugins.conformance.report import html, junit, markdown, observed
from accel_plugins.conformance.results import Run, exit_status, to_json
from accel_plugins.conformance.runner import INTERRUPTED

_RENDERERS: dict[str, Callable[[Sequence[Run]], str]] = {
    "json_file": to_json,
    "html_file": html.to_html,
    "markdown_file": markdown.to_markdown,
    "junit_file": junit.to_junit,
    "capabilities_file": lambda runs: observed.to_python(runs[0]),
}
_OPTIONS = (
    click.option(
        "-k", "expression", default="", metavar="EXPR", help="Select cases: 'all_reduce and not int8'."
    ),
    click.option("-x", "--exitfirst", "exit_first", is_flag=True, help="Stop at the first failure."),
    click.option(
        "--list", "list_only", is_flag=True, help="Print the selected cases instead of running them."
    ),
    click.option(
        "--baseline",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="Fail if a case passed in this JSON report and doesn't now.",
    ),
    options.json_file,
    click.option("--html", "html_file", type=outputs.OutputFile(), help="Write the report as one page."),
    click.option("--markdown", "markdown_file", type=outputs.OutputFile(), help="Write the support matrix."),
    click.option("--junit", "junit_file", type=outputs.OutputFile(), help="Write the verdicts as JUnit XML."),
)
_signals: list[int] = []


def shared_options(command: Any) -> Any:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Take SIGTERM for Ctrl-C. `timeout` sends it twice, and the second must not spoil the reports."""

    def interrupt(number: int, frame: object) -> None:
        _signals.append(number)
        if len(_signals) == 1:
            raise KeyboardInterrupt

    _signals.clear()
    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def finish(runs: Sequence[Run], files: Mapping[str, Path | None]) -> NoReturn:
    """Write the reports, and exit with the runs' status."""
    # A run that never began must not replace an earlier report.
    wanted = files if any(run.cases for run in runs) else {}
    saved = [outputs.save_text(path, partial(_RENDERERS[kind], runs)) for kind, path in wanted.items()]
    if runs[-1].setup_error == INTERRUPTED:
        sys.exit(128 + (_signals[0] if _signals else signal.SIGINT))
    if exit_status(runs) == 2:
        reasons = [f"{run.title}: {run.setup_error}" for run in runs if run.setup_error]
        raise SetupError("\n".join(reasons) or "every selected case was skipped.")
    sys.exit(exit_status(runs) or (0 if all(saved) else 2))
