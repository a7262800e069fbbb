"""The progress bar, and the report that follows it."""

from __future__ import annotations

import contextlib
import re
import textwrap
import time
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from accel_plugins.conformance import evidence, runner
from accel_plugins.conformance.grouping import failure_groups
from accel_plugins.conformance.outcome import FAILURES
from accel_plugins.conformance.report.matrix import COLUMNS, legend, matrix, summarize
from accel_plugins.conformance.results import CaseResult, Run

_STYLES = {
    **dict.fromkeys(("mixed", "derived", "host"), "green"),
    "pass": "green",
    "partial": "green",
    "short": "yellow",
    "known": "yellow",
    "device": "yellow",
    "failed": "bold red",
}
_CAUSES_SHOWN = {"failures": 25, "others": 8}
_DETAIL_LINES = 14
#: Without a terminal, progress is a line this often.
_LINE_SECONDS = 5.0
#: The matrix's symbols on a terminal that is not UTF-8.
_ASCII_SYMBOLS = str.maketrans("✓◈◆⌂◐○△✗·", "+%*h~o^X.")


@contextlib.contextmanager
def progress_bar(console: Console, title: str) -> Iterator[runner.Progress]:
    columns = [TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()]
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=None)
        done, failed, last_line = 0, list[str](), time.monotonic() + _LINE_SECONDS

        def advance(result: CaseResult, total: int | None) -> None:
            nonlocal done, last_line
            done += 1
            failed.extend([result.id] * (result.verdict in FAILURES))
            bar.update(
                task, total=total, advance=1, description=title + f" [red]{len(failed)} failed" * bool(failed)
            )
            if not console.is_terminal and time.monotonic() - last_line > _LINE_SECONDS:
                last_line, count = time.monotonic(), f"{done:,} of {total:,}" if total else f"{done:,}"
                console.out(
                    f"{title}: {count} done, {len(failed)} failed"
                    + "".join(f", last {each}" for each in failed[-1:])
                )

        yield advance


def show(console: Console, run: Run) -> None:
    symbols = _ASCII_SYMBOLS if console.options.ascii_only else {}

    def say(text: str = "", style: str = "") -> None:
        text = text.translate(symbols)
        # A backend wrote some of this text, so it is not read as markup, and loses its control characters.
        console.print(Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text), style), soft_wrap=True)

    size = f"{run.world_size} rank{'s' * (run.world_size != 1)}" if run.world_size else ""
    say(", ".join(filter(None, (run.title, size, run.torch and f"torch {run.torch}"))), "bold")
    if run.cases:
        say(evidence.summary(run), "bold")
    for line in _rank_lines(run):
        say(line, "dim")
    if run.cases:
        table = Text("\n").join([Text(), *_matrix_lines(run)])
        table.plain = table.plain.translate(symbols)
        console.print(table, soft_wrap=True)
    sections = [
        ("Known faults, seen again", "yellow", _known_fault_lines(run)),
        ("The device's, not the backend's", "yellow", _device_lines(run)),
        ("Refused, and not declared", "", _cause_lines(run.by_cause("unsupported"))),
        ("Skipped", "", _cause_lines(run.by_cause("skipped"))),
        ("When a rank fails", "", _account_lines(run)),
        ("Advice", "", _cause_lines(run.by_cause("pass"))),
        ("Notes", "yellow", iter(run.notes)),
        ("Much was not exercised", "red", evidence.gaps(run)),
        ("Failures", "red", _failure_lines(run)),
    ]
    for heading, style, lines in sections:
        if text := "\n".join(lines):
            say(f"\n{heading}", f"bold {style}")
            say(textwrap.indent(text, "  "))
    if run.setup_error:
        say(f"\nNot {'finished' if run.cases else 'run'}: {run.setup_error}", "bold red")
    if run.cases:
        say()
        show_totals(console, [run])
    say()


