"""A script ends without destroying its groups. It should neither hang nor crash on the way out."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import torch.distributed as dist

from accel_plugins.conformance.case import Case
from accel_plugins.conformance.faults import calls
from accel_plugins.conformance.faults.scenario import fault_case
from accel_plugins.conformance.faults.trial import Trial
from accel_plugins.conformance.setting import Setting

#: What rank 0 leaves behind, and the call that it makes for that.
_STATES = {
    "idle": "all_reduce",
    "pending_collective": "all_reduce",
    "pending_recv": "recv",
    "timed_out": "recv",
}


def cases(setting: Setting) -> Iterator[Case]:
    for state, name in _STATES.items():
        yield fault_case(setting, "exit", state, exit_from, state, uses=calls.needs(name), exits=True)


def exit_from(trial: Trial, state: str) -> None:
    trial.connect()
    call = calls.prepare(trial, _STATES[state], hub=trial.last_rank)
    if trial.rank == 0:
        match state:
            case "pending_collective":
                trial.process.state["work"] = dist.all_reduce(trial.tensor(4), async_op=True)
            case "pending_recv":
                trial.process.state["work"] = dist.irecv(trial.tensor(4), trial.last_rank)
            case "timed_out":
                trial.attempt(call)
    trial.exchange()
    sys.exit(0)
