"""Whether a device has streams, and how to wait for it, whichever of torch's ways it has."""

from __future__ import annotations

import functools

import torch


def is_accelerator(device: torch.device) -> bool:
    accelerator = None if device.type == "cpu" else torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


@functools.cache
def has_streams(device: torch.device) -> bool:
    if not is_accelerator(device):
        return False
    try:
        (stream := torch.Stream(device)).record_event()
    except (RuntimeError, NotImplementedError):
        return False
    # A device made with torch's Python hook only pretends: it gives the same stream to all who ask.
    return stream != torch.Stream(device)


def synchronize(device: torch.device) -> None:
    """Return once all that is queued on the device has ended."""
    if device.type != "cpu":
        getattr(torch.get_device_module(device.type), "synchronize", synchronize_accelerator)()


def synchronize_accelerator(device: torch.device | str | int | None = None) -> None:
    """For a device whose module has no ``synchronize``. One that torch can't wait for queues nothing."""
    try:
        if torch.accelerator.current_accelerator() is not None:
            torch.accelerator.synchronize(device)
    except RuntimeError as error:
        if "doesn't support" not in str(error):
            raise
