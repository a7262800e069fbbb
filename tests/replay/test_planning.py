import json

import pytest

from accel_plugins.replay.calls import TraceError
from accel_plugins.replay.planning import schedule
from trace_files import FORMATS, Comm, outline, plan_of, trace, write_job

REDUCE = Comm("allreduce", (4,))


def send(size, peer, sequence=1):
    return Comm("send", (size,), peer=peer, p2p=True, sequence=sequence)


def recv(size, peer, sequence=1):
    return Comm("recv", (size,), peer=peer, p2p=True, sequence=sequence)


def exchange(sent, received):
    return Comm("all_to_allv", (sum(sent),), (sum(received),), input_splits=sent, output_splits=received)


def alone(folder, comms, rank, world_size, form=FORMATS[-2]):
    (folder / "trace.json").write_text(json.dumps(trace(comms, rank, world_size, form)))
    return folder


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (
            [[REDUCE, Comm("allreduce", (5,))], [REDUCE] * 2, [REDUCE] * 2],
            r"collective 2 on group '0'.*rank 1 calls all_reduce\(float32\[4\].*but rank 0 calls .*\[5\]",
        ),
        ([[REDUCE], [Comm("allreduce", (4,), dtype="int64")]], r"but rank 1 calls all_reduce\(int64"),
        ([[REDUCE], [Comm("barrier")]], "but rank 1 calls barrier"),
        ([[REDUCE] * 2, [REDUCE]], "collective 2 .* rank 1 has no more calls"),
        ([[Comm("broadcast", (4,), peer=root)] for root in (0, 1)], "root 0.*root 1"),
        (
            [[exchange((1, 2), (1, 3))], [exchange((3, 4), (5, 4))]],
            "rank 0 sends 2 .* rank 1, which expects 5",
        ),
        ([[send(4, 1)], [recv(5, 0)]], r"recv\(float32\[5\], peer 0\) meets send\(float32\[4\]"),
        ([[send(4, 1)] * 2, [recv(4, 0)]], "rank 0 .* no matching receive"),
        ([[], [recv(4, 0)]], "receive 1 of rank 1 .* no matching send"),
        ([[send(4, 2)], [recv(4, 0)]], r"rank-0.json, call 1 \(send\): its peer 2 is outside"),
    ],
)
def test_disagreement_is_located(tmp_path, job, message):
    with pytest.raises(TraceError, match=message):
        plan_of(write_job(tmp_path, job))


def test_missing_doubled_and_foreign_ranks_are_named(tmp_path):
    write_job(tmp_path, [[REDUCE]] * 4)
    with pytest.raises(TraceError, match=r"traces are of 4 rank.*2 were asked for"):
        plan_of(tmp_path, world_size=2)
    (tmp_path / "rank-2.json").unlink()
    with pytest.raises(TraceError, match="Execution Traces of ranks 2 are missing"):
        plan_of(tmp_path)
    with pytest.raises(TraceError, match="both traces of rank 1"):
        plan_of(alone(tmp_path, [REDUCE], 1, 4))
    with pytest.raises(TraceError, match="different jobs"):
        plan_of(alone(tmp_path, [REDUCE], 2, 3))


def test_waits_match_on_group_sequence_and_kind(tmp_path):
    def comms(message):
        other = Comm("allreduce", (7,), group="other")
        return [REDUCE, other, message, Comm("wait", p2p=True), Comm("wait"), Comm("wait", group="other")]

    plan = plan_of(write_job(tmp_path, [comms(send(9, 1)), comms(recv(9, 0))]))
    assert [line.removesuffix(" on [0, 1]") for line in outline(plan, 0)[3:]] == [
        "wait send(float32[9], peer 1)",
        "wait all_reduce(float32[4], sum)",
        "wait all_reduce(float32[7], sum)",
    ]


def test_a_barrier_stays_on_its_own_group(tmp_path):
    odd = Comm("barrier", group="odd", ranks=range(1, 4, 2))
    plan = plan_of(write_job(tmp_path, [[REDUCE], [odd, REDUCE], [REDUCE], [odd, REDUCE]]), blocking=True)
    assert outline(plan, 3) == ["do barrier() on [1, 3]", "do all_reduce(float32[4], sum) on [0, 1, 2, 3]"]


def test_messages_are_batched_only_if_they_are_waited_for_together(tmp_path):
    def comms(rank):
        left, right = (rank - 1) % 3, (rank + 1) % 3
        together = [send(2, right, 2), recv(2, left, 2), Comm("wait", sequence=2, p2p=True)]
        return [recv(1, right, 1), *together, send(1, left, 3), Comm("wait", sequence=1, p2p=True)]

    plan = plan_of(write_job(tmp_path, [comms(rank) for rank in range(3)]), blocking=True)
    assert outline(plan, 0)[:2] == [
        "batch recv(float32[1], peer 1) on [0, 1, 2]",
        "batch send(float32[2], peer 1) + recv(float32[2], peer 2) on [0, 1, 2]",
    ]


def test_a_deadlock_is_found_before_it_happens(tmp_path):
    other = Comm("allreduce", (7,), group="other")
    write_job(tmp_path, [[REDUCE, other], [other, REDUCE]])
    assert plan_of(tmp_path).program(0).counts == {"all_reduce": 2}
    with pytest.raises(
        TraceError, match=r"for ever.*\n.*rank 0 waits for .*'0'.*\n.*rank 1 waits for .*'other'"
    ):
        plan_of(tmp_path, blocking=True)


def test_calls_without_waits_do_not_pile_up(tmp_path):
    plan = plan_of(write_job(tmp_path, [[Comm("allreduce", (1 << 20,))] * 100] * 2))
    assert plan.program(0).peak_bytes // (4 << 20) == schedule.MAX_UNWAITED + 1


def test_they_do_pile_up_where_a_wait_would_deadlock(tmp_path):
    many = [REDUCE] * 20
    plan = plan_of(write_job(tmp_path, [[*many, send(1, 1)], [recv(1, 0), Comm("wait", p2p=True), *many]]))
    assert [line.split()[0] for line in outline(plan, 0)[:21]] == ["start"] * 20 + ["batch"]


def test_one_file_is_mirrored_on_a_mesh(tmp_path):
    column = Comm("_allgather_base", (3,), (6,), group="column", ranks=range(1, 4, 2))
    comms = [REDUCE, column, send(1, 0), exchange((1, 2, 1, 1), (2, 2, 2, 2)), exchange((2,) * 4, (2,) * 4)]
    plan = plan_of(alone(tmp_path, comms, 3, 4))
    assert plan.program(0).counts == {"all_reduce": 1, "all_gather_into_tensor": 1, "all_to_all_single": 1}
    assert plan.left_out == {"send": 1, "all_to_all_single": 1}
    assert [[list(ranks) for ranks in images] for images in plan.groups.values()] == [
        [[0, 1, 2, 3]],
        [[0, 2], [1, 3]],
    ]
    assert any("mirrored on 4" in remark for remark in plan.assumptions)
    assert any("1 send, 1 all_to_all_single" in remark for remark in plan.assumptions)


def test_a_mirror_can_be_smaller_than_the_job(tmp_path):
    plan = plan_of(alone(tmp_path, [Comm("broadcast", (4,), peer=1023), REDUCE], 9, 1024), world_size=2)
    assert outline(plan, 1)[0] == "start broadcast(float32[4], root 1) on [0, 1]"


def test_mirroring_nothing_is_refused(tmp_path):
    with pytest.raises(TraceError, match=r"none of its calls \(1 send\) can be mirrored"):
        plan_of(alone(tmp_path, [send(4, 1)], 0, 2))
