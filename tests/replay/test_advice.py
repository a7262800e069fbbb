"""A refusal or a remark says what to do next, and never what the user has done already."""

import json

import pytest
from click.testing import CliRunner

from accel_plugins.cli import main
from accel_plugins.replay import results
from trace_files import FORMATS, Comm, node, trace, write_job, write_profiles

REDUCE = Comm("allreduce", (4,))
SEND = Comm("send", (4,), peer=0, p2p=True)
SIZELESS = ("c10d::allreduce_", [("TensorList", []), ("", [])], None, None)
SHAPES, OBSERVER, SDK = "record_shapes=True", "ExecutionTraceObserver", "SDK backend"


def replay(path, *options, status=2):
    result = CliRunner().invoke(main, ["replay", str(path), "--dry-run", *options])
    assert result.exit_code == status, result.output
    return result.output


def recordings_in(message):
    return [advice for advice in (SHAPES, OBSERVER, SDK) if advice in message]


def write(folder, content, name="trace.json"):
    (folder / name).write_text(json.dumps(content))
    return folder


def test_missing_sizes_lead_to_the_next_kind_of_recording(tmp_path):
    without_shapes = {"traceEvents": [{"cat": "cpu_op", "name": "c10d::allreduce_", "ts": 1}]}
    assert recordings_in(replay(write(tmp_path, without_shapes, "rank-0.json"))) == [SHAPES]
    assert recordings_in(replay(write(tmp_path, without_shapes | {"record_shapes": 1}, "rank-0.json"))) == [
        OBSERVER
    ]
    assert recordings_in(replay(write_profiles(tmp_path, [[SIZELESS]]))) == [OBSERVER]
    beside_an_empty_one = replay(write(tmp_path, trace([])))
    assert "hold no calls" in beside_an_empty_one and not recordings_in(beside_an_empty_one)
    execution_trace = {"schema": "1.1.1", "nodes": [node("c10d::allreduce_", 5, [], [])]}
    assert recordings_in(replay(write(tmp_path, execution_trace))) == [SDK]


@pytest.mark.parametrize(("form", "advice"), [("profiler", OBSERVER), (FORMATS[-2], SDK)])
@pytest.mark.parametrize("splits", [(1, "...", 1), (2, 2)])
def test_so_does_a_shortened_split_list(tmp_path, form, splits, advice):
    comms = [Comm("all_to_allv", (4,), input_splits=splits, output_splits=splits)]
    assert recordings_in(replay(write_job(tmp_path, [comms] * 4, form))) == [advice]


@pytest.mark.parametrize(("form", "advice"), [("profiler", OBSERVER), (FORMATS[-2], SDK)])
def test_so_does_a_send_without_its_peer(tmp_path, form, advice):
    message = replay(write_job(tmp_path, [[Comm("send", (4,), peer=-1), REDUCE], [REDUCE], [REDUCE]], form))
    assert "where it sent to" in message and recordings_in(message) == [advice]


@pytest.mark.parametrize(
    ("content", "cause", "advice"),
    [
        (trace([]), "No call of torch.distributed", []),
        ({"traceEvents": [{"cat": "cpu_op", "name": "aten::mm"}]}, "No call of torch.distributed", []),
        ({"traceEvents": [{"cat": "kernel", "name": "ncclKernel"}]}, "ProfilerActivity.CPU", []),
        ({"traceEvents": [{"cat": "cpu_op", "name": "record_param_comms"}]}, "no arguments", [SHAPES]),
        ([{"name": "converted"}], "none of these is one: trace.json", []),
    ],
)
def test_a_trace_without_calls_gets_its_own_cause(tmp_path, content, cause, advice):
    message = replay(write(tmp_path, content))
    assert cause in message and recordings_in(message) == advice


def test_a_one_rank_job_is_mirrored_and_never_asked_for_more_files(tmp_path):
    write_job(tmp_path, [[REDUCE, SEND]])
    message = replay(tmp_path, "--world-size=3", status=0)
    assert "ranks 0, 1, 2: 1 all_reduce\n" in message and "Replay it on one rank to keep them" in message
    assert "Replay it on one rank." in replay(write_job(tmp_path, [[SEND]]), "--world-size=3")


def test_missing_files_are_named_by_kind_when_the_other_kind_was_given(tmp_path):
    write_job(tmp_path, [[REDUCE, SEND]] * 3, "profiler", "profile{}.json")
    write(tmp_path, trace([REDUCE, SEND], 0, 3), "a.json")
    assert "the Execution Traces of all 3 ranks" in replay(tmp_path, status=0)
    write(tmp_path, trace([REDUCE], 1, 3), "b.json")
    assert "the Execution Traces of ranks 2 are missing" in replay(tmp_path)
    assert "would overwrite" in replay(tmp_path, "--json", tmp_path / "profile0.json")


def test_files_of_different_ranks_are_not_called_doubles_for_their_group_ranks(tmp_path):
    for rank in range(4):
        pair = range(rank // 2 * 2, rank // 2 * 2 + 2)
        content = trace([Comm("allreduce", (4,), group=str(pair), ranks=pair)], rank, 4, "profiler")
        del content["distributedInfo"]["rank"]
        for event in content["traceEvents"]:
            event["args"].pop("Process Group Ranks", None)
        write(tmp_path, content, f"rank{rank}.json")
    assert "ranks 0, 1, 2, 3: 1 all_reduce" in replay(tmp_path, status=0)


def test_a_deadlock_blames_blocking_only_if_it_is_on(tmp_path):
    other, wait = Comm("allreduce", (7,), group="other"), Comm("wait")
    assert "without --blocking" in replay(
        write_job(tmp_path, [[REDUCE, other], [other, REDUCE]]), "--blocking"
    )
    message = replay(
        write_job(tmp_path, [[REDUCE, wait, other], [other, Comm("wait", group="other"), REDUCE]])
    )
    assert "for ever" in message and "--blocking" not in message


@pytest.mark.parametrize(
    ("op", "advised"), [("all_reduce", True), ("send", False), ("batch_isend_irecv", False)]
)
def test_the_table_suggests_blocking_only_where_that_changes_something(op, advised):
    row = {"op": op, "blocking": False, "group_size": 2, "bytes": 4, "samples": 1}
    row |= dict.fromkeys(("median_seconds", "algbw_gbps", "busbw_gbps"), 1.0)
    report = {"timings": [row], "replay_seconds": [1], "backend": "shm", "device": "cpu", "ranks": []}
    assert ("--blocking" in "\n".join(results.run_lines(report))) == advised
