"""Called on the ranks: lists the cases, and runs one."""

from __future__ import annotations

import contextlib
import re
import traceback
import warnings
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist

from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import Plugin
from accel_plugins.conformance import catalogue
from accel_plugins.conformance.calls import CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.cases.collectives.drawing import draw_program, is_allowed
from accel_plugins.conformance.context import Context, Skipped
from accel_plugins.conformance.operations import case_for, plain_call
from accel_plugins.conformance.outcome import Outcome
from accel_plugins.conformance.plan import Listed, RankOutcome, SuitePlan
from accel_plugins.conformance.playing import Player
from accel_plugins.conformance.program import Program, Step
from accel_plugins.conformance.script import write_script
from accel_plugins.conformance.setting import Setting
from accel_plugins.detection.routes import way_of
from accel_plugins.launch import Rank
from accel_plugins.launch.target import device_plugin
from accel_plugins.support.synchronizing import has_streams

_SEVERITY = ("wrong", "error", "skipped", "pass")
_PROGRAM, _EXPLORED_BYTES = Case(op="program"), 8 << 20


def list_cases(rank: Rank, plan: SuitePlan) -> list[Listed]:
    """Return the cases in the order in which they run. Ranks other than 0 return none."""
    if rank.rank != 0:
        return []
    modules = [(level, module) for level in plan.levels for module in catalogue.modules_of(level)]
    modules += [(plan.levels[0], module) for module in plan.modules]
    setting = _setting(rank, plan)
    listed: dict[str, Listed] = {}
    for level, module in modules:
        for case_id, case in _cases_in(rank, plan, module).items():
            # The user's case replaces one of the same id. Of the suite's own, that of the first level stays.
            if case_id not in listed or module in plan.modules or listed[case_id].level == level:
                declared = setting.declares(case.needs, case.ranks)
                call = plain_call(case)
                bare = replace(case, run=None, drive=None)
                listed[case_id] = Listed(
                    bare,
                    level,
                    module,
                    declared,
                    call,
                    bool(case.drive),
                    (call and _way(rank, call, case)) or "",
                )
    return sorted(listed.values(), key=lambda item: (plan.levels.index(item.level), item.is_driven))


def _way(rank: Rank, call: CallSpec, case: Case) -> str:
    """Say how a plain call of this dtype and reduce op goes, at a middling size."""
    needs, is_typical = case.needs, call.shape == (512,) and not (case.ranks or case.skip)
    if not (
        is_typical and isinstance(rank.plugin, Plugin) and rank.world_size > 1 and not rank.target.islands
    ):
        return ""
    return way_of(
        rank.plugin, rank.device.type, rank.world_size, needs.op, call.dtype, call.reduce_op, call.nbytes
    ).kind


def find_drives(rank: Rank, plan: SuitePlan, modules: Mapping[str, str]) -> dict[str, Any]:
    """Return the ``drive`` of each case, given by its id with its module. No code goes through the store."""
    return {case_id: _cases_in(rank, plan, module)[case_id].drive for case_id, module in modules.items()}


def warm_up(rank: Rank, plan: SuitePlan, module: str) -> None:
    _cases_in(rank, plan, module)


def run_case(rank: Rank, plan: SuitePlan, module: str, case_id: str, serial: int) -> RankOutcome:
    case = _cases_in(rank, plan, module).get(case_id)
    if case is None:
        raise SetupError(
            f"rank {rank.rank} lacks the case {case_id}. Install the same software on all hosts."
        )
    return _run(rank, plan, case, serial)


def run_call(
    rank: Rank, plan: SuitePlan, call: CallSpec, ranks: tuple[int, ...] | None, serial: int
) -> RankOutcome:
    """Run the case for any call, listed or not."""
    return _run(rank, plan, case_for(call, ranks), serial)


def draw(rank: Rank, plan: SuitePlan, seed: int, is_over: bool) -> tuple[Program, bool]:
    """Under a launcher the commands' clocks differ, so each goes by what rank 0's has said."""
    return draw_program(seed, _setting(rank, plan), _EXPLORED_BYTES) if rank.rank == 0 else (), is_over


