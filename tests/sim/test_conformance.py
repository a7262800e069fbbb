"""The conformance suite on sim: right backends pass, limited ones too, and each planted fault is caught."""

from dataclasses import replace

import pytest
import torch

from accel_plugins.conformance.outcome import FAILURES
from accel_plugins.conformance.plan import SuitePlan
from accel_plugins.conformance.runner import Request, run_suite
from accel_plugins.launch import Ranks, resolve_target
from sim_ranks import MINIMAL, NARROW

#: Every operation, reduce op and form, on a few dtypes and sizes, and in subgroups.
SAMPLE = "(n37 or n5x3 or n1 or scalar) and (int64 or bfloat16 or float32) or all_reduce and n262145"


@pytest.fixture(scope="module")
def run():
    """Return a function that runs the suite. Ranks import torch again only when their variables change."""
    target = resolve_target("simccl", "sim", 3, ["sim_backends"])

    with Ranks(target) as ranks:

        def run(backend, expression="", *, level="collectives", env=None, timeout=60):
            ranks.retarget(
                replace(target, backend=backend, environment={**target.environment, **(env or {})})
            )
            result = run_suite(
                ranks, Request(plan=SuitePlan(levels=(level,)), expression=expression, timeout=timeout)
            )
            assert not result.setup_error
            return result

        yield run


def assert_passes(result, at_least):
    failures = [f"{case.id}: {case.message}" for case in result.cases if case.verdict in FAILURES]
    assert not failures, "\n".join(failures[:20])
    assert result.counts["pass"] >= at_least


@pytest.mark.slow
def test_a_hand_written_backend_without_a_flaw_passes(run):
    assert_passes(
        run("flawless", "stream and (all_gather_into_tensor or all_to_all) and not read_after_future"), 36
    )


@pytest.mark.parametrize(
    ("flaw", "op", "scenario", "schedule"),
    [
        ("no_producer_wait", "all_gather_into_tensor", "slow_producer", "side_first"),
        ("no_producer_wait", "all_gather_into_tensor", "other_consumer", "lazy"),
        ("idle_wait", "all_gather_into_tensor", "read_after_wait", "lazy"),
        ("input_freed", "all_gather_into_tensor", "input_dropped", "lazy"),
        ("input_freed", "all_gather_into_tensor", "never_waited", "lazy"),
        ("list_output_freed", "all_to_all", "output_dropped", "lazy"),
        ("wrong_device", "all_gather_into_tensor", "other_consumer", "lazy"),
    ],
)
def test_a_planted_fault_is_caught(run, flaw, op, scenario, schedule):
    (case,) = run(flaw, f"{op} and async and {scenario} and {schedule}").cases
    assert case.verdict == "wrong", case.message


def test_a_batch_that_is_not_grouped_is_caught(run):
    (case,) = run("ungrouped", "all_reduce[float32-sum-n37]", timeout=2).cases
    assert case.verdict == "hang"


@pytest.mark.parametrize("backend", ["simccl", "relay"])
def test_the_stream_cases_pass(run, backend):
    assert_passes(run(backend, "stream and (all_reduce or all_to_all or send or batch_isend_irecv)"), 80)


def test_a_stream_ordered_backend_explains_its_failures(run):
    expression = "timeout[all_reduce] or dead_peer[recv-awaited-rank2] or recv_size[small-short_buffer]"
    assert_passes(run("simccl", expression, level="faults"), 3)


@pytest.mark.slow
def test_a_backend_is_not_blamed_for_a_ctrl_c_that_backward_holds_back(run):
    assert_passes(run("relay", "ctrl_c[ddp] or ctrl_c[work]", level="faults"), 2)


def test_training_passes(run):
    result = run("simccl", "ddp or fsdp2 or pipeline or expert_parallel", level="frameworks")
    assert_passes(
        result, 8 if torch.__version__.startswith(("2.9.", "2.12.")) else 10
    )  # pipelines are skipped


@pytest.mark.slow
def test_each_framework_notices_wrong_values(run):
    # A checkpoint's values go through files.
    expression = "not (checkpoint or dtensor_mm or dtensor_redistribute) or mesh3 and shard0"
    verdicts = {case.id: case.verdict for case in run("lossy", expression, level="frameworks").cases}
    assert len(verdicts) > 20
    assert {name for name, verdict in verdicts.items() if verdict not in ("wrong", "skipped")} == set()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["collectives_only", "blocking_only", "world_only", "aligned"])
def test_a_limited_communicator_passes(run, backend):
    assert_passes(run(backend, f"{SAMPLE} or other_consumer and lazy"), 200)


@pytest.mark.slow
def test_simccl_passes_without_coalescing(run):
    expression = "(send or batch_isend_irecv) and (n37 or n128)"
    assert_passes(run("simccl", expression, env={"ACCEL_PLUGINS_SIM_COALESCING": "0"}), 100)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["simccl", "relay"])
def test_the_minimal_device_passes_what_it_can_hold(run, backend):
    result = run(backend, f"{SAMPLE} or other_consumer", env=MINIMAL)
    assert_passes(result, 130)
    reasons = {case.message for case in result.cases if case.verdict == "skipped"}
    assert {"sim can't hold int64", "sim has no streams"} <= reasons


@pytest.mark.slow
def test_the_narrow_library_passes_from_its_declaration_alone(run):
    expression = (
        "float16 and (n37 or n512) and not bfloat16 or int64 and n37 and not reduce or all_reduce and n262145"
    )
    assert_passes(run("simccl", expression, env=NARROW), 100)
