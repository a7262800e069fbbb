"""Failures are grouped by what they share, shrunk, and written as scripts that fail as they did."""

import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from accel_plugins.conformance.calls import OPS, CallSpec
from accel_plugins.conformance.cases.collectives.forms import FORMS
from accel_plugins.conformance.grouping import failure_groups
from accel_plugins.conformance.plan import SuitePlan
from accel_plugins.conformance.program import Step
from accel_plugins.conformance.session import Session
from accel_plugins.launch import Ranks, resolve_target
from ranks import run_ranks


def run_script(path, world_size):
    with socket.create_server(("127.0.0.1", 0)) as server:
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    # Without autoloading, torch doesn't import this project.
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    ranks = [
        subprocess.Popen(
            [sys.executable, path],
            env=os.environ | variables | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(world_size)
    ]
    try:
        return [(rank.communicate(timeout=200)[0], rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_failures_are_described_by_what_they_share_and_shrunk_to_it(suite, tmp_path):
    plan = SuitePlan(modules=("conformance.picky",))
    run = suite("picky", "n5x13 or n40x50", imports=["conformance.picky"], plan=plan, scripts=tmp_path)
    (group,) = failure_groups(run, "wrong")
    # Which subgroups the cases of these sizes have depends on the calls that the torch release has.
    assert group.description in {
        f"every all_reduce with float16, strided layout, {groups}"
        for groups in ("a subgroup", "a group without rank 0")
    }
    (script,) = tmp_path.iterdir()
    assert script.name.startswith("picky_cpu_all_reduce_float16_sum_n2_strided_ranks1")
    assert {case.script for case in group.cases} == {str(script)}


@pytest.mark.slow
def test_the_script_for_a_fault_of_gloo_shows_it_with_torch_alone(suite, tmp_path):
    (case,) = suite("gloo", "broadcast[int8-n3x5x7x11-root0-strided-async]", scripts=tmp_path).cases
    assert Path(case.script).name == "gloo_cpu_broadcast_float32_n2_root0_strided.py"
    assert "accel_plugins" not in Path(case.script).read_text()
    right, (output, status) = run_script(case.script, 2)
    assert (right, status) == (("rank 0: right\n", 0), 1)
    assert "element 1 of tensor is" in output


@pytest.mark.slow
def test_the_script_of_any_call_passes_on_a_right_backend(tmp_path):
    calls = [
        CallSpec(op, dtype, shape, "avg", root=1, layout=layout, form=form, asynchronous=layout != "dense")
        for op in OPS
        for form in ("", *FORMS.get(op, ()))
        for dtype, shape, layout in (("bfloat16", (2, 3), "dense"), ("complex64", (9, 11), "strided"))
        if form != "single"
    ]
    with Ranks(resolve_target("shm", world_size=3)) as ranks:
        session = Session(ranks, SuitePlan())
        for number, call in enumerate(calls):
            (tmp_path / f"{number}.py").write_text(session.script_for(Step(call, (1, 2)), call.variant))

    def run_all(rank, world_size):
        os.environ["RANK"] = str(rank)
        # The scripts share one group, since starting Python for each would take minutes.
        made = mock.Mock(return_value=dist.new_group([1, 2]))
        with mock.patch.multiple(dist, new_group=made, init_process_group=made, destroy_process_group=made):
            for number in range(len(calls)):
                with pytest.raises(SystemExit, match="False"):
                    runpy.run_path(tmp_path / f"{number}.py")

    run_ranks(run_all, 3, backend="shm")