def run_program(rank: Rank, plan: SuitePlan, program: Program, serial: int) -> RankOutcome:
    if not all(is_allowed(step, _setting(rank, plan)) for step in program) or not program:
        return RankOutcome(Outcome("skipped", "the backend declares too little for this program"))
    return _run(rank, plan, replace(_PROGRAM, run=partial(Player().play, program=program)), serial)


def script_for(rank: Rank, plan: SuitePlan, program: Program | Step, heading: str, in_process: bool) -> str:
    """A single step gets the data that ``run_call`` gives it."""
    if rank.rank != 0:
        return ""
    case, steps = (
        (case_for(program.call, program.ranks), (program,))
        if isinstance(program, Step)
        else (_PROGRAM, program)
    )
    return write_script(_world(rank, plan, case.id, 0), steps, heading, in_process)


def good_call(
    rank: Rank, plan: SuitePlan, op: str, ranks: tuple[int, ...] | None, serial: int
) -> RankOutcome:
    """Make a plain call, to see whether the group is still usable."""
    call = CallSpec(op, shape=(128,), form="ring" if op == "send" else "")
    return _run(rank, plan, case_for(call, ranks, variant=f"check{serial}"), serial)


def _world(rank: Rank, plan: SuitePlan, case_id: str, serial: int) -> Context:
    assert dist.group.WORLD is not None
    return Context(
        process=rank,
        setting=_setting(rank, plan),
        group=dist.group.WORLD,
        ranks=tuple(range(rank.world_size)),
        seed=zlib.crc32(f"{plan.seed}{case_id}".encode()),
        store=dist.PrefixStore(f"case{serial}", rank.store),
    )


def _run(rank: Rank, plan: SuitePlan, case: Case, serial: int) -> RankOutcome:
    assert case.run is not None
    world = _world(rank, plan, case.id, serial)
    interruption = None
    try:
        with _schedules(rank)[case.schedule]() if case.schedule else contextlib.nullcontext():
            if context := world.within(case.ranks):
                case.run(context)
    except Skipped as reason:
        interruption = Outcome("skipped", str(reason), str(reason))
    except AssertionError as error:
        interruption = Outcome("wrong", str(error).strip() or "an assertion failed", *_explain(error))
    except BaseException as error:  # torch's CheckpointException is no Exception
        interruption = Outcome("error", f"{type(error).__name__}: {error}".strip(), *_explain(error))
    findings = [*world.findings, *filter(None, [interruption]), Outcome("pass")]
    worst = min(findings, key=lambda finding: _SEVERITY.index(finding.verdict))
    if worst.verdict != "pass":
        rank.state["buffers of the last failure"] = world.keep
    is_member = case.ranks is None or rank.rank in case.ranks
    stood_by = case.needs.op == "transfer" and not any(kept != [] for kept in world.keep)
    return RankOutcome(worst, interruption is not None, took_part=is_member and not stood_by)


def _explain(error: BaseException) -> tuple[str, str]:
    """Return the cause, which is the message without its numbers, and the traceback."""
    first_line = str(error).strip().partition("\n")[0]
    cause = re.sub(r"\b\d+(, \d+)*\b", "N", re.sub(r"[\x00-\x1f]", " ", first_line))[:200]
    return f"{type(error).__name__}: {cause}", "".join(traceback.format_exception(error))


def _setting(rank: Rank, plan: SuitePlan) -> Setting:
    if "setting" not in rank.state:
        warnings.filterwarnings("ignore", category=FutureWarning)  # the suite calls old names on purpose
        rank.state["setting"] = Setting(
            world_size=rank.world_size,
            device_type=rank.device.type,
            capabilities=rank.plugin.capabilities if rank.plugin else None,
            strict=isinstance(rank.plugin, Plugin),
            dtypes=plan.dtypes,
            has_streams=has_streams(rank.device),
            known_faults=plan.known_faults,
            seed=plan.seed,
            huge=plan.huge,
        )
    return rank.state["setting"]


def _cases_in(rank: Rank, plan: SuitePlan, module: str) -> dict[str, Case]:
    if module not in rank.state:
        rank.state[module] = catalogue.cases_in(module, _setting(rank, plan), list(_schedules(rank)))
    return rank.state[module]


def _schedules(rank: Rank) -> Mapping[str, Callable[[], Any]]:
    host = device_plugin(rank.device.type, rank.plugin)
    return host.stream_schedules() if host else {}
