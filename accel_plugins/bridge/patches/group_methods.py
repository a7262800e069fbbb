"""Repairs of single ``ProcessGroup`` methods. A group without an SDK backend gets torch's own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch._C._distributed_c10d import Backend
from torch.distributed import BarrierOptions, GatherOptions, ProcessGroup

from accel_plugins.bridge.backend import engine_backend, unwrap
from accel_plugins.support import torch_internals

Method = Callable[..., Any]


class _Replaced:
    """Subclasses keep torch's own method: pybind11 would take ours for an override, and never return."""

    def __init__(self, original: Any, replacement: Method) -> None:
        self._original, self._replacement = original, functools.wraps(original)(replacement)
        torch_internals.hide_from_dynamo(replacement)

    def __get__(self, group: ProcessGroup | None, owner: type) -> Any:
        return (self._replacement if owner is ProcessGroup else self._original).__get__(group, owner)


class _Returning(Backend):
    """Has torch put a Work in its holder, which it does only for what a backend's method returns."""

    def __init__(self, work: Any) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        self.barrier = lambda options: work


def replace_method(name: str, repair: Callable[[Method], Method]) -> None:
    setattr(ProcessGroup, name, _Replaced(vars(ProcessGroup)[name], repair(getattr(ProcessGroup, name))))


def forward_gather_single() -> None:
    def repair(original: Method) -> Method:
        def gather_single(self: ProcessGroup, output: Any, input: Any, opts: Any = None) -> Any:
            if (backend := unwrap(self, input.device)) is None:
                return original(self, output, input, opts or GatherOptions())
            work = backend.gather_single(output, input, opts or GatherOptions())
            return Backend.barrier(_Returning(work), BarrierOptions())  # type: ignore[attr-defined]

        return gather_single

    for name in vars(ProcessGroup).keys() & {"gather_single", "gather_into_tensor"}:
        replace_method(name, repair)


def guard_split_group() -> None:
    def repair(original: Method) -> Method:
        def split_group(
            self: ProcessGroup,
            ranks: list[int],
            timeout: Any = None,
            opts: Any = None,
            *rest: Any,
            **more: Any,
        ) -> Any:
            if (backend := engine_backend(self)) is None:
                return original(self, ranks, timeout, opts, *rest, **more)
            backend.split_options, opts = opts, opts if isinstance(opts, Backend.Options) else None
            if self.rank() in ranks:
                return original(self, ranks, timeout, opts, *rest, **more)
            others = [
                device
                for device in more.get("device_types") or self._device_types
                if not unwrap(self, device)
            ]
            if others and self.name() != backend.name:  # NCCL needs every rank to take part
                original(self, ranks, timeout, opts, *rest, **{**more, "device_types": others})
            return None

        return split_group

    replace_method("split_group", repair)
