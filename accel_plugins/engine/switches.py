"""The environment variables that change what the engine does. Set them alike on all ranks."""

import os

from torch.distributed import DistBackendError


def checks_calls() -> bool:
    return _is_on("ACCEL_PLUGINS_CHECK")


def permit_derived(what: str) -> None:
    if _is_on("ACCEL_PLUGINS_NATIVE_ONLY"):
        raise DistBackendError(
            f"{what} is not native to this backend, and ACCEL_PLUGINS_NATIVE_ONLY forbids deriving it. "
            "Implement and declare it, or unset the variable."
        )


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() not in ("", "0", "false", "off", "no")
