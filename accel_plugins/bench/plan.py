"""What to measure: the collectives with their bandwidth formulas, and the sweep over sizes and types."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from accel_plugins.api.errors import SetupError
from accel_plugins.support.units import format_size

ITEM_SIZES = {
    "int8": 1,
    "uint8": 1,
    "int32": 4,
    "int64": 8,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "uint32": 4,
    "uint64": 8,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
}
#: What ``all`` stands for, but with ``--nccl-tests``.
COMMON_DTYPES = ("int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64")
REDUCE_OPS = ("sum", "prod", "min", "max", "avg")
#: nccl-tests' names, in its order. Those of its types map to torch's.
NCCL_TESTS_OPS = ("sum", "prod", "max", "min", "avg", "mulsum")
NCCL_TESTS_DTYPES = {
    **{name: name for name in ("int8", "uint8", "int32", "uint32", "int64", "uint64")},
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "bfloat16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
}
#: nccl-tests rounds one rank's part down to a multiple of this.
_PART_BYTES = 16
MAX_SIZES = 10_000


@dataclass(frozen=True)
class Collective:
    """How one collective is sized, and which axes of a sweep apply to it.

    :param bus_factor: Turns algorithm bandwidth into bus bandwidth, given the number of ranks.
    :param split: The size is that of a buffer with one part for each rank.
    """

    bus_factor: Callable[[int], float]
    split: bool = False
    reduces: bool = False
    rooted: bool = False


def _others_share(ranks: int) -> float:
    return (ranks - 1) / ranks


COLLECTIVES = {
    "all_reduce": Collective(lambda ranks: 2 * _others_share(ranks), reduces=True),
    "all_gather": Collective(_others_share, split=True),
    "reduce_scatter": Collective(_others_share, split=True, reduces=True),
    "all_to_all": Collective(_others_share, split=True),
    "broadcast": Collective(lambda ranks: 1, rooted=True),
    "reduce": Collective(lambda ranks: 1, reduces=True, rooted=True),
    "gather": Collective(_others_share, split=True, rooted=True),
    "scatter": Collective(_others_share, split=True, rooted=True),
    "batch_isend_irecv": Collective(lambda ranks: 1),
    "barrier": Collective(lambda ranks: 0),
}
#: torch has only an in-place form of these.
IN_PLACE_ONLY = ("all_reduce", "broadcast", "reduce")


@dataclass(frozen=True)
class Cell:
    """One call to be timed.

    :param size: The bytes of the whole buffer.
    :param count: The elements of one rank's part.
    :param pair: Only these two ranks take part.
    """

    collective: str
    size: int
    count: int
    dtype: str
    reduce_op: str | None = None
    root: int | None = None
    in_place: bool = False
    pair: tuple[int, int] | None = None

    def __str__(self) -> str:
        if self.collective == "barrier":
            return "barrier"
        words = [self.collective, "of", format_size(self.size), self.dtype]
        if self.reduce_op:
            words.append(self.reduce_op)
        if self.root is not None:
            words.append(f"with root {self.root}")
        if self.in_place:
            words.append("in place")
        if self.pair:
            words.append(f"between ranks {self.pair[0]} and {self.pair[1]}")
        return " ".join(words)


@dataclass(frozen=True, kw_only=True)
class NcclTiming:
    """The settings of nccl-tests' way of timing.

    :param blocking: Its ``-z``, and ``average`` its ``-a``.
    :param buffer_bytes: Each call works on the next stretch of buffers of this size.
    """

    blocking: int
    average: int
    buffer_bytes: int


@dataclass(frozen=True, kw_only=True)
class Repeats:
    """How often a cell's call is made: untimed, timed, and checked."""

    warmup: int = 5
    iterations: int = 20
    calls_per_iteration: int = 1
    checks: int = 1
    nccl_tests: NcclTiming | None = None


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The axes of a run. ``roots`` is ``None`` for every rank.

    :param nccl_tests: Make its rows, even empty and equal ones, each out of place and then in place.
    """

    collectives: Sequence[str]
    sizes: Sequence[int]
    dtypes: Sequence[str] = ("float32",)
    reduce_ops: Sequence[str] = ("sum",)
    roots: Sequence[int] | None = (0,)
    in_place: bool = False
    pairs: bool = False
    nccl_tests: bool = False

    def cells(self, world_size: int) -> list[Cell]:
        """Return the calls to time, once each: small sizes can round to the same one."""
        cells = self._pair_cells(world_size) if self.pairs else self._collective_cells(world_size)
        return cells if self.nccl_tests else list(dict.fromkeys(cells))

    def _pair_cells(self, world_size: int) -> list[Cell]:
        if world_size < 2:
            raise SetupError("--pairs needs two ranks or more. Raise --world-size.")
        dtype = self.dtypes[0]
        count = max(1, max(self.sizes) // ITEM_SIZES[dtype])
        return [
            Cell("batch_isend_irecv", count * ITEM_SIZES[dtype], count, dtype, pair=pair)
            for pair in itertools.combinations(range(world_size), 2)
        ]

    def _collective_cells(self, world_size: int) -> list[Cell]:
        roots = range(world_size) if self.roots is None else self.roots
        if max(roots) >= world_size:
            raise SetupError(f"the root is {max(roots)}, but the ranks are 0 to {world_size - 1}.")
        cells = []
        for name in self.collectives:
            if name == "barrier":
                cells.append(Cell(name, 0, 0, "none"))
                continue
            collective = COLLECTIVES[name]
            parts = world_size if collective.split else 1
            in_place = self.in_place and name in ("all_gather", "reduce_scatter")
            places = (False, True) if self.nccl_tests else (in_place,)
            ops: Sequence[str | None] = self.reduce_ops if collective.reduces else [None]
            from_ranks: Sequence[int | None] = roots if collective.rooted else [None]
            for dtype, op, root, size in itertools.product(self.dtypes, ops, from_ranks, self.sizes):
                if op in ("avg", "mulsum") and "int" in dtype:
                    continue
                count = size // ITEM_SIZES[dtype] // parts
                if not self.nccl_tests:
                    count = max(1, count)
                elif collective.split:
                    count -= count % (_PART_BYTES // ITEM_SIZES[dtype])
                nbytes = count * parts * ITEM_SIZES[dtype]
                cells += [Cell(name, nbytes, count, dtype, op, root, place) for place in places]
        if not cells:
            raise SetupError("there is nothing to measure: avg and mulsum need a floating-point type.")
        return cells


def size_range(smallest: int, largest: int, *, factor: int, step: int | None = None) -> list[int]:
    """Return the sizes from ``smallest`` up, growing by ``step`` bytes if given, and else by ``factor``."""
    if smallest > largest:
        raise SetupError(f"--minbytes ({smallest}) is above --maxbytes ({largest}).")
    sizes = [smallest]
    while (following := sizes[-1] + step if step else sizes[-1] * factor or 1) <= largest:
        sizes.append(following)
        if len(sizes) > MAX_SIZES:
            raise SetupError(f"that makes over {MAX_SIZES} sizes. Raise --stepbytes, or use --stepfactor.")
    return sizes
