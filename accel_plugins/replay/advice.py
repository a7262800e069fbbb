"""How to get a better trace, given how this one was made. It never names a step that was already taken."""

from __future__ import annotations

from accel_plugins.replay.calls import RankTrace

_USE_THE_SDK = "Record the job with every group on an SDK backend, such as relay."


def for_detail(trace: RankTrace) -> str:
    """Name the next kind of recording that keeps more than this one."""
    if trace.is_execution_trace:
        return _USE_THE_SDK
    if trace.passed_over:
        return (
            "The Execution Traces beside it would keep that, but hold no calls: let them span the same step."
        )
    return "Record with an ExecutionTraceObserver, which keeps more than the profiler."


def for_sizes(trace: RankTrace) -> str:
    return "Profile with record_shapes=True." if _lacks_shapes(trace) else for_detail(trace)


def for_groups(trace: RankTrace) -> str:
    # Without shapes the profiler drops an SDK backend's records too, so the job may have run on one.
    return for_sizes(trace) if _lacks_shapes(trace) else _USE_THE_SDK


def for_calls(traces: list[RankTrace]) -> str:
    """Say why none of these traces has a call, and what to do."""
    if bare := [trace for trace in traces if trace.has_bare_records]:
        return f"Its records of calls have no arguments. {for_sizes(bare[0])}"
    if not any(trace.is_execution_trace or trace.has_cpu_operators for trace in traces):
        return "It has no CPU operators. Profile a step with ProfilerActivity.CPU among the activities."
    return (
        "No call of torch.distributed was made while it was recorded. Trace a step that makes one, outside "
        "any CUDA graph."
    )


def _lacks_shapes(trace: RankTrace) -> bool:
    return not (trace.is_execution_trace or trace.has_shapes)
