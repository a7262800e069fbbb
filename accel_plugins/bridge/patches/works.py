"""Lets the holder in which torch returns an SDK backend's Work answer as that Work would.

The caller keeps the holder, and not our Work, because only the holder keeps a Python object alive for C++.
"""

from __future__ import annotations

import functools
import re
import weakref
from typing import Any

from torch.distributed import ProcessGroup, Work

from accel_plugins.bridge.backend import engine_backend
from accel_plugins.bridge.patches.group_methods import Method, replace_method
from accel_plugins.bridge.work import EngineWork, LastWork, is_registering
from accel_plugins.engine.group.group import Group

_engine_groups: weakref.WeakKeyDictionary[ProcessGroup, list[Group]] = weakref.WeakKeyDictionary()


class _Link(weakref.ref):
    """Refers to a holder, and leads from it to the Work inside, which owns this. A table would be slower."""

    __slots__ = ("work",)
    work: weakref.ref[EngineWork]


def see_through_holders() -> None:
    # By their signatures, so that a method that a later release adds is covered too.
    names = [name for name in vars(ProcessGroup) if re.search(r"-> \S*\bWork\b", _signatures(name))]
    if "allreduce" not in names:
        raise KeyError("no signature of ProcessGroup.allreduce says that it returns a Work")
    for name in names:
        replace_method(name, _noting_what_is_held)
    for name in vars(EngineWork).keys() & vars(Work).keys():
        if not name.startswith("__") and name != "_pybind11_conduit_v1_":
            our_name = "get_ordered_future" if name == "get_future" else name
            setattr(Work, name, _Forwarded(vars(Work)[name], our_name))


class _Forwarded:
    """A method of ``Work`` that goes to our Work if the object holds one, and is otherwise torch's own."""

    def __init__(self, original: Any, our_name: str) -> None:
        self._original, self._our_name = original, our_name

    def __get__(self, work: Work | None, owner: type) -> Any:
        for link in weakref.getweakrefs(work):
            if type(link) is _Link:
                if self._our_name == "wait" and is_registering():
                    return functools.partial(_wait, work, link.work())
                return getattr(link.work(), self._our_name)
        return self._original.__get__(work, owner)


def _wait(holder: Any, work: Any, timeout: Any = None) -> bool:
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
        if LastWork.stamp != stamp and holder is not None and (made := LastWork.take(since=stamp)):
            _link(group, holder, made)
        return holder

    return method


def _link(group: ProcessGroup, holder: Work, made: weakref.ref[EngineWork]) -> None:
    if (ours := _engine_groups.get(group)) is None:
        backend = engine_backend(group)
        ours = _engine_groups[group] = backend.groups if backend else []
    # Another backend may have used one of our groups inside its own call.
    if (work := made()) is not None and work.group in ours:
        work.links.append(link := _Link(holder))
        link.work = made
