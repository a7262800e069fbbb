"""Reads Execution Traces and profiler traces into one ``RankTrace`` a file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

from accel_plugins.replay import advice
from accel_plugins.replay.calls import MissingDetail, RankTrace, TraceError
from accel_plugins.replay.reading import execution_trace, nccl_annotations, profiler_trace
from accel_plugins.replay.reading.files import Unpacked, unpack
from accel_plugins.replay.reading.json_stream import JsonStream
from accel_plugins.replay.reading.layers import Layer, TraceRecord, group_name, one_event_per_call
from accel_plugins.replay.reading.records import PARAM_COMMS

_NAMED_FILES = 3
#: What is raised when a value in a well-formed JSON file isn't of the shape that its place calls for.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)


def read_traces(path: Path, max_unpacked: int | None = None) -> list[RankTrace]:
    """Read each trace in a file, a folder or an archive. Where it has both kinds, use Execution Traces."""
    read = [(file.name, _read_file(file)) for file in unpack(path, max_unpacked)]
    found = [trace for _, trace in read if trace]
    if not found:
        raise TraceError(f"{path} holds no Execution Trace and no profiler trace. {_contents(read)}")
    if not any(trace.calls for trace in found):
        raise TraceError(f"{path} holds no usable communication. {advice.for_calls(found)}")
    use_execution_traces = any(trace.is_execution_trace and trace.calls for trace in found)
    traces = [trace for trace in found if trace.is_execution_trace == use_execution_traces]
    passed_over = [trace.file for trace in found if trace.is_execution_trace != use_execution_traces]
    if passed_over and use_execution_traces:
        traces[0].notes.add("The profiler traces were passed over for the Execution Traces beside them.")
    for trace in traces:
        trace.passed_over = passed_over
        _require_sizes(trace)
    return traces


def _contents(read: list[tuple[str, RankTrace | None]]) -> str:
    """Say what was found instead. The user may well have recorded traces, and converted or hidden them."""
    if not read:
        return "It has no files, or only hidden ones, which are not read."
    names = ", ".join(name for name, _ in read[:_NAMED_FILES]) + ", ..." * (len(read) > _NAMED_FILES)
    return (
        "A trace is a JSON object with a list of `nodes` or `traceEvents`, and none of these is one: "
        f"{names}. Unpack anything other than gzip, bzip2, xz, tar or an outermost zip."
    )


def _read_file(file: Unpacked) -> RankTrace | None:
    """Return the file's trace, or ``None`` if it is some other kind of file."""
    stream = JsonStream(file.stream, file.name)
    trace = RankTrace(file=file.name)
    records = None
    schema = None
    first = stream.peek()
    if first not in ("{", "[") and ".json" in PurePath(file.name).name:
        problem = f"is not JSON: it starts with {first!r}" if first else "is empty"
        raise TraceError(
            f"{file.name} {problem}. Copy or record it again, or move it away if it is no trace."
        )
    if first != "{":
        return None
    for key in stream.keys():  # noqa: SIM118 (not a dict)
        if key == "nodes" and stream.peek() == "[":
            trace.is_execution_trace = True
            records = _read_records(
                stream, trace, execution_trace.NAMES_OF_INTEREST, execution_trace.read_node
            )
        elif key == "traceEvents" and stream.peek() == "[":
            records = _read_records(
                stream, trace, profiler_trace.NAMES_OF_INTEREST, profiler_trace.read_event
            )
            records = nccl_annotations.absorb(records)
        elif key == "distributedInfo":
            with _blaming(trace, "its distributedInfo"):
                profiler_trace.read_distributed_info(stream.value(), trace)
        elif key == "record_shapes":
            trace.has_shapes |= stream.value() == 1
        elif key == "schema":
            schema = stream.value()
        else:
            stream.value()
    if records is None:
        return None
    stream.expect_end()
    if trace.is_execution_trace:
        execution_trace.check_schema(schema, trace)
    trace.events = one_event_per_call(records)
    return trace


def _read_records(
    stream: JsonStream,
    trace: RankTrace,
    names: tuple[str, ...],
    read: Callable[[dict[str, Any], RankTrace], TraceRecord | None],
) -> list[TraceRecord]:
    records: list[TraceRecord] = []
    shortened: dict[object, tuple[str, MissingDetail]] = {}
    for number, item in enumerate(stream.items(), 1):
        if not isinstance(item, dict):
            continue
        if not trace.is_execution_trace:
            profiler_trace.note_settings(item, trace)
        if isinstance(name := item.get("name"), str) and name.startswith(names):
            with _blaming(trace, part := f"record {number} ({name[:60]})"):
                try:
                    records += filter(None, [read(item, trace)])
                except MissingDetail as error:
                    if name != PARAM_COMMS or trace.is_execution_trace:
                        raise
                    shortened.setdefault(item["args"].get("Process Group Name"), (part, error))
    # An SDK backend writes NCCL's record too, but its own says more.
    ours = {group_name(record) for record in records if record.layer is Layer.SDK}
    for group, (part, detail) in shortened.items():
        with _blaming(trace, part):
            if group not in ours:
                raise detail
    return [each for each in records if each.layer is not Layer.NATIVE or group_name(each) not in ours]


@contextmanager
def _blaming(trace: RankTrace, part: str) -> Iterator[None]:
    try:
        yield
    except MissingDetail as error:
        raise TraceError(f"{trace.file}, {part}: {error} {advice.for_detail(trace)}") from None
    except TraceError as error:
        raise TraceError(f"{trace.file}, {part}: {error}") from None
    except _MALFORMED as error:
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise TraceError(f"{trace.file}: {part} is damaged ({cause}). Copy or record it again.") from error


def _require_sizes(trace: RankTrace) -> None:
    calls = trace.calls
    if bare := [call for call in calls if call.sizes is None]:
        raise TraceError(
            f"{trace.file} has no usable communication metadata: {len(bare)} of its {len(calls)} calls, such "
            f"as {bare[0].op}, were recorded without their sizes. {advice.for_sizes(trace)}"
        )
