"""``ACCEL_PLUGINS_REPLACE``: which backend serves a request for another."""

from __future__ import annotations

import functools
import logging
import os

import torch
from torch.distributed import Backend

from accel_plugins.api.errors import SetupError
from accel_plugins.loading.registry import REPLACE_VARIABLE, registry


def is_requested() -> bool:
    return bool(os.environ.get(REPLACE_VARIABLE, "").strip())


def replacements() -> dict[str, str]:
    """Return the backend that serves each replaced one.

    :raises SetupError: If the variable's value is wrong.
    """
    return _parse(os.environ[REPLACE_VARIABLE]) if is_requested() else {}


def served_by(request: str) -> str:
    """Return what serves a request for a backend, or for a list such as ``"cpu:gloo,cuda:nccl"``."""
    table, lowered = replacements(), request.lower()
    pairs = [item.split(":") for item in lowered.split(",")]
    if lowered in table:
        served = table[lowered]
    elif all(len(pair) == 2 for pair in pairs) and any(name in table for _, name in pairs):
        served = _replace_in_list(request, pairs, table)
    else:
        return request  # if it is malformed, torch says so
    _log_once(", and ".join(f"{old} with {new}" for old, new in table.items()))
    return served


@functools.cache
def _log_once(pairs: str) -> None:
    logging.getLogger("accel_plugins").warning("%s serves %s.", REPLACE_VARIABLE, pairs)


@functools.cache
def _parse(value: str) -> dict[str, str]:
    pairs = [[name.strip() for name in item.split("=")] for item in value.lower().split(",")]
    try:
        if any(len(pair) != 2 or not all(pair) for pair in pairs):
            raise SetupError("write pairs of backends, such as 'gloo=shm,nccl=acme'.")
        if len(dict(pairs)) != len(pairs):
            raise SetupError("a backend is replaced twice. Keep one of the pairs.")
        table = {old: new for old, new in pairs if old != new}
        for old, new in pairs:
            _check_pair(old, new, table)
    except SetupError as error:
        raise SetupError(f"{REPLACE_VARIABLE} is {value!r}: {error}") from None
    return table


def _check_pair(old: str, new: str, table: dict[str, str]) -> None:
    if Backend.UNDEFINED in (old, new):
        raise SetupError(f"{Backend.UNDEFINED!r} is no backend. Name the default one, such as gloo.")
    if not (_is_known_to_torch(old) or registry.named(old) or registry.is_blocked(old)):
        registry.find(old)  # raises, with the names that there are
    if not _is_known_to_torch(new):
        registry.find(new)
        raise SetupError(f"torch doesn't know the backend {new!r}. Install or import its package.")
    # torch reads a name several times on its way, so a replacement must stand for itself.
    if new in table:
        raise SetupError(f"{new} both serves {old} and is replaced. Name the backend that is to serve each.")


def _is_known_to_torch(name: str) -> bool:
    if load_entry_point := getattr(Backend, "_ensure_backend_registered", None):  # from torch 2.14
        load_entry_point(name)
    return name in Backend.backend_list


def _replace_in_list(request: str, pairs: list[list[str]], table: dict[str, str]) -> str:
    backends: dict[str, str] = {}
    for device, name in pairs:
        if name in table:
            name = table[name]
            device = _device_for(name, device)
        if backends.setdefault(device, name) != name:
            raise SetupError(
                f"under {REPLACE_VARIABLE}, {request!r} asks for both {backends[device]} and {name} "
                f"on {device}. Replace both of its backends with the same one."
            )
    return ",".join(map(":".join, backends.items()))


def _device_for(backend: str, device: str) -> str:
    """A replacement that can't take the listed device's tensors brings its own device."""
    served = Backend.backend_capability[backend]
    is_renamed = device == torch._C._get_privateuse1_backend_name()
    return device if device in served or (is_renamed and "privateuseone" in served) else served[0]
