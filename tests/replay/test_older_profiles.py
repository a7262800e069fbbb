"""Profiler traces of torch 1.12 to 2.1, whose sizes are in NCCL's annotations. The content is made up."""

import json

import pytest
from click.testing import CliRunner

from accel_plugins.cli import main
from accel_plugins.replay.calls import TraceError
from trace_files import Comm, outline, plan_of, trace, write_profiles

LIST = ("TensorList", [])
OTHER = ("", [])


def exchange(sent, received):
    return (
        "c10d::alltoall_base_",
        [("int", [received]), ("int", [sent]), OTHER],
        "nccl:all_to_all",
        ("int", [sent]),
    )


def steps(plan, rank):
    return [line.removeprefix("start ") for line in outline(plan, rank) if line.startswith("start")]


def job(rank):
    return [
        ("c10d::allreduce_", [LIST, OTHER], "nccl:all_reduce", ("c10::Half", [3, 5])),
        ("c10d::broadcast_", [("TensorList", [[7]]), OTHER], "nccl:broadcast", ("long int", [7])),
        ("c10d::allgather_", [OTHER, LIST], "nccl:all_gather", ("float", [4])),
        ("c10d::reduce_scatter_", [LIST, OTHER], "nccl:reduce_scatter", ("float", [2, 6])),
        ("c10d::barrier", [("unsigned char", [1])], "nccl:all_reduce", ("unsigned char", [1])),
        (None, None, "nccl:_reduce_scatter_base", ("double", [10])),
        (None, None, "nccl:_all_gather_base", ("double", [5])),
        (None, None, "nccl:all_to_all", ("float", [2, 4])),
        exchange(*[(9, 3), (3, 9)][rank]),
        (f"c10d::{['send', 'recv_'][rank]}", [LIST, OTHER], ["nccl:send", "nccl:recv"][rank], ("float", [2])),
    ]


def test_each_call_is_read_once_with_its_size_and_dtype(tmp_path):
    plan = plan_of(write_profiles(tmp_path, [job(0), job(1)]))
    assert [line.removesuffix(" on [0, 1]") for line in steps(plan, 0)] == [
        "all_reduce(float16[15], sum)",
        "broadcast(int64[7], root 0)",
        "all_gather(float32[4])",
        "reduce_scatter(float32[6], sum)",
        "barrier()",
        "reduce_scatter_tensor(float64[5], sum)",
        "all_gather_into_tensor(float64[5])",
        "all_to_all_single(float32[4]) <- [4]",
        "all_to_all_single(int32[2, 7]) <- [2, 1]",
    ]
    assert "batch send(float32[2], peer 1) on [0, 1]" in outline(plan, 0)
    assert any("holds no splits" in remark for remark in plan.assumptions)


@pytest.mark.slow
def test_they_replay(tmp_path):
    result = CliRunner().invoke(
        main, ["replay", str(write_profiles(tmp_path, [job(0), job(1)])), "--backend=shm"]
    )
    assert result.exit_code == 0, result.output
    assert "All values were right." in result.output


@pytest.mark.parametrize(
    "totals", [[(5, 0), (0, 1), (2, 6)], [(0, 0), (7, 7), (1, 1)], [(1, 2), (1, 0), (1, 1)]]
)
def test_missing_splits_are_chosen_to_fit_every_rank(tmp_path, totals):
    plan = plan_of(write_profiles(tmp_path, [[exchange(*each)] for each in totals]))
    calls = [plan.program(rank).steps[0].calls[0] for rank in range(3)]
    assert [(sum(call.sizes), sum(call.received)) for call in calls] == totals
    assert min(min(call.sizes) for call in calls) >= 0


def test_totals_that_no_splits_fit_are_refused(tmp_path):
    with pytest.raises(TraceError, match="send 8 elements in all, but expect 9"):
        plan_of(write_profiles(tmp_path, [[exchange(4, 4)], [exchange(4, 5)]]))


def test_a_peer_is_read_from_the_annotations_name(tmp_path):
    send, receive = ([(None, None, name, ("float", [2]))] for name in ("nccl:send 0->2", "nccl:recv 2<-0"))
    plan = plan_of(write_profiles(tmp_path, [send, [], receive]))
    assert outline(plan, 0)[0] == "batch send(float32[2], peer 2) on [0, 1, 2]"


def test_one_file_is_mirrored_without_what_needs_the_others(tmp_path):
    half = (
        "c10d::_allgather_base_",
        [("float", [6]), ("float", [3])],
        "nccl:_all_gather_base",
        ("float", [3]),
    )
    calls = [half, exchange(8, 8), exchange(8, 12), (None, None, "nccl:send", ("float", [2]))]
    plan = plan_of(write_profiles(tmp_path, [calls] * 4) / "rank-3.json")
    assert steps(plan, 0) == [
        "all_gather_into_tensor(float32[3]) on [2, 3]",
        "all_to_all_single(int32[2]) <- [2] on [0, 1, 2, 3]",
    ]
    assert plan.left_out == {"all_to_all_single": 1, "send": 1}


def test_annotations_beside_full_records_are_not_counted(tmp_path):
    content = trace([Comm("allreduce", (4,))], form="profiler")
    content["traceEvents"].append({"cat": "user_annotation", "name": "nccl:all_reduce", "tid": 1, "ts": 0.6})
    (tmp_path / "trace.json").write_text(json.dumps(content))
    assert plan_of(tmp_path).program(0).counts == {"all_reduce": 1}
