"""The environment variables that change what the engine does. Set them alike on all ranks."""

import os


def checks_calls() -> bool:
    return _is_on("ACCEL_PLUGINS_CHECK")


def forbids_deriving() -> bool:
    return _is_on("ACCEL_PLUGINS_NATIVE_ONLY")


def connects_eagerly() -> bool:
    return _is_on("ACCEL_PLUGINS_EAGER")


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() not in ("", "0", "false", "off", "no")
