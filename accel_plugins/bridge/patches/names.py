"""Gives the truth to code that asks for a group's backend by name."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed import ProcessGroup

from accel_plugins.bridge.backend import engine_backend
from accel_plugins.bridge.patches.group_methods import Method, replace_method


def name_our_backends() -> None:
    def repair(original: Method) -> Method:
        def name(self: ProcessGroup) -> str:
            torchs = original(self)
            return backend.name if torchs == "custom" and (backend := engine_backend(self)) else torchs

        return name

    for method in ("name", "_get_backend_name"):
        replace_method(method, repair)


def place_tensors_without_shards() -> None:
    from torch.distributed._shard.sharded_tensor.api import _SHARDED_OPS

    original = _SHARDED_OPS[getter := torch.Tensor.device.__get__]  # type: ignore[attr-defined]

    def device(types: Any, args: Any, kwargs: Any, group: Any) -> torch.device:
        backend = engine_backend(group) if type(group) is ProcessGroup else None
        if backend is None or args[0].local_shards():
            return original(types, args, kwargs, group)
        return backend.groups[-1].info.device

    _SHARDED_OPS[getter] = device
