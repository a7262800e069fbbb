"""The environment variables that switch the device on and shape it."""

from __future__ import annotations

import os

from accel_plugins import SetupError

COUNT = "ACCEL_PLUGINS_SIM"
SCHEDULE = "ACCEL_PLUGINS_SIM_SCHEDULE"
MINIMAL = "ACCEL_PLUGINS_SIM_MINIMAL"
NARROW = "ACCEL_PLUGINS_SIM_NARROW"
COALESCING = "ACCEL_PLUGINS_SIM_COALESCING"
NCCL_RULES = "ACCEL_PLUGINS_SIM_NCCL_RULES"

MAX_DEVICES = 64
#: In the order of ``Schedule`` in streams.h.
SCHEDULES = ("lazy", "side_first")


def is_requested() -> bool:
    return os.environ.get(COUNT, "") not in ("", "0")


def device_count() -> int:
    value = os.environ.get(COUNT) or "0"
    if not value.isdecimal() or int(value) > MAX_DEVICES:
        raise SetupError(
            f"{COUNT} is {value!r}. Set it to a number of devices up to {MAX_DEVICES}, or unset it."
        )
    return int(value)


def schedule() -> str:
    return _choice(SCHEDULE, SCHEDULES)


def is_minimal() -> bool:
    return _choice(MINIMAL, ("0", "1")) == "1"


def is_narrow() -> bool:
    is_chosen = _choice(NARROW, ("0", "1")) == "1"
    if is_chosen and is_minimal():
        raise SetupError(f"{NARROW} and {MINIMAL} are different devices. Unset one of them.")
    return is_chosen


def has_streams() -> bool:
    return not (is_minimal() or is_narrow())


def coalesces() -> bool:
    return _choice(COALESCING, ("1", "0")) == "1"


def has_nccl_rules() -> bool:
    return _choice(NCCL_RULES, ("0", "1")) == "1"


def validate() -> None:
    for read in (device_count, schedule, is_minimal, is_narrow, coalesces, has_nccl_rules):
        read()


def _choice(variable: str, choices: tuple[str, ...]) -> str:
    """Return the variable's value. The first choice is the default."""
    value = os.environ.get(variable) or choices[0]
    if value not in choices:
        raise SetupError(f"{variable} is {value!r}. Set it to {' or '.join(choices)}, or unset it.")
    return value
