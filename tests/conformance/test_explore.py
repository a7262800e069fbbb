"""Random programs respect a declaration, and one that fails is shrunk to a script."""

import os
import runpy
from unittest import mock

import pytest
import torch.distributed as dist

from accel_gloo import Gloo
from accel_plugins import DTYPES, Setting
from accel_plugins.conformance.cases.collectives.drawing import draw_program
from accel_plugins.conformance.plan import SuitePlan
from accel_plugins.conformance.session import Session
from accel_plugins.launch import Ranks, resolve_target
from accel_shm import Shm
from ranks import run_ranks


def steps_for(plugin, strict, **more):
    setting = Setting(
        world_size=3,
        device_type="cpu",
        capabilities=plugin.capabilities,
        strict=strict,
        dtypes=DTYPES,
        **more,
    )
    return [step for seed in range(40) for step in draw_program(seed, setting, 8 << 20)]


def test_programs_vary_in_all_that_a_step_has_and_sizes_have_no_grid():
    steps = steps_for(Shm, True)
    assert steps == steps_for(Shm, True)
    assert len({step.call.nbytes for step in steps}) > 400
    assert {step.thread for step in steps} == {"", "beside"}
    assert max(step.repeats for step in steps) > 100 < max(step.call.entries for step in steps)
    assert any(
        len(set(step.layouts)) > 1 and len(set(step.waits)) > 1 and step.drops_inputs for step in steps
    )


def test_a_native_backend_gets_only_what_it_declares_and_no_known_fault():
    steps = steps_for(Gloo, False, known_faults=("bool and sum", "poll and send"))
    assert len(steps) == 40 * 25
    for step in steps:
        assert not {"strided", "transposed", "future"} & {*step.layouts, *step.waits}
        assert (step.call.dtype, step.call.reduction) != ("bool", "sum") and step.thread != "beside"
        assert step.call.op != "send" or "poll" not in step.waits


@pytest.mark.parametrize("backend", ["gloo", "relay"])
def test_a_right_backend_passes(suite, backend, tmp_path):
    run = suite(backend, "", explore=1, scripts=tmp_path)
    assert {case.verdict for case in run.cases} == {"pass"} and not os.listdir(tmp_path)


def run_scripts(paths):
    def main(rank, world_size):
        statuses = []
        # The scripts share one world, since starting Python for each would take minutes.
        with mock.patch.multiple(dist, init_process_group=mock.Mock(), destroy_process_group=mock.Mock()):
            for path in paths:
                with pytest.raises(SystemExit) as ending:
                    runpy.run_path(path)
                statuses.append(ending.value.code)
        return statuses

    return [any(each) for each in zip(*run_ranks(main, 2, "shm"), strict=True)]


@pytest.mark.slow
def test_a_fault_of_the_nth_call_is_found_shrunk_and_written(suite, tmp_path):
    run = suite("shm", "", imports=["conformance.nth_call"], explore=200, scripts=tmp_path, exit_first=True)
    case = run.cases[-1]
    (step,) = case.detail.partition("The steps:\n")[2].splitlines()
    assert case.verdict == "wrong" and "-n1" in step and 40 <= int(step.split()[-2]) <= 46
    assert f"--explore 0 --seed {len(run.cases) - 1}" in case.rerun or len(run.cases) == 1
    assert run_scripts([case.script]) == [True]


@pytest.mark.slow
def test_the_script_of_a_whole_program_passes_on_a_right_backend(tmp_path):
    setting = Setting(
        world_size=2, device_type="cpu", capabilities=Shm.capabilities, strict=True, dtypes=DTYPES
    )
    with Ranks(resolve_target("shm", world_size=2)) as ranks:
        session = Session(ranks, SuitePlan())
        for seed in range(8):
            (tmp_path / f"{seed}.py").write_text(
                session.script_for(draw_program(seed, setting, 1 << 14), "heading")
            )
    assert run_scripts(sorted(tmp_path.iterdir())) == [False] * 8
