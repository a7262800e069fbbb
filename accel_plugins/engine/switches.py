"""The environment variables that change what the engine does. Set them alike on all ranks."""

import contextlib
import math
import os

from accel_plugins.api.errors import SetupError


def check_setting() -> bool | None:
    """Say whether the user wants calls compared before they run, or not at all, or ``None`` for neither."""
    return _is_on("ACCEL_PLUGINS_CHECK") if os.environ.get("ACCEL_PLUGINS_CHECK") else None


def handles_failures() -> bool:
    """Say whether the program has told torch's NCCL, and so us, not to end the process on a failure."""
    return os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") in ("0", "2")


def forbids_deriving() -> bool:
    return _is_on("ACCEL_PLUGINS_NATIVE_ONLY")


def connects_eagerly() -> bool:
    return _is_on("ACCEL_PLUGINS_EAGER")


def stall_seconds() -> float:
    """Return how long an operation may run before it is logged."""
    return _seconds("ACCEL_PLUGINS_STALL_SECONDS", 60)


def lost_seconds() -> float | None:
    """Return how long a rank may be silent before that alone makes it lost, if the user has said so."""
    return _seconds("ACCEL_PLUGINS_LOST_SECONDS", 0) if os.environ.get("ACCEL_PLUGINS_LOST_SECONDS") else None


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() not in ("", "0", "false", "off", "no")


def _seconds(name: str, default: float) -> float:
    text = os.environ.get(name) or default
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise SetupError(f"{name} is {text!r}. Set it to a positive number of seconds, or unset it.")
