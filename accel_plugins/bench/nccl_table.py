"""Prints results in the very layout of nccl-tests, for scripts that parse it."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from accel_plugins.bench.plan import IN_PLACE_ONLY, NCCL_TESTS_DTYPES, Repeats
from accel_plugins.bench.results import Report, Result

_PROGRAMS = {"all_to_all": "alltoall", "batch_isend_irecv": "sendrecv"}
_TYPE_NAMES = {dtype: name for name, dtype in NCCL_TESTS_DTYPES.items()}
_WIDTHS = (12, 12, 8, 6, 6, *(7, 6, 6, 6) * 2)
_NAMES = ("size", "count", "type", "redop", "root", *("time", "algbw", "busbw", "#wrong") * 2)
_UNITS = ("(B)", "(elements)", "", "", "", *("(us)", "(GB/s)", "(GB/s)", "") * 2)


def lines(
    report: Report, cells: Iterable[Sequence[Result]], backends: Sequence[str], repeats: Repeats
) -> Iterator[str]:
    """Format the results as they arrive. Each collective has its own table and average."""
    (backend,), hosts = backends, len(set(report.hosts))
    yield f"# {report.world_size} {backend} rank(s) on {report.device}, {hosts} host(s), torch {report.torch}"
    yield (
        f"# warmup iters: {repeats.warmup} iters: {repeats.iterations} "
        f"agg iters: {repeats.calls_per_iteration} validation: {repeats.checks}"
    )
    results = itertools.chain.from_iterable(cells)
    for collective, its_results in itertools.groupby(results, lambda result: result.cell.collective):
        program = f"{_PROGRAMS.get(collective, collective)}_perf"
        yield f"#\n# Collective test starting: {program}"
        if collective in IN_PLACE_ONLY:
            yield f"# torch's {collective} is always in place, so out of place it includes a copy"
        yield f"#\n#{'out-of-place':>74}{'in-place':>31}"
        yield from (f"#{_line(heading)[1:]}" for heading in (_NAMES, _UNITS))
        yield from map(_row, _paired(its_results))
        yield from _footer([result for result in report.results if result.cell.collective == collective])
        yield f"#\n# Collective test concluded: {program}"


def _paired(results: Iterable[Result]) -> Iterator[list[Result]]:
    """Yield each row's results. After a failure, later rows have only one of the two."""
    row: list[Result] = []
    for result in results:
        if row and result.cell != replace(row[0].cell, in_place=True):
            yield row
            row = []
        row.append(result)
        if result.cell.in_place:
            yield row
            row = []
    if row:
        yield row


def _row(results: Sequence[Result]) -> str:
    cell = results[0].cell
    root = -1 if cell.root is None else cell.root
    fields: list[object] = [cell.size, cell.count, _TYPE_NAMES[cell.dtype], cell.reduce_op or "none", root]
    timed = {result.cell.in_place: result for result in results if not result.error}
    for result in map(timed.get, (False, True)):
        if result is None:
            fields += ["failed", "-", "-", "-"]
        else:
            fields += [_figure(result.time_us, 7), _figure(result.algbw, 6), _figure(result.busbw, 6)]
            fields.append("N/A" if result.wrong is None else result.wrong)
    return _line(fields) if len(timed) == 2 else f"#{_line(fields)[1:]}"


def _footer(results: Sequence[Result]) -> Iterator[str]:
    errors = sum(bool(result.wrong or result.error) for result in results)
    yield f"# Out of bounds values : {errors} {'FAILED' if errors else 'OK'}"
    if bandwidths := [result.busbw for result in results if not result.error]:
        yield f"# Avg bus bandwidth    : {statistics.mean(bandwidths):g}"


def _figure(value: float, width: int) -> str:
    """Give as many decimals as fit, up to two."""
    texts = [f"{value:.{decimals}f}" for decimals in (2, 1, 0)]
    return next((text for text in texts if len(text) <= width), f"{value:.1e}")


def _line(fields: Sequence[object]) -> str:
    return "  ".join(f"{field:>{width}}" for field, width in zip(fields, _WIDTHS, strict=True)).rstrip()
