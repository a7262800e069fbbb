"""Lets the holder in which torch returns an SDK backend's Work answer as that Work would.

The caller keeps the holder, and not our Work, because only the holder keeps a Python object alive for C++.
"""

from __future__ import annotations

import functools
import re
import weakref
from typing import Any

from torch.distributed import ProcessGroup, Work

from accel_plugins.bridge.backend import EngineBackend, engine_backend
from accel_plugins.bridge.patches.group_methods import Method, replace_method
from accel_plugins.bridge.work import EngineWork, LastWork, is_registering

_held: weakref.WeakKeyDictionary[Work, EngineWork] = weakref.WeakKeyDictionary()
_backends: weakref.WeakKeyDictionary[ProcessGroup, EngineBackend | None] = weakref.WeakKeyDictionary()


def see_through_holders() -> None:
    # By their signatures, so that a method that a later release adds is covered too.
    names = [name for name in vars(ProcessGroup) if re.search(r"-> \S*\bWork\b", _signatures(name))]
    if "allreduce" not in names:
        raise KeyError("no signature of ProcessGroup.allreduce says that it returns a Work")
    for name in names:
        replace_method(name, _noting_what_is_held)
    for name in vars(EngineWork).keys() & vars(Work).keys():
        if not name.startswith("__") and name != "_pybind11_conduit_v1_":
            setattr(
                Work, name, _Forwarded(vars(Work)[name], name.replace("get_future", "get_ordered_future"))
            )


class _Forwarded:
    """A method of ``Work`` that goes to our Work if the object holds one, and is otherwise torch's own."""

    def __init__(self, original: Any, our_name: str) -> None:
        self._original, self._our_name = original, our_name

    def __get__(self, work: Work | None, owner: type) -> Any:
        if type(work) is Work and (ours := _held.get(work)) is not None:
            if self._our_name == "wait" and is_registering():
                return functools.partial(_wait, work, ours)
            return getattr(ours, self._our_name)
        return self._original.__get__(work, owner)


def _wait(holder: Work, work: EngineWork, timeout: Any = None) -> bool:
    try:
        return work.wait(timeout)
    finally:
        if all(operation.done for operation in work.operations()):
            Work.synchronize(holder)  # all that torch's own does is to take the holder out of the registry


def _signatures(name: str) -> str:
    return getattr(ProcessGroup, name).__doc__ or ""


def _noting_what_is_held(original: Method) -> Method:
    def method(group: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        stamp = LastWork.stamp
        holder = original(group, *args, **kwargs)
        if LastWork.stamp != stamp and (work := LastWork.take(since=stamp)) is not None:
            _note(group, holder, work)
        return holder

    return method


def _note(group: ProcessGroup, holder: Work, work: EngineWork) -> None:
    if (backend := _backends.get(group)) is None:
        backend = _backends[group] = engine_backend(group)
    # Another backend may have used one of our groups inside its own call.
    if holder is None or not (backend and any(work.turns is each.callbacks for each in backend.groups)):
        return
    _held[holder] = work
