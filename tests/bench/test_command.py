import itertools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from accel_plugins.bench.plan import COLLECTIVES
from accel_plugins.cli import main


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", *map(str, arguments)], catch_exceptions=False)


def table_rows(output):
    return [line.split() for line in output.splitlines() if line.startswith(" ")]


@pytest.fixture
def flawed(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return ["--import", "flawed_gloo", "--device", "cpu"]


def test_every_collective_is_timed_checked_and_written(tmp_path):
    report, plot = tmp_path / "report.json", tmp_path / "plot.png"
    sweep = ["-b", "1K", "-e", "8K", "-n", "3", "-w", "0"]
    result = bench("--backend", "gloo", *sweep, "--json", report, "--plot", plot, "--min-busbw", "1e-9")

    assert result.exit_code == 0, result.output
    document = json.loads(report.read_text())
    assert (document["format"], document["world_size"]) == (1, 2)
    assert {entry["collective"] for entry in document["results"]} == set(COLLECTIVES)
    assert {entry["size"] for entry in document["results"]} == {0, 1024, 8192}
    for entry, row in zip(document["results"], table_rows(result.output), strict=True):
        assert 0 < entry["median_us"] <= entry["p99_us"]
        assert entry["wrong"] == 0
        assert float(row[6]) == pytest.approx(entry["median_us"], abs=0.01)
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_nccl_tests_mode_prints_its_table_for_each_collective(tmp_path):
    report, plot = tmp_path / "report.json", tmp_path / "plot.svg"
    theirs = "-b 0 -e 1000 -f 1 -i 1000 -g 2 -n 2 --warmup_iters 0 --agg_iters 2 -z 3 -a 3 -d half"
    result = bench("--backend", "gloo", "--nccl-tests", *theirs.split(), "--json", report, "--plot", plot)

    assert result.exit_code == 0, result.output
    entries, tables = (
        iter(json.loads(report.read_text())["results"]),
        result.output.split("test starting: ")[1:],
    )
    assert [table.split()[0] for table in tables[3::5]] == ["alltoall_perf", "sendrecv_perf"] and len(
        tables
    ) == 9
    for table in tables:
        assert (
            "#       size         count      type   redop    root     time   algbw   busbw  #wrong     time"
            in table
        )
        rows, bandwidths = table_rows(table), []
        is_split = table.startswith(("all_gather", "reduce_scatter", "alltoall", "gather", "scatter"))
        assert [row[:3] for row in rows] == [
            ["0", "0", "half"],
            ["992", "248", "half"] if is_split else ["1000", "500", "half"],
        ]
        for row, in_place in itertools.product(rows, (False, True)):
            entry, (time, _, _, wrong) = next(entries), row[9:] if in_place else row[5:9]
            assert entry["in_place"] == in_place and "median_us" not in entry
            assert float(time) == pytest.approx(entry["mean_us"], rel=0.001, abs=0.01)
            assert wrong == ("N/A" if in_place and table.startswith(("alltoall", "sendrecv")) else "0")
            bandwidths.append(entry["busbw"])
        assert f"values : 0 OK\n# Avg bus bandwidth    : {statistics.mean(bandwidths):g}\n" in table
    assert "in place" in plot.read_text()
    refused = bench("--backend", "gloo", "--baseline", report)
    assert refused.exit_code == 2 and "taken with --nccl-tests" in refused.output


@pytest.mark.slow
def test_the_nccl_tests_mode_reports_wrong_values_and_failures(flawed):
    sweep = ["--collective=all_reduce", "--collective=broadcast", "-e", "1K", "-n", "2"]
    result = bench(*flawed, "--backend", "flawed", "--nccl-tests", *sweep)

    assert result.exit_code == 1
    assert [row[8::4] for row in table_rows(result.output)] == [["1", "1"]]
    assert result.output.count("# Out of bounds values : 2 FAILED") == 2
    assert "broadcast of 1 KiB float32 with root 0 in place failed" in result.output


@pytest.mark.slow
def test_a_backend_that_is_wrong_refuses_or_crashes_costs_only_its_own_rows(flawed, tmp_path):
    report = tmp_path / "report.json"
    collectives = [f"--collective={name}" for name in ("all_reduce", "broadcast", "reduce", "all_gather")]
    sweep = [*collectives, "-b", "1K", "-e", "8K", "-n", "2", "-w", "0"]
    result = bench(*flawed, "--backend", "gloo", "--backend", "flawed", *sweep, "--json", report)

    assert result.exit_code == 1
    assert "FAILED flawed: all_reduce of 1 KiB float32 sum gave 1 wrong element(s)" in result.output
    assert "rank 0, 1 raised RuntimeError: no broadcast on this card" in result.output
    assert "rank 1 was killed by SIGABRT" in result.output
    assert "FAILED gloo" not in result.output
    assert "Speedup of flawed over gloo" in result.output
    timed = [entry["backend"] for entry in json.loads(report.read_text())["results"] if entry["median_us"]]
    assert (timed.count("gloo"), timed.count("flawed")) == (8, 4)


@pytest.mark.slow
def test_pairs_names_the_slow_link(flawed, tmp_path):
    plot = tmp_path / "links.svg"
    sweep = ["--pairs", "-e", "4K", "-n", "3", "-w", "0"]
    result = bench(*flawed, "--backend", "gloo", "--world-size", "3", *sweep, "--plot", plot)

    assert result.exit_code == 0, result.output
    assert [row[4] for row in table_rows(result.output)] == ["0-1", "0-2", "1-2"]
    assert any("slow link between rank 0" in line and "rank 2" in line for line in result.output.splitlines())
    assert "<svg" in plot.read_text()


@pytest.mark.slow
def test_under_torchrun_one_rank_reports_and_a_slow_node_fails(tmp_path):
    report = tmp_path / "report.json"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", "2", "-m", "--", "accel_plugins", "bench", "--backend", "gloo"]
    command += [
        "--collective",
        "all_reduce",
        "-b",
        "1K",
        "-e",
        "1K",
        "-g",
        "1",
        "--json",
        report,
        "--min-busbw",
        "1000",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, env=os.environ)

    assert result.returncode == 1
    assert len(table_rows(result.stdout)) == 1
    assert result.stderr.count("FAILED gloo: all_reduce of 1 KiB float32 sum reached") == 1
    assert json.loads(report.read_text())["world_size"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-b", "lots"], "is not a size"),
        (["-e", "0"], "is not a size"),
        (["-b", "2M", "-e", "1M"], "is above --maxbytes"),
        (["-b", "1", "-e", "1G", "-i", "1"], "Raise --stepbytes"),
        (["-b", "9999999G"], "Lower --maxbytes"),
        (["-r", "2"], "the ranks are 0 to 1"),
        (["-r", "-1"], "neither a rank nor 'all'"),
        (["--min-busbw", "nan"], "is not a number from 0 up"),
        (["--min-busbw", "1", "--collective", "barrier"], "a collective that moves data"),
        (["--collective", "all_reduce", "-o", "avg", "-d", "int32"], "nothing to measure"),
        (["--pairs", "--world-size", "1"], "two ranks or more"),
        (["--pairs", "--collective", "reduce"], "Leave out --collective"),
        (["-z", "1"], "Add --nccl-tests"),
        (["--nccl-tests", "--backend", "shm"], "Run it once for each"),
        (["--nccl-tests", "--collective", "barrier"], "Leave that out"),
        (["--nccl-tests", "--collective", "reduce", "-o", "mulsum", "-d", "uint32"], "nothing to measure"),
        (["-g", "2", "-t", "2", "-r", "4"], "the ranks are 0 to 3"),
        (["--plot", "plot.txt"], "must end in"),
        (["--json", "no/such/folder.json"], "No such file or directory"),
        (["--baseline", __file__], "is not a readable report"),
    ],
)
def test_a_bad_request_is_refused_before_any_rank_starts(arguments, message):
    result = bench("--backend", "gloo", *arguments)

    assert result.exit_code == 2
    assert message in result.output
