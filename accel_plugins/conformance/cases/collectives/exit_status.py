"""The ranks that ran the other cases destroy their groups and exit. This loads no torch."""

from __future__ import annotations

from collections.abc import Iterator

from accel_plugins.conformance.case import Case
from accel_plugins.conformance.outcome import Outcome
from accel_plugins.conformance.setting import Setting
from accel_plugins.conformance.verdicts import judge
from accel_plugins.launch import Ranks


def cases(setting: Setting) -> Iterator[Case]:
    yield Case(op="destroy_process_group", variant="exit_status", drive=_exit, patience=2)


def _exit(ranks: Ranks, timeout: float) -> Outcome:
    if not ranks.running:
        ranks.start()
    return judge(ranks.stop(timeout))
