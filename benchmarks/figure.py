"""A measured figure and its target."""

from __future__ import annotations

import math
from dataclasses import dataclass

KIB, MIB, GIB = 2**10, 2**20, 2**30


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    unit: str = "x"
    at_least: float = -math.inf
    at_most: float = math.inf

    @property
    def met(self) -> bool:
        return self.at_least <= self.value <= self.at_most

    def __str__(self) -> str:
        verdict, target = "met" if self.met else "MISSED", ""
        if self.at_least > -math.inf:
            target = f" (target: at least {self.at_least:g}{self.unit})"
        elif self.at_most < math.inf:
            target = f" (target: at most {self.at_most:g}{self.unit})"
        else:
            verdict = ""
        return f"{verdict:7} {self.what}: {self.value:.2f}{self.unit}{target}"
