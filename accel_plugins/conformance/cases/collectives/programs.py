"""A small seeded sample of the programs that ``--explore`` draws."""

from __future__ import annotations

from collections.abc import Iterator

from accel_plugins.conformance.case import Case
from accel_plugins.conformance.cases.collectives.drawing import draw_program
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.playing import Player
from accel_plugins.conformance.setting import Needs, Setting

_PROGRAMS, _MOST_BYTES = 12, 1 << 18


def cases(setting: Setting) -> Iterator[Case]:
    for number in range(_PROGRAMS):
        # Without a plugin nothing is declared, so a refusal of any step is not a failure.
        needs = Needs() if setting.capabilities else Needs("all_reduce")
        yield Case(op="program", variant=f"random{number}", run=_run, needs=needs, patience=2)


def _run(context: Context) -> None:
    if not (program := draw_program(context.seed, context.setting, _MOST_BYTES)):
        context.skip("the backend declares too little for a program")
    Player().play(context, program)
