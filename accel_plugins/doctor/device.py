"""Checks the device alone, with no backend."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from accel_plugins.detection import gaps
from accel_plugins.detection.probing import CallFailed, IsolatedCall
from accel_plugins.launch.target import bind


def find_gaps(device_type: str, imports: Sequence[str], timeout: float) -> list[dict[str, Any]]:
    """Return what the device lacks. The checks share a process, unless one of them ends that."""

    def in_one_process(names: Sequence[str]) -> dict[str, str]:
        try:
            return IsolatedCall(functools.partial(_check, device_type, names), timeout).result()
        except CallFailed as failure:
            if len(names) == 1:
                return {names[0]: f"it {failure}"}
        found = in_one_process(names[:1])
        return found if found.get(gaps.BASIC) else found | in_one_process(names[1:])

    found = in_one_process(list(gaps.GAPS))
    return [
        {
            "name": name,
            "summary": gap.sentence,
            "evidence": found[name],
            "script": gap.script(f"{device_type}:0", tuple(imports)),
        }
        for name, gap in gaps.GAPS.items()
        if found.get(name) and (name == gaps.BASIC or not found[gaps.BASIC])
    ]


def _check(device_type: str, names: Sequence[str]) -> dict[str, str]:
    device = bind(device_type, 0)
    return {name: gaps.check(name, device) for name in names}
