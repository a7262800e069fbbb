"""Gives torch an allocator for symmetric memory when a program first asks for one, since that is C++."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_c10d import _resolve_process_group, _SymmetricMemory

from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import Plugin
from accel_plugins.bridge.backend import engine_backend, live_backends
from accel_plugins.support import torch_internals

_lock = threading.Lock()
_registered: set[str] = set()
_libraries: list[torch.library.Library] = []


def register_on_first_use() -> None:
    def of_empty(size: Any, stride: Any, dtype: Any, device: Any, *rest: Any, **more: Any) -> torch.device:
        return torch.device(device)

    def of_rendezvous(tensor: torch.Tensor, *rest: Any, **more: Any) -> torch.device:
        return tensor.device

    for name, device_of in (("empty_strided_p2p", of_empty), ("rendezvous", of_rendezvous)):
        setattr(_SymmetricMemory, name, staticmethod(_retrying(getattr(_SymmetricMemory, name), device_of)))


def add_reductions() -> None:
    _libraries.append(library := torch.library.Library("symm_mem", "IMPL"))
    for name in ("one_shot_all_reduce", "two_shot_all_reduce_"):
        for key in ("CPU", "PrivateUse1"):
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"symm_mem::{name}", key):
                library.impl(name, functools.partial(_reduce, name), key)
    torch_internals.hide_from_dynamo(_reduce)


def _retrying(original: Callable[..., Any], device_of: Callable[..., torch.device]) -> Callable[..., Any]:
    """A device that has an allocator, or no SDK backend, gets what torch gives."""

    @functools.wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return original(*arguments, **options)
        except RuntimeError as error:
            device_type = device_of(*arguments, **options).type
            if "does not support device type" not in str(error) or not _plugins_for(device_type):
                raise
        _register(device_type)
        return original(*arguments, **options)

    return call


def _register(device_type: str) -> None:
    from accel_plugins.one_sided import extension, symmetric

    find_plugin = functools.partial(_find_plugin, device_type)
    find_plugin()  # a refusal needs no compiler
    allocator = symmetric.Allocator(device_type, find_plugin, functools.partial(_find_peers, device_type))
    with _lock:  # ranks may be threads
        if device_type not in _registered:
            extension.load().register_allocator(torch.device(device_type), allocator)
            _registered.add(device_type)


def _plugins_for(device_type: str) -> list[Plugin]:
    plugins = [group.plugin for backend in live_backends() for group in backend.groups]
    return [each for each in plugins if each.device_type == device_type or each.any_device]


def _find_plugin(device_type: str) -> Plugin:
    """That of the oldest group which can share memory on this type of device."""
    plugins = _plugins_for(device_type)
    for plugin in plugins:
        if plugin.capabilities.shares_memory and plugin.device_type == device_type:
            return plugin
    names = " or ".join(sorted({repr(each.name) for each in plugins}))
    raise SetupError(
        f"symmetric memory can't be used on {device_type}, since "
        + (
            f"backend {names} has no memory there that peers can map. It would need "
            if names
            else "no group has a backend with "
        )
        + "`Communicator.share_memory`, and `shares_memory` in its capabilities."
    )


def _find_peers(device_type: str, group_name: str) -> Any:
    device = torch.device(device_type)
    named = [each for each in live_backends() if each.groups[0].info.name == group_name]
    try:
        backend = engine_backend(_resolve_process_group(group_name))  # type: ignore[arg-type]
    except RuntimeError:
        if len(named) != 1:
            raise
        (backend,) = named  # from create_group, so torch doesn't know it
    if backend is None or (peers := backend.peers(device)).group.info.device.type != device_type:
        raise SetupError(
            f"symmetric memory can't be used in the group {group_name!r}, since it has no backend for "
            f"{device_type} that is built with the SDK."
        )
    return peers


def _reduce(name: str, input: torch.Tensor, reduce_op: str, group_name: str) -> torch.Tensor:
    from accel_plugins.one_sided import reductions

    return getattr(reductions, name)(_find_peers(input.device.type, group_name), input, reduce_op)
