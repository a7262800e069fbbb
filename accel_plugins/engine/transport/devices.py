"""What torch can do with a device, and how one of the engine's threads takes it."""

from __future__ import annotations

import functools

import torch


def is_accelerator(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return device.type != "cpu" and accelerator is not None and accelerator.type == device.type


@functools.cache
def has_streams(device: torch.device) -> bool:
    if not is_accelerator(device):
        return False
    try:
        torch.Stream(device).record_event()
    except (RuntimeError, NotImplementedError):
        return False
    return True


def make_current(device: torch.device) -> None:
    """Give one of the engine's threads the group's device."""
    if is_accelerator(device) and device.index not in (None, torch.accelerator.current_device_index()):
        torch.accelerator.set_device_index(device.index)