def show_totals(console: Console, runs: Sequence[Run]) -> None:
    for run in runs:
        cases = f"{len(run.cases):,} case{'s' * (len(run.cases) != 1)}"
        total = f"{cases} in {run.seconds:.1f} s: {summarize(run.counts)}"
        style = "bold red" if run.failed or run.setup_error or any(evidence.gaps(run)) else "bold green"
        console.print(Text(f"{run.title}: {total if run.cases else 'not run'}", style), soft_wrap=True)


def _matrix_lines(run: Run) -> Iterator[Text]:
    rows = matrix(run)
    indent = max(map(len, rows))
    yield Text(" ".join([" " * indent, *COLUMNS.values()]), "bold")
    for op, cells in rows.items():
        line = Text(op.ljust(indent))
        for heading, cell in zip(COLUMNS.values(), cells, strict=True):
            symbol, style = (cell.symbol, _STYLES.get(cell.state, "dim")) if cell else ("", "")
            line.append(f" {symbol:^{len(heading)}}", style)
        line.rstrip()
        yield line
    yield Text("  ".join(f"{symbol} {meaning}" for symbol, meaning in legend(run).values()), "dim")


def _account_lines(run: Run) -> Iterator[str]:
    for case in run.cases:
        if case.is_account:
            yield f"{'△' if case.falls_short else '✓'} {case.id}: {textwrap.shorten(case.message, 150)}"


def _rank_lines(run: Run) -> Iterator[str]:
    hosts: dict[str, list[str]] = {}
    for rank in run.ranks:
        hosts.setdefault(rank.host, []).append(f"{rank.rank} on {rank.device}")
    for host, places in hosts.items():
        first = next(rank for rank in run.ranks if rank.host == host)
        software = [f"{name} {version}" for name, version in first.versions.items() if name != "torch"]
        software += [f"{name}={value}" for name, value in first.environment.items() if value is not None]
        yield f"{host} ({first.device_name}): rank {', '.join(places)}; {', '.join(software)}"


def _known_fault_lines(run: Run) -> Iterator[str]:
    for sighting in run.known_faults:
        yield f"{sighting.seen:4} x {sighting.description}"


def _device_lines(run: Run) -> Iterator[str]:
    for first, *others in run.by_cause("device"):
        yield f"{1 + len(others):4} x {first.cause}, as in {first.id}"
        yield textwrap.indent("\n".join(first.detail.splitlines()[-_DETAIL_LINES:]), "       | ")


def _cause_lines(groups: Sequence[Sequence[CaseResult]]) -> Iterator[str]:
    shown = _CAUSES_SHOWN["others"]
    # Every cause of a skip is shown, since one may be that an operation was given up after hangs.
    for number, group in enumerate(groups):
        if number < shown or group[0].verdict == "skipped":
            yield f"{len(group):4} x {textwrap.shorten(group[0].summary, 130)}, as in {group[0].id}"
    if len(groups) > shown and groups[0][0].verdict != "skipped":
        yield f"and {len(groups) - shown} more causes; --html shows all"


def _failure_lines(run: Run) -> Iterator[str]:
    groups, shown = failure_groups(run, *FAILURES), _CAUSES_SHOWN["failures"]
    for group in groups[:shown]:
        case, others = group.cases[0], len(group.cases) - 1
        heading = f"{group.description}, as in {case.id}" if group.description else case.id
        yield f"{case.verdict}: {heading}" + f" and {others} more like it" * bool(others)
        lines = case.detail.splitlines()
        excerpt = lines[:_DETAIL_LINES] if case.verdict in ("hang", "crash") else lines[-_DETAIL_LINES // 2 :]
        script = [f"Smallest form: {case.script}"] * bool(case.script)
        yield textwrap.indent(
            "\n".join([case.message, *(f"| {line}" for line in excerpt), case.rerun, *script]), "    "
        )
    if len(groups) > shown:
        yield f"and {len(groups) - shown} more causes; --html shows all"
    yield from run.problems
