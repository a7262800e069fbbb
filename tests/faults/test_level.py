import dataclasses
from pathlib import Path

import pytest
import torch.distributed as dist

from accel_plugins.conformance.cases.faults import dead_peers, interruptions, mismatches, timeouts
from accel_plugins.conformance.outcome import SOUND
from accel_plugins.conformance.plan import SuitePlan
from accel_plugins.conformance.runner import Request, run_suite
from accel_plugins.conformance.setting import Setting
from accel_plugins.launch import Ranks, resolve_target

ONE_OF_EACH_KIND = (
    "(dead_peer and all_reduce and (midway or forked_child)) or (recv and (abort or ctrl_c)) or dtype"
    " or (small and short_buffer) or timeout[all_reduce] or wait_timeout[recv]"
)
# The other calls take the same paths through the engine as these.
THE_REST = (
    f"not ({ONE_OF_EACH_KIND}) and not (broadcast or all_gather or reduce_scatter or barrier or work)"
    " and not (ddp and (dead_peer or abort))"
)


def run_faults(backend, expression, imports=()):
    with Ranks(resolve_target(backend, "cpu", 3, imports)) as ranks:
        run = run_suite(ranks, Request(expression=expression, plan=SuitePlan(levels=("faults",))))
    assert run.cases, run.setup_error
    return run


def shortfalls(run):
    too_new = () if hasattr(dist, "_reconfigure") else ("reconfigure",)
    too_new += () if hasattr(dist, "shrink_group") else ("shrink",)
    ran = [case for case in run.cases if not any(word in case.id for word in too_new)]
    return [(case.id, case.verdict, case.message) for case in ran if case.cause != SOUND]


@pytest.mark.parametrize("backend", ["shm", "relay"])
@pytest.mark.parametrize(
    "expression",
    [ONE_OF_EACH_KIND, pytest.param(THE_REST, marks=pytest.mark.slow)],
    ids=["each_kind", "rest"],
)
def test_our_backends_keep_every_promise_and_see_a_death_within_two_seconds(backend, expression):
    assert not shortfalls(run_faults(backend, expression))


@pytest.mark.slow
def test_a_transport_that_is_stuck_in_c_gets_the_promises_from_the_engine(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    run = run_faults("plain", ONE_OF_EACH_KIND, ["plain_transport"])

    assert not run.failed, shortfalls(run)


@pytest.mark.slow
def test_gloo_is_only_described_but_fails_when_held_to_the_promises():
    setting = Setting(world_size=2, device_type="cpu", capabilities=None, strict=False, dtypes=["float32"])
    modules = (dead_peers, interruptions, mismatches, timeouts)
    scenarios = {case.id: case.drive for module in modules for case in module.cases(setting)}
    expected = {
        "mismatch[dtype]": ("wrong", "no error"),
        "recv_size[small-short_buffer]": ("crash", "a rank died"),
        "abort[all_reduce]": ("hang", "a late error"),
        "timeout[all_reduce]": ("error", "not a DistBackendError"),
        "dead_peer[all_reduce-forked_child-rank1]": ("error", "not a DistBackendError"),
    }
    with Ranks(resolve_target("gloo", "cpu", 2)) as ranks:
        for case_id, verdict in expected.items():
            outcome = dataclasses.replace(scenarios[case_id], binding=True)(ranks, 60)
            assert (outcome.verdict, outcome.cause) == verdict, case_id
        advice = scenarios["mismatch[dtype]"](ranks, 60)
        slow_to_notice = scenarios["dead_peer[all_reduce-forked_child-rank1]"](ranks, 60)

    assert (advice.verdict, advice.cause) == ("pass", "no error")
    assert (slow_to_notice.verdict, slow_to_notice.cause) == ("pass", "a death goes unseen for over 2 s")
