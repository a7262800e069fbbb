"""Imported in each rank: wraps the functions of ``torch.distributed``, so that a fault can be switched on."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from accel_plugins.conformance.covering import Row
from accel_plugins.launch import Rank
from power.faults import Fault
from power.sighting import FUNCTIONS, Sighting, sight
from power.spoils import SPOILS, Ended

_fault: Fault | None = None
#: While this is a list, each call is noted in it.
seen: list[tuple[str, Row]] | None = None
#: Inside a coalescing manager: the form and mode that it gives its calls, and their spoils.
_manager: tuple[Row, list[Callable[[], None]]] | None = None
_originals: dict[Any, Any] = {}


class _Spoiling:
    """Stands for a work, and runs a function once it has been waited for."""

    def __init__(self, work: Any, then: Callable[[], None]) -> None:
        self._work, self._then = work, [then]

    def wait(self, *arguments: Any, **keywords: Any) -> Any:
        result = self._work.wait(*arguments, **keywords)
        while self._then:
            self._then.pop()()
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def switch(rank: Rank, fault: Fault | None) -> None:
    global _fault
    _fault = fault


def _spoiler(sighting: Sighting) -> Callable[[], None] | None:
    if seen is not None:
        seen.append((sighting.op, sighting.row))
    if _fault is None or not _fault.matches(sighting.op, sighting.row):
        return None
    if not (spoil := SPOILS[_fault.spoil]).can_change(sighting.op, sighting.row):
        return None
    ended = Ended(sighting.outputs, [output.clone() for output in sighting.outputs], sighting.inputs)
    return torch.inference_mode()(lambda: spoil.apply(ended))


def _wrap(name: str) -> None:
    function = getattr(dist, name)
    signature = inspect.signature(function)

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if seen is None and (_fault is None or _fault.op != FUNCTIONS[name][0]):
            return function(*arguments, **keywords)
        (bound := signature.bind(*arguments, **keywords)).apply_defaults()
        sighting = sight(name, bound.arguments)
        if sighting and _manager:
            sighting = replace(sighting, row=sighting.row | _manager[0])
        spoil = _spoiler(sighting) if sighting else None
        result = function(*arguments, **keywords)
        if spoil is None:
            return result
        if _manager:
            _manager[1].append(spoil)
        elif isinstance(result, list):
            return [*result[:-1], _Spoiling(result[-1], lambda: _after(result[:-1], spoil))]
        elif hasattr(result, "wait"):
            return _Spoiling(result, spoil)
        else:
            spoil()
        return result

    _originals[wrapper] = function
    setattr(dist, name, wrapper)


def _after(works: list[Any], spoil: Callable[[], None]) -> None:
    for work in works:
        work.wait()
    spoil()


@contextlib.contextmanager
def _coalescing_manager(group: Any = None, device: Any = None, async_ops: bool = False) -> Iterator[Any]:
    global _manager
    row = {"form": "manager_on_device" if device else "manager", "mode": "async" if async_ops else "blocking"}
    spoils: list[Callable[[], None]] = []

    def spoil_all() -> None:
        while spoils:
            spoils.pop()()

    _manager = (row, spoils)
    try:
        with dist.distributed_c10d._coalescing_manager(group, device, async_ops) as manager:
            yield _Spoiling(manager, spoil_all)
    finally:
        _manager = None
    if not async_ops:
        spoil_all()


def _message(op: Any, *arguments: Any, **keywords: Any) -> Any:
    """``P2POp`` accepts only torch's own ``isend`` and ``irecv``."""
    return dist.distributed_c10d.P2POp(_originals.get(op, op), *arguments, **keywords)


for _name in filter(vars(dist).__contains__, FUNCTIONS):
    _wrap(_name)
vars(dist).update(_coalescing_manager=_coalescing_manager, P2POp=_message)
