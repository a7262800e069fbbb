"""Has torch read a replaced backend's name as that of its replacement."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import Backend, distributed_c10d
from torch.distributed.constants import default_pg_timeout

from accel_plugins.bridge.replacement import replacements, served_by


def redirect_requests() -> None:
    """c10d reads every name, a default too, through ``Backend(name)``. That outlasts vendors' patches."""
    normalise = Backend.__new__

    def __new__(cls: type[Backend], name: str) -> str:
        name = normalise(cls, name)
        if torch.compiler.is_dynamo_compiling():  # it traces `get_backend`, and can't look at a frame
            return name
        # A framework's own `Backend("gloo") == "gloo"` must stay true.
        return served_by(name) if sys._getframe(1).f_globals is vars(distributed_c10d) else name

    Backend.__new__ = staticmethod(__new__)  # type: ignore[assignment]
    split_group = distributed_c10d.split_group

    @functools.wraps(split_group)
    def split_served_group(*args: Any, **kwargs: Any) -> Any:
        """This one compares the name, as it was given, with the parent's."""
        call = inspect.signature(split_group).bind(*args, **kwargs)
        if backend := call.arguments.get("backend"):
            call.arguments["backend"] = served_by(backend)
        return split_group(*call.args, **call.kwargs)

    _install(split_served_group)


def allow_monitored_barrier() -> None:
    gloo_only = distributed_c10d.monitored_barrier

    @functools.wraps(gloo_only)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        is_member = group != dist.GroupMember.NON_GROUP_MEMBER
        if not (is_member and dist.get_backend(group) == replacements().get("gloo")):
            return gloo_only(group, timeout, wait_all_ranks)
        timeout = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
        timeout = default_pg_timeout if timeout is None else timeout
        group = group or dist.group.WORLD
        return group.monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)

    _install(monitored_barrier)


def _install(function: Callable[..., Any]) -> None:
    for module in (distributed_c10d, dist):
        setattr(module, function.__name__, function)
