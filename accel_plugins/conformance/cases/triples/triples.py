"""For each operation, every valid triple of values of its dimensions."""

from __future__ import annotations

from collections.abc import Iterator

from accel_plugins.conformance.case import Case
from accel_plugins.conformance.cases.collectives.combinations import covering_cases
from accel_plugins.conformance.setting import Setting


def cases(setting: Setting) -> Iterator[Case]:
    return covering_cases(setting, strength=3)
