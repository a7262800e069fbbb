"""Opens the gates in ``torch.testing._internal``, which know only CUDA, XPU and HPU, to the target."""

from __future__ import annotations

import functools
import importlib
import unittest
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from accel_plugins.launch import Target

_INTERNAL = "torch.testing._internal"


def open_gates(target: Target) -> None:
    """Call this before any test module is imported, since those take the gates by name."""
    device_type, count = target.device_type, target.world_size
    if device_type != "cpu":
        _share_devices(target)
        dist.is_nccl_available = lambda: True  # the name that the tests are given for the target's backend
    common = importlib.import_module(f"{_INTERNAL}.common_distributed")

    def needs_devices(least: int, *_: object, **__: object) -> Callable[[Any], Any]:
        return unittest.skipIf(least > count, f"it needs {least} devices, and --world-size is {count}")

    common.skip_if_lt_x_gpu = common.requires_world_size = needs_devices  # type: ignore[attr-defined]
    vars(common).update(
        skip_if_no_gpu=needs_devices(1),
        at_least_x_gpu=lambda least: least <= count,
        requires_accelerator_dist_backend=lambda *_, **__: needs_devices(1),
        requires_nccl=lambda: needs_devices(1),
        # It asks for 8 ranks, but the tests that it guards use ranks 1 and 2.
        skip_if_small_worldsize=needs_devices(3),
        HAS_ACCELERATOR=device_type != "cpu",
    )
    dist.Backend.default_device_backend_map[device_type] = target.backend
    dist.get_default_backend_for_device = functools.partial(_name_on_torchs_list, target)  # type: ignore[assignment]
    fsdp = importlib.import_module(f"{_INTERNAL}.common_fsdp")
    vars(fsdp).update(DEVICE_TYPE=device_type, DISTRIBUTED_BACKEND=target.backend, DEVICE_COUNT=count)
    dtensor = importlib.import_module(f"{_INTERNAL}.distributed._tensor.common_dtensor")
    vars(dtensor).update(DEVICE_TYPE=device_type, PG_BACKEND=target.backend, DEVICE_COUNT=count)
    vars(dtensor).update(NUM_DEVICES=min(4, count), TEST_PRIVATEUSE1=device_type != "cpu")
    torch.accelerator.device_count = lambda: count
    generic = importlib.import_module(f"{_INTERNAL}.common_device_type")
    instantiate = generic.instantiate_device_type_tests
    vars(generic)["instantiate_device_type_tests"] = functools.partial(
        _for_the_device, device_type, instantiate
    )


def _for_the_device(
    device_type: str, instantiate: Callable[..., None], *arguments: Any, only_for: Any = None, **keywords: Any
) -> None:
    """A class that is for some accelerators is for this one."""
    if only_for not in ("cpu", ("cpu",), ["cpu"]):
        only_for, keywords = [device_type], keywords | {"allow_xpu": True}
    instantiate(*arguments, only_for=only_for, **keywords)


def _name_on_torchs_list(target: Target, device: torch.device | str) -> str:
    """``DTensorTestBase`` refuses any other. ``init_process_group`` is given the target's in its place."""
    return "nccl" if torch.device(device).type == target.device_type != "cpu" else "gloo"


def _share_devices(target: Target) -> None:
    """The tests give rank r the device r."""
    module, set_index = torch.get_device_module(target.device_type), torch.accelerator.set_device_index

    def set_device(device: Any, setter: Callable[[int], None] = set_index) -> None:
        index = device if isinstance(device, int) else torch.device(device).index
        setter(target.device_index(index or 0))

    def barrier(
        *arguments: Any, original: Any = dist.barrier, device_ids: Any = None, **keywords: Any
    ) -> Any:
        return original(
            *arguments, device_ids=device_ids and [*map(target.device_index, device_ids)], **keywords
        )

    if target.devices < target.world_size:
        dist.barrier = barrier  # type: ignore[assignment]
        torch.accelerator.set_device_index = torch.accelerator.set_device_idx = set_device  # type: ignore[assignment]
        if hasattr(module, "set_device"):
            vars(module)["set_device"] = functools.partial(set_device, setter=module.set_device)
