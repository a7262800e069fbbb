"""Covering arrays: few rows that between them hold every valid pair, or triple, of values.

The rows become case ids, which stored reports name, so the same input must give the same rows for ever.
No library promises that, or knows of values that hide the others in their row.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

#: A value for each dimension, or for some of them.
Row = dict[str, str]
Choice = tuple[str, str]


@dataclass(frozen=True)
class Space:
    """The values of each dimension, and which of them go together.

    :param allows: Says whether the values that a row has so far go together.
    :param hiding: Values that keep the rest of their row from being tested, as an empty tensor does. Such a
        row counts only for the combinations that have the value.
    :param costly: Values that are taken only where they cover something new.
    """

    dimensions: Mapping[str, Sequence[str]]
    allows: Callable[[Row], bool]
    hiding: Collection[Choice] = ()
    costly: Collection[Choice] = ()

    def complete(self, row: Row, merit: Callable[[Row, Choice], float] = lambda *_: 0) -> Row | None:
        """Fill in the other dimensions, each with its best value. ``None`` if no valid row has these."""
        if not self.allows(row):
            return None
        name = next((name for name in self.dimensions if name not in row), None)
        if name is None:
            return row
        choices = [(name, value) for value in self.dimensions[name]]
        for _, value in sorted(choices, key=lambda choice: (choice in self.hiding, -merit(row, choice))):
            if whole := self.complete({**row, name: value}, merit):
                return whole
        return None


def covering_rows(space: Space, strength: int) -> Iterator[Row]:
    """Start each row from a combination that is still missing, and fill it so that it covers the most."""
    # The widest dimensions come first, since they decide how many rows there are.
    names = sorted(space.dimensions, key=lambda name: -len(space.dimensions[name]))
    wanted = [
        frozenset(zip(some, values, strict=True))
        for some in itertools.combinations(names, strength)
        for values in itertools.product(*(space.dimensions[name] for name in some))
    ]
    missing = {combination for combination in wanted if space.allows(dict(combination))}
    number = 0

    def merit(row: Row, choice: Choice) -> float:
        hiding = [each for each in row.items() if each in space.hiding]
        others = itertools.combinations(row.items(), strength - 1)
        gain = sum(
            frozenset((*some, choice)) in missing for some in others if all(each in some for each in hiding)
        )
        # Ties fall differently in each row, which covers many longer combinations too.
        return gain + (choice not in space.costly) * _chance(number, choice)

    for seed in wanted:
        if seed in missing and (row := space.complete(dict(seed), merit)):
            hiding = {choice for choice in row.items() if choice in space.hiding}
            held = map(frozenset, itertools.combinations(row.items(), strength))
            missing -= {seed, *(combination for combination in held if hiding <= combination)}
            number += 1
            yield row


def _chance(number: int, choice: Choice) -> float:
    """Return a number from 0 to 1 that looks random, and is the same in every release of Python."""
    return int.from_bytes(hashlib.blake2s(f"{number}{choice}".encode()).digest()[:4], "big") / 2**32
