"""Rank 0 is blocked in a call, and is told to stop: by ``abort()`` on another thread, or by Ctrl-C."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator

from accel_plugins.conformance.case import Case
from accel_plugins.conformance.faults import calls
from accel_plugins.conformance.faults.scenario import fault_case
from accel_plugins.conformance.faults.trial import PROMPT_SECONDS, Trial
from accel_plugins.conformance.setting import Setting


def cases(setting: Setting) -> Iterator[Case]:
    # A host that has only queued its call waits in the device's own synchronisation, out of the SDK's reach.
    waits_in_call = not (setting.has_streams and setting.has("stream_ordered"))
    for name in ("all_reduce", "recv", "work", "ddp"):
        uses = calls.needs(name)
        yield fault_case(setting, "abort", name, aborted, name, uses=uses, promised_by="abort")
        # Only the main thread sees signals. On an accelerator it waits in C++ while another thread runs
        # the backward pass.
        sees_signal = waits_in_call and (name != "ddp" or setting.device_type == "cpu")
        yield fault_case(setting, "ctrl_c", name, interrupted, name, uses=uses, is_promised=sees_signal)


def aborted(trial: Trial, name: str) -> None:
    _stop_blocked_call(trial, name, lambda: trial.group.abort(), RuntimeError)
    if trial.rank == 0:
        trial.expect_group_to_fail_fast()
    trial.expect_recovery(range(trial.size))


def interrupted(trial: Trial, name: str) -> None:
    # A job that a shell started in the background ignores the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _stop_blocked_call(trial, name, lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt)


def _stop_blocked_call(trial: Trial, name: str, stop: Callable[[], None], kind: type[BaseException]) -> None:
    trial.connect(outlasts_prompt=True)
    call = calls.prepare(trial, name, hub=trial.last_rank)
    if trial.rank == 0:
        with trial.after_settling(stop) as moment:
            ending = trial.attempt(call)
        trial.expect_error(ending, kind, by=moment[0] + PROMPT_SECONDS if moment else None)
