import pytest
import torch.distributed as dist

from accel_plugins.conformance.plan import SuitePlan
from conformance.planted.one_sided import ONE_SIDED_FAULTS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("fault", ONE_SIDED_FAULTS, ids=lambda fault: fault.plugin.name)
def test_the_fault_is_caught_with_the_right_verdict(suite, fault):
    if fault.case.startswith("window") and not hasattr(dist, "_new_window"):
        pytest.skip("this release has no windows")
    is_stuck = fault.verdict == "hang" and not fault.says
    run = suite(
        fault.plugin.name,
        fault.case,
        fault.world_size,
        ["conformance.planted.one_sided"],
        plan=SuitePlan(levels=("one-sided",)),
        timeout=1 if is_stuck else 90,
        repeat=8,  # a busy machine can undo a rank's lateness by stalling the other
        exit_first=True,
    )
    fault.assert_caught(run)
