"""Adds the device to torch, in its one privateuseone slot."""

from __future__ import annotations

import torch

from accel_plugins import SetupError
from accel_sim import device_module, driver, settings


def is_installed() -> bool:
    return _slot_owner() == "sim"


def check_installable() -> None:
    """Raise if the device can't be added to this process. Compiles it, but leaves torch as it is."""
    settings.validate()
    if _slot_owner() not in ("privateuseone", "sim"):
        raise _slot_taken(f"the {_slot_owner()!r} device")
    driver.load()


def install() -> None:
    """Add the device to torch, once. This must come before the process's first backward pass."""
    if is_installed():
        return
    if settings.device_count() == 0:
        raise SetupError(
            f"the sim device is off. Set {settings.COUNT} to the number of devices that you want."
        )
    check_installable()
    if not driver.start():
        raise _slot_taken("another package")
    torch.utils.rename_privateuse1_backend("sim")
    torch.utils.generate_methods_for_privateuse1_backend()
    for name in () if driver.has_streams else device_module.NEED_STREAMS:
        delattr(device_module, name)
    torch._register_device_module("sim", device_module)


def _slot_owner() -> str:
    return torch._C._get_privateuse1_backend_name()


def _slot_taken(owner: str) -> SetupError:
    return SetupError(
        f"sim needs torch's one privateuseone slot, but {owner} holds it. "
        "Use an environment without that vendor's package."
    )
