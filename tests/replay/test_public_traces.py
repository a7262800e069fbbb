"""Traces of real jobs, with independently counted results. They are looked for beside the checkout."""

import json
from collections import Counter
from pathlib import Path

import pytest
from click.testing import CliRunner

from accel_plugins.cli import main
from accel_plugins.replay.calls import Wait
from accel_plugins.replay.reading import read_traces
from trace_files import plan_of

TRACES = Path(__file__).resolve().parents[3] / "shared" / "traces"
NAMES = {"allreduce": "all_reduce", "all_to_all": "all_to_all_single", "all_to_allv": "all_to_all_single"}

pytestmark = pytest.mark.skipif(not TRACES.is_dir(), reason="the public traces are not beside the checkout")


@pytest.mark.parametrize(
    "name", ["param_dlrm_et", "param_resnet_2gpu_et", "chakra_allgather_et", "hta_resnet_kineto"]
)
def test_counts_and_world_size(name):
    expected = json.loads((TRACES / name / "expected.json").read_text())
    for trace in read_traces(TRACES / name, 1 << 30):
        counts = Counter()
        for op, count in expected["files"].pop(trace.file)["record_param_comms"].items():
            counts[NAMES.get(op, op)] += count
        assert Counter("wait" if isinstance(event, Wait) else event.op for event in trace.events) == counts
    assert not expected["files"]
    assert plan_of(TRACES / name).world_size == expected["world_size"]


def test_an_older_profile_gets_its_sizes_from_the_annotations():
    traces = read_traces(TRACES / "param_dlrm_kineto")
    counts = [Counter(call.op for call in trace.calls) for trace in traces]
    assert counts == [{"all_reduce": 3, "all_to_all_single": 5}] * 2


@pytest.mark.slow
@pytest.mark.parametrize("target", ["--backend=gloo", "--backend=shm", "--device=sim"])
def test_dlrm_replays_on_eight_ranks(tmp_path, target):
    arguments = ["replay", str(TRACES / "param_dlrm_et"), target, "--json", str(tmp_path / "report.json")]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    ranks = json.loads((tmp_path / "report.json").read_text())["ranks"]
    assert [entry["ops"] for entry in ranks] == [{"all_reduce": 3, "all_to_all_single": 5}] * 8
