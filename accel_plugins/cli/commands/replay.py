"""``accel-plugins replay``."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from accel_plugins.api.errors import SetupError
from accel_plugins.cli import options, outputs
from accel_plugins.launch import Ranks, resolve_target, values
from accel_plugins.launch.in_process import become_rank
from accel_plugins.launch.target import Placement
from accel_plugins.replay import results
from accel_plugins.replay.planning import ReplayPlan, assemble, make_plan
from accel_plugins.replay.reading import read_traces
from accel_plugins.support.units import parse_size

#: The most ranks that are started without ``--world-size``.
MAX_UNASKED_RANKS = 32


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@options.backend
@options.device
@options.world_size
@options.share_devices
@options.imports
@options.in_process
@click.option("--dry-run", is_flag=True, help="Only read the traces, check that they agree, and count.")
@click.option(
    "--blocking", is_flag=True, help="Wait after each collective. Sends and receives stay as traced."
)
@click.option("--num-replays", type=click.IntRange(min=1), default=1, help="Replay this many times.")
@click.option(
    "--max-unpacked",
    type=parse_size,
    metavar="SIZE",
    help="Refuse traces that unpack to more than this. Default: 400 times their size, from 256M up to 4G.",
)
@click.option(
    "--max-memory",
    type=parse_size,
    default="4G",
    show_default=True,
    metavar="SIZE",
    help="Refuse a replay whose ranks together need more buffers than this.",
)
@options.timeout(600, "How long one replay may take.")
@options.json_file
def replay(
    path: Path,
    backend: str | None,
    device: str | None,
    world_size: int | None,
    share_devices: bool,
    imports: Sequence[str],
    in_process: bool,
    dry_run: bool,
    blocking: bool,
    num_replays: int,
    max_unpacked: int | None,
    max_memory: int,
    timeout: float,
    json_file: Path | None,
) -> None:
    """Replay a job's communication from its traces, check the values and time the calls.

    PATH is a PyTorch Execution Trace or a profiler trace, or a folder or an archive with one for each rank.
    """
    if in_process:
        become_rank()
    placement = Placement.from_launcher()
    world_size = world_size or (placement.world_size if placement else None)
    reports = placement is None or placement.rank == 0

    def show(lines: Iterable[str]) -> None:
        if reports:
            click.echo("\n".join(lines))

    traces = read_traces(path, max_unpacked)
    names = [*(trace.file for trace in traces), *traces[0].passed_over]
    if json_file and any(_is_in(json_file, path, name) for name in names):
        raise SetupError(f"--json would overwrite the trace {json_file}. Name another file.")
    job = assemble(traces, world_size)
    plan = make_plan(job, blocking)
    if dry_run:
        report = results.describe_plan(plan)
        show(results.plan_lines(report))
    else:
        plan.require_memory_within(max_memory)
        if world_size is None:
            _require_few_ranks(plan)
        target = resolve_target(backend, device, plan.world_size, imports, share_devices=share_devices)
        with Ranks(target) as ranks:

            def call(function: str, *arguments: Any) -> list[Any]:
                return values(
                    ranks.call(f"accel_plugins.replay.player:{function}", *arguments, timeout=timeout)
                )

            if any(traced.tag for traced in job.calls()) and not all(call("has_tags")):
                job.drop_tags()
                plan = make_plan(job, blocking)
                plan.require_memory_within(max_memory)
            show(results.plan_lines(results.describe_plan(plan)))
            call("load", plan, max_memory)
            report = results.describe_run(plan, target, [call("play", seed) for seed in range(num_replays)])
            ranks.stop()
        show(results.run_lines(report))
    if reports:
        saved = outputs.save_text(json_file, lambda: json.dumps(report, indent=2) + "\n")
        sys.exit(1 if any(entry.get("wrong_calls") for entry in report["ranks"]) else 0 if saved else 2)


def _is_in(file: Path, path: Path, trace_name: str) -> bool:
    """Say whether ``file`` is a trace that was read from ``path``, or the archive around one."""
    trace = (path / trace_name if path.is_dir() else path).resolve()
    return file.resolve() in (trace, *trace.parents)


def _require_few_ranks(plan: ReplayPlan) -> None:
    if plan.world_size > MAX_UNASKED_RANKS:
        fewer = ", or a smaller number to mirror it on" * plan.mirrored
        raise SetupError(
            f"the job had {plan.world_size} ranks. To start them all here, pass --world-size "
            f"{plan.world_size}{fewer}. To use several hosts, run this command under torchrun."
        )
