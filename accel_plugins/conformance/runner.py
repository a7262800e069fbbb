"""One whole run of the suite on one target."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from accel_plugins.api.errors import SetupError
from accel_plugins.conformance.baseline import Baseline
from accel_plugins.conformance.case import LEVELS
from accel_plugins.conformance.evidence import missing_evidence
from accel_plugins.conformance.exploring import explore
from accel_plugins.conformance.outcome import FAILURES
from accel_plugins.conformance.plan import RankFacts, SuitePlan
from accel_plugins.conformance.results import CaseResult, FaultSighting, Run
from accel_plugins.conformance.session import DEFAULT_TIMEOUT, Session
from accel_plugins.conformance.shrinking import write_scripts
from accel_plugins.conformance.verdicts import judge
from accel_plugins.launch import RankFailure, Ranks
from accel_plugins.support.selection import require_some

INTERRUPTED = "interrupted by Ctrl-C or SIGTERM"
#: Told of each result, and of how many there will be if that is known.
Progress = Callable[[CaseResult, int | None], None]


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user asked of every target."""

    plan: SuitePlan = field(default_factory=SuitePlan)
    expression: str = ""
    timeout: float = DEFAULT_TIMEOUT
    repeat: int = 1
    exit_first: bool = False
    expect_devices: int | None = None
    baseline: Baseline | None = None
    scripts: Path | None = None
    #: Run random programs for so many seconds, in place of the cases.
    explore: float | None = None


def run_suite(ranks: Ranks, request: Request, progress: Progress | None = None) -> Run:
    """Run the selected cases. Ctrl-C ends the run early, and what it has so far is returned."""
    target, started = ranks.target, time.perf_counter()
    run = Run(
        backend=target.backend,
        device=target.device_type,
        world_size=target.world_size,
        seed=request.plan.seed,
    )
    try:
        _fill(run, Session(ranks, request.plan, request.timeout), request, progress)
    except RankFailure as failure:
        outcome = judge(failure.replies)
        run.cases.append(CaseResult(id="init_process_group[first]", op="init_process_group", **vars(outcome)))
    except SetupError as error:
        run.setup_error = str(error)
    except KeyboardInterrupt:
        run.setup_error = INTERRUPTED
    run.seconds = round(time.perf_counter() - started, 2)
    return run


def _fill(run: Run, session: Session, request: Request, progress: Progress | None) -> None:
    run.ranks, run.torch = session.rank_facts, session.rank_facts[0].versions["torch"]
    run.kind, run.evidence = session.backend.kind, session.backend.evidence
    run.supports_coalescing = session.backend.supports_coalescing
    run.notes += _differences(run.ranks)
    run.problems += _missing_devices(run, request.expect_devices)
    if request.explore is not None:
        for result in explore(session, request.explore, run.title, request.scripts or Path("found")):
            run.cases.append(result)
            if progress:
                progress(result, None)
            if request.exit_first and result.verdict in FAILURES:
                break
        run.problems += missing_evidence(run)
        return
    selected = require_some(request.expression, session.cases)
    attempts: dict[str, list[CaseResult]] = {case_id: [] for case_id in selected}
    try:
        for case_id in [*attempts] * request.repeat:
            attempts[case_id].append(result := session.run(case_id))
            if progress:
                progress(result, len(attempts) * request.repeat)
            if request.exit_first and result.verdict in FAILURES:
                break
        else:
            if request.baseline:
                run.problems += request.baseline.losses(
                    run, _merged(attempts), request.expression, request.plan.levels
                )
    finally:
        run.cases = _merged(attempts)
        run.known_faults, notes = review_known_faults(run.cases, session)
        run.notes += notes
    if session.lost_in:
        run.problems.append(
            f"The ranks were lost in {session.lost_in}, and --in-process never restarts them, so the run "
            f"ended there. To run the other cases, add -k 'not {session.lost_in}'."
        )
    run.problems += missing_evidence(run)
    if request.scripts is not None and not session.lost_in:
        write_scripts(run, session, request.scripts)


def _merged(attempts: dict[str, list[CaseResult]]) -> list[CaseResult]:
    return [_worst(results) for results in attempts.values() if results]


def _worst(results: Sequence[CaseResult]) -> CaseResult:
    if len(results) == 1:
        return results[0]
    ran = [result for result in results if result.verdict != "skipped"] or list(results)
    bad = [result for result in ran if result.verdict in (*FAILURES, "known", "device")]
    if not bad and len({result.verdict for result in ran}) > 1:
        bad = [replace(result, verdict="error") for result in ran if result.verdict == "unsupported"]
    if not bad:
        return ran[0]
    return replace(bad[0], message=f"{bad[0].message} (in {len(bad)} of {len(ran)} runs)")


def review_known_faults(
    results: Sequence[CaseResult], session: Session
) -> tuple[list[FaultSighting], list[str]]:
    """Return the known faults that were seen again, as a failure or a refusal, and notes on the others."""
    sightings, notes = [], []
    for fault, ids in zip(session.backend.known_faults, session.fault_cases, strict=True):
        covered = [case for case in results if case.id in ids]
        seen = [case for case in covered if case.verdict in ("known", "unsupported")]
        passed = sum(case.verdict == "pass" for case in covered)
        if seen:
            example = min(seen, key=lambda case: case.verdict != "known")
            sightings.append(FaultSighting(fault, len(seen), f"{example.id}: {example.message}"))
        elif len(session.rank_facts) == 1:
            continue  # most faults need a peer to show
        elif passed and len(covered) == len(ids):
            notes.append(f"A known fault now passes; remove it or narrow its versions: {fault.summary}")
        elif passed:
            notes.append(f"A known fault now passes in the {passed} of its cases that ran: {fault.summary}")
        elif not ids and session.plan.levels == LEVELS:
            notes.append(f"A known fault matches no case here: {fault.cases!r}")
    return sightings, notes


def _differences(ranks: Sequence[RankFacts]) -> Iterator[str]:
    tables = [
        {
            "device": rank.device_name,
            "number of devices": rank.visible_devices,
            **rank.versions,
            **rank.environment,
        }
        for rank in ranks
    ]
    for name in dict.fromkeys(name for table in tables for name in table):
        holders: dict[object, list[str]] = {}
        for rank, table in zip(ranks, tables, strict=True):
            holders.setdefault(table.get(name), []).append(str(rank.rank))
        if len(holders) > 1:
            parts = (f"{'unset' if v is None else v} on rank {', '.join(r)}" for v, r in holders.items())
            yield f"Ranks differ in {name}: {'; '.join(parts)}"


def _missing_devices(run: Run, expected: int | None) -> Iterator[str]:
    if expected is None:
        return
    if run.device == "cpu":
        yield f"No accelerator was tested, but --expect-devices is {expected}."
        return
    for host, count in {rank.host: rank.visible_devices for rank in run.ranks}.items():
        if count < expected:
            yield f"{host} has {count} {run.device} device(s), but --expect-devices is {expected}."
