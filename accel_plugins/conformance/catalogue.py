"""Collects the cases from the suite's modules and the user's."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist

from accel_plugins.api.errors import SetupError
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.setting import Setting

_CAN_REORDER_RANKS = "sort_ranks" in inspect.signature(dist.new_group).parameters


def modules_of(level: str) -> list[str]:
    package = importlib.import_module(f"{__package__}.cases.{level.replace('-', '_')}")
    names = [f"{package.__name__}.{module.name}" for module in pkgutil.iter_modules(package.__path__)]
    return [name for name in names if hasattr(importlib.import_module(name), "cases")]


def cases_in(module: str, setting: Setting, schedules: Sequence[str]) -> dict[str, Case]:
    """Return a module's cases by id, each with its reason if it can't run here."""
    try:
        cases = list(importlib.import_module(module).cases(setting))
    except Exception as error:
        raise SetupError(f"calling {module}.cases(setting) failed: {error!r}") from error
    for case in cases:
        if not isinstance(case, Case) or (case.run is None) == (case.drive is None):
            raise SetupError(f"{module}.cases gave {case!r}. Yield Case(op=..., variant=..., run=...).")
    scheduled = [each for case in cases for each in _under_schedules(case, schedules)]
    return {case.id: _with_obstacle(case, setting) for case in scheduled}


def _under_schedules(case: Case, schedules: Sequence[str]) -> Iterator[Case]:
    if case.uses_streams and schedules:
        yield from (replace(case, schedule=name) for name in schedules)
    else:
        yield case


def _with_obstacle(case: Case, setting: Setting) -> Case:
    if case.uses_streams and not setting.has_streams:
        return replace(case, skip=f"{setting.device_type} has no streams")
    if case.needs.dtype is not None and case.needs.dtype not in setting.dtypes:
        return replace(case, skip=f"{setting.device_type} can't hold {case.needs.dtype}")
    if case.ranks and max(case.ranks) >= setting.world_size:
        return replace(case, skip=f"it needs {max(case.ranks) + 1} ranks")
    if case.ranks and list(case.ranks) != sorted(case.ranks) and not _CAN_REORDER_RANKS:
        return replace(case, skip=f"torch {torch.__version__} sorts the ranks of every group")
    return case
