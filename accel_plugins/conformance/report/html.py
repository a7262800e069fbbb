"""One page that needs no other file and runs no script."""

from __future__ import annotations

from collections.abc import Sequence

import jinja2

from accel_plugins.conformance import evidence
from accel_plugins.conformance.grouping import failure_groups
from accel_plugins.conformance.outcome import FAILURES
from accel_plugins.conformance.report import matrix
from accel_plugins.conformance.results import Run


def to_html(runs: Sequence[Run]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.jinja").render(
        runs=runs, matrix=matrix, evidence=evidence, failure_groups=failure_groups, FAILURES=FAILURES
    )
