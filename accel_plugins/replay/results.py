"""What a replay measured, as JSON and as tables."""

from __future__ import annotations

import heapq
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from accel_plugins.replay.calls import P2P, TracedCall, abridged
from accel_plugins.replay.planning import ReplayPlan
from accel_plugins.replay.planning.steps import Launch
from accel_plugins.support.units import format_size

if TYPE_CHECKING:
    from accel_plugins.launch import Target

_MOST_ROWS = 40
_MOST_FAULTS = 5
_MESSAGES = (*P2P, "batch_isend_irecv")


class Kind(NamedTuple):
    """The launches whose times are pooled."""

    op: str
    group_size: int
    bytes: int
    blocking: bool

    @property
    def bus_factor(self) -> float:
        """The ratio of bus bandwidth to algorithm bandwidth, as nccl-tests defines it."""
        if self.op in (*_MESSAGES, "broadcast", "reduce"):
            return 1.0
        return (2 if self.op.startswith("all_reduce") else 1) * (self.group_size - 1) / self.group_size


@dataclass
class Outcome:
    """One rank's result of one replay."""

    seconds: float = 0.0
    times: dict[Kind, list[float]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    wrong_calls: int = 0
    faults: list[str] = field(default_factory=list)

    def add_time(self, launch: Launch, seconds: float) -> None:
        first = launch.calls[0]
        op = first.op if len(launch.calls) == 1 else "batch_isend_irecv"
        size = sum(call.message_bytes for call in launch.calls)
        self.times.setdefault(Kind(op, len(first.group.members), size, launch.blocking), []).append(seconds)

    def add_check(self, call: TracedCall, problem: str | None) -> None:
        self.counts[call.op] += 1
        self.wrong_calls += problem is not None
        if problem and len(self.faults) < _MOST_FAULTS:
            self.faults.append(f"{call} on {call.group}: {problem}")


def describe_plan(plan: ReplayPlan) -> dict[str, Any]:
    """Return the report of a dry run."""
    return {
        "format": 1,
        "world_size": plan.world_size,
        "traces": plan.traces,
        "mirrored": plan.mirrored,
        "left_out": plan.left_out,
        "assumptions": plan.assumptions,
        "memory_bytes": plan.memory,
        "ranks": [{"rank": rank, "ops": plan.program(rank).counts} for rank in range(plan.world_size)],
    }


def describe_run(plan: ReplayPlan, target: Target, replays: list[list[Outcome]]) -> dict[str, Any]:
    """Return the report of a run, given each replay's outcomes in rank order."""
    pooled: dict[Kind, list[float]] = defaultdict(list)
    for outcome in (outcome for outcomes in replays for outcome in outcomes):
        for kind, seconds in outcome.times.items():
            pooled[kind] += seconds
    ranks = [
        {
            "rank": rank,
            "ops": dict(outcomes[-1].counts),
            "wrong_calls": sum(outcome.wrong_calls for outcome in outcomes),
            "faults": [fault for outcome in outcomes for fault in outcome.faults][:_MOST_FAULTS],
        }
        for rank, outcomes in enumerate(zip(*replays, strict=True))
    ]
    return describe_plan(plan) | {
        "backend": target.backend,
        "device": target.device_type,
        "ranks": ranks,
        "replay_seconds": [max(outcome.seconds for outcome in outcomes) for outcomes in replays],
        "timings": [_timing(kind, seconds) for kind, seconds in sorted(pooled.items())],
    }


def _timing(kind: Kind, seconds: list[float]) -> dict[str, Any]:
    median = statistics.median(seconds)
    algbw = kind.bytes / median / 1e9
    return kind._asdict() | {
        "samples": len(seconds),
        "median_seconds": median,
        "max_seconds": max(seconds),
        "algbw_gbps": algbw,
        "busbw_gbps": algbw * kind.bus_factor,
    }


def plan_lines(report: dict[str, Any]) -> Iterator[str]:
    memory = format_size(report["memory_bytes"])
    yield f"{len(report['traces'])} trace(s) for {report['world_size']} rank(s), with {memory} of buffers"
    ranks_by_counts = defaultdict(list)
    for entry in report["ranks"]:
        counts = ", ".join(f"{count} {op}" for op, count in sorted(entry["ops"].items()))
        ranks_by_counts[counts].append(entry["rank"])
    for counts, ranks in ranks_by_counts.items():
        yield f"  rank{'s' * (len(ranks) > 1)} {abridged(ranks)}: {counts or 'no calls'}"
    yield from (f"Assumed: {assumption}" for assumption in report["assumptions"])


def run_lines(report: dict[str, Any]) -> Iterator[str]:
    yield from _table(report["timings"])
    seconds = report["replay_seconds"]
    median = f"{statistics.median(seconds) * 1e3:,.2f} ms"
    yield f"{len(seconds)} replay(s) on {report['backend']} ({report['device']}): median {median}"
    for entry in report["ranks"]:
        yield from (f"WRONG on rank {entry['rank']}: {fault}" for fault in entry["faults"])
    wrong_calls = sum(entry["wrong_calls"] for entry in report["ranks"])
    yield f"{wrong_calls} call(s) left wrong values." if wrong_calls else "All values were right."


def _table(timings: list[dict[str, Any]]) -> Iterator[str]:
    longest = heapq.nlargest(_MOST_ROWS, timings, key=lambda row: row["samples"] * row["median_seconds"])
    shown = [row for row in timings if row in longest]
    width = max(len(row["op"]) for row in shown) + 1
    layout = f"{{:<{max(width, 9)}}} {{:>5}} {{:>10}} {{:>7}} {{:>10}} {{:>10}} {{:>10}}"
    yield "\n" + layout.format(
        "operation", "ranks", "size", "samples", "median us", "algbw GB/s", "busbw GB/s"
    )
    for row in shown:
        yield layout.format(
            row["op"] + ("" if row["blocking"] else "*"),
            row["group_size"],
            format_size(row["bytes"]),
            row["samples"],
            f"{row['median_seconds'] * 1e6:,.0f}",
            f"{row['algbw_gbps']:.3f}",
            f"{row['busbw_gbps']:.3f}",
        )
    if len(shown) < len(timings):
        yield f"These took longest, of the {len(timings)} rows that a JSON report has."
    if asynchronous := {row["op"] for row in shown if not row["blocking"]}:
        # --blocking doesn't change sends and receives.
        fix = " --blocking times each collective alone." if asynchronous - set(_MESSAGES) else ""
        yield f"* Asynchronous: timed from its start to its wait, beside other calls.{fix}"
    yield ""
