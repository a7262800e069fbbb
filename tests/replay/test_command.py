import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from accel_plugins.cli import main
from trace_files import Comm, node, trace, write_job


def replay(*arguments):
    return CliRunner().invoke(main, ["replay", *map(str, arguments)])


@pytest.fixture
def job(tmp_path):
    common = [Comm("allreduce", (1024,)), Comm("_allgather_base", (8,), (16,))]
    messages = [Comm(name, (5,), peer=peer, p2p=True) for name, peer in (("send", 1), ("recv", 0))]
    return write_job(tmp_path / "job", [[message, *common] for message in messages])


def test_a_run_reports_counts_times_and_bandwidth(job, tmp_path):
    result = replay(
        job, "--backend=gloo", "--blocking", "--num-replays=3", "--json", tmp_path / "report.json"
    )
    assert result.exit_code == 0, result.output
    assert "All values were right." in result.output
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["format"], len(report["replay_seconds"])) == (1, 3)
    assert report["ranks"][1]["ops"] == {"recv": 1, "all_reduce": 1, "all_gather_into_tensor": 1}
    rows = {row["op"]: row for row in report["timings"]}
    assert {op: (row["bytes"], row["samples"], row["blocking"]) for op, row in rows.items()} == {
        "all_gather_into_tensor": (64, 6, True),
        "all_reduce": (4096, 6, True),
        "recv": (20, 3, False),
        "send": (20, 3, False),
    }
    gather = rows["all_gather_into_tensor"]
    assert gather["busbw_gbps"] == pytest.approx(64 / gather["median_seconds"] / 1e9 / 2)


def test_a_wrong_value_in_any_replay_is_located_and_fails_the_run(job, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    result = replay(job, "--backend=gloo", "--import=flawed_replay_backend", "--num-replays=3")
    assert result.exit_code == 1
    assert (
        "WRONG on rank 1: all_reduce(float32[1024], sum) on group '0' (ranks 0, 1): element 3"
        in result.output
    )
    assert "2 call(s) left wrong values" in result.output


def test_a_dry_run_needs_no_backend(job, tmp_path):
    result = replay(job, "--dry-run", "--backend=absent", "--json", tmp_path / "report.json")
    assert result.exit_code == 0
    assert "rank 0: 1 all_gather_into_tensor, 1 all_reduce, 1 send" in result.output
    assert "timings" not in json.loads((tmp_path / "report.json").read_text())


@pytest.mark.parametrize(
    ("elements", "world_size", "options", "cause"),
    [
        (1 << 50, 2, [], "past the limit of 4 GiB"),
        (1 << 20, 2, ["--max-memory=7M"], "needs 8.002 MiB"),
        (1, 4096, [], "pass --world-size 4096, or a smaller number"),
        (1, 1 << 30, [], "outside the limits of 1 to 131072"),
        (1, 2, ["--max-unpacked=100"], "past the limit of 100 B"),
        (1, 2, ["--max-memory=lots"], "'lots' is not a size"),
    ],
)
def test_limits_are_enforced_before_any_rank_starts(tmp_path, elements, world_size, options, cause):
    (tmp_path / "trace.json").write_text(json.dumps(trace([Comm("allreduce", (elements,))], 0, world_size)))
    result = replay(tmp_path, "--backend=absent", *options)
    assert result.exit_code == 2
    assert cause in result.output


def test_the_report_never_replaces_a_trace(job):
    before = (job / "rank-0.json").read_text()
    for path in (job, job / "rank-0.json"):
        assert replay(path, "--dry-run", "--json", job / "rank-0.json").exit_code == 2
    assert (job / "rank-0.json").read_text() == before


@pytest.mark.slow
def test_tags_are_dropped_for_a_backend_without_them(tmp_path):
    for rank, name in enumerate(("send", "recv_")):
        values = [[[1, 2, 0, 5, 4, "cpu"]], "<Object>", 1 - rank, 7]
        message = node(f"c10d::{name}", 5, values, ["GenericList[Tensor(float)]", "Object", "Int", "Int"])
        (tmp_path / f"rank{rank}.json").write_text(json.dumps({"schema": "1.1.1", "nodes": [message]}))
    result = replay(tmp_path, "--device=sim")
    assert result.exit_code == 0, result.output
    assert "The backend has no tags" in result.output
