"""Replies as JSON, for the store. Anybody who can reach its port can write there, so nothing is pickled."""

from __future__ import annotations

import dataclasses
import enum
import json
import pkgutil
import zlib
from typing import Any

_CONTAINERS: dict[str, Any] = {each.__name__: each for each in (list, tuple, set, frozenset, dict)}
_PACKAGE = "accel_plugins."
_MOST_BYTES = 1 << 30


def dumps(value: object) -> bytes:
    """Take plain values, containers, and the SDK's own dataclasses, named tuples and enums."""
    # A TCPStore takes at most 8 MiB, and the list of all cases is longer.
    return zlib.compress(json.dumps(_encode(value)).encode())


def loads(data: bytes) -> Any:
    """:raises ValueError: If the data is not from ``dumps``."""
    try:
        return _decode(json.loads(zlib.decompressobj().decompress(data, _MOST_BYTES)))
    except (AttributeError, ImportError, TypeError, RecursionError, zlib.error) as error:
        raise ValueError(f"it is no reply of this release: {error}") from None


def _encode(value: Any) -> Any:
    kind = type(value)
    if kind.__module__.startswith(_PACKAGE) and _is_record(kind):
        if isinstance(value, enum.Enum):
            fields = [value.value]
        elif isinstance(value, tuple):
            fields = list(value)
        else:
            fields = [(each.name, getattr(value, each.name)) for each in dataclasses.fields(value)]
        return [f"{kind.__module__}:{kind.__qualname__}", *map(_encode, fields)]
    if value is None or isinstance(value, str | int | float):
        return value
    for name, container in _CONTAINERS.items():
        if isinstance(value, container):
            return [name, *map(_encode, value.items() if container is dict else value)]
    raise TypeError(f"a {kind.__qualname__} can't be sent to the other ranks' commands")


def _decode(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    name, *encoded = data
    items = [*map(_decode, encoded)]
    if name in _CONTAINERS:
        return _CONTAINERS[name](items)
    is_ours = name.startswith(_PACKAGE) and "__" not in name
    kind = pkgutil.resolve_name(name) if is_ours else None
    if not (isinstance(kind, type) and kind.__module__.startswith(_PACKAGE) and _is_record(kind)):
        raise ValueError(f"{name!r} is none of the SDK's records")
    if not dataclasses.is_dataclass(kind):
        return kind(*items)
    record, fields = object.__new__(kind), dict(items)  # so that none of its code runs
    for field in dataclasses.fields(kind):
        object.__setattr__(record, field.name, fields.get(field.name))
    return record


def _is_record(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum) or hasattr(kind, "_fields")
