"""The ``torch.backends`` hook, which adds the device at the end of ``import torch`` if it was asked for."""

import contextlib
import warnings

from accel_sim import settings


def add_device() -> None:
    """Install the device. An exception here would break the import."""
    if not settings.is_requested():
        return
    try:
        from accel_sim import runtime

        _import_other_backends()
        runtime.install()
    except Exception as error:
        warnings.warn(f"{settings.COUNT} is set, but there is no sim device: {error}", stacklevel=1)


def _import_other_backends() -> None:
    # Hooks run in no fixed order. A vendor's package claims privateuseone as it is imported, and if it came
    # second its exception would break `import torch`.
    from importlib.metadata import entry_points

    for entry in entry_points(group="torch.backends"):
        with contextlib.suppress(Exception):  # torch loads it again, and reports that
            entry.load()
