"""The environment variables that change what the engine does. Set them alike on all ranks."""

import contextlib
import math
import os

from accel_plugins.errors import SetupError


def checks_calls() -> bool:
    return _is_on("ACCEL_PLUGINS_CHECK")


def forbids_deriving() -> bool:
    return _is_on("ACCEL_PLUGINS_NATIVE_ONLY")


def connects_eagerly() -> bool:
    return _is_on("ACCEL_PLUGINS_EAGER")


def stall_seconds() -> float:
    """Return how long an operation may run before it is logged."""
    return _seconds("ACCEL_PLUGINS_STALL_SECONDS", 60)


def lost_seconds() -> float:
    """Return how long a rank has to answer a roll call."""
    return _seconds("ACCEL_PLUGINS_LOST_SECONDS", 1.5)


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() not in ("", "0", "false", "off", "no")


def _seconds(name: str, default: float) -> float:
    text = os.environ.get(name) or default
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise SetupError(f"{name} is {text!r}. Set it to a positive number of seconds, or unset it.")
