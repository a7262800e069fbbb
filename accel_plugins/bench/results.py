"""The figures of a run, and their JSON form."""

from __future__ import annotations

import dataclasses
import json
import math
import operator
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel_plugins.api.errors import SetupError
from accel_plugins.bench.plan import COLLECTIVES, Cell

FORMAT = 1
#: By nccl-tests' ``-a``, the time that stands for all ranks' times.
_AVERAGES = (operator.itemgetter(0), statistics.mean, min, max)


@dataclass(frozen=True)
class Result:
    """One cell on one backend. An iteration takes as long as its slowest rank.

    :param wrong: The wrong elements on all ranks, or ``None`` if values were not checked.
    :param error: What the backend raised. There are then no times.
    :param mean_us: The time as nccl-tests takes it. There is then no median and no percentile.
    """

    backend: str
    cell: Cell
    world_size: int
    median_us: float = math.nan
    p99_us: float = math.nan
    wrong: int | None = None
    error: str = ""
    mean_us: float | None = None

    @classmethod
    def of_samples(
        cls, backend: str, cell: Cell, seconds_by_rank: Sequence[Sequence[float]], wrong: int | None
    ) -> Result:
        """Summarise each rank's time for each iteration. A rank that took no part has none."""
        taking_part = [seconds for seconds in seconds_by_rank if seconds]
        slowest = sorted(max(iteration) * 1e6 for iteration in zip(*taking_part, strict=True))
        p99 = slowest[math.ceil(0.99 * len(slowest)) - 1]
        return cls(backend, cell, len(seconds_by_rank), statistics.median(slowest), p99, wrong)

    @classmethod
    def of_means(
        cls, backend: str, cell: Cell, by_rank: Sequence[tuple[float, int | None]], average: int
    ) -> Result:
        """Summarise each rank's mean time and wrong elements."""
        seconds, wrong = zip(*by_rank, strict=True)
        mean_us = _AVERAGES[average](seconds) * 1e6
        return cls(backend, cell, len(by_rank), wrong=None if None in wrong else sum(wrong), mean_us=mean_us)

    @property
    def time_us(self) -> float:
        return self.median_us if self.mean_us is None else self.mean_us

    @property
    def algbw(self) -> float:
        """Algorithm bandwidth, in 10^9 bytes a second."""
        return self.cell.size / self.time_us / 1e3

    @property
    def busbw(self) -> float:
        return self.algbw * COLLECTIVES[self.cell.collective].bus_factor(self.world_size)

    def to_json(self, nccl_tests: bool) -> dict[str, Any]:
        times = ("mean_us",) if nccl_tests else ("median_us", "p99_us")
        figures = {name: getattr(self, name) for name in (*times, "algbw", "busbw")}
        return {
            "backend": self.backend,
            **dataclasses.asdict(self.cell),
            **(dict.fromkeys(figures) if self.error else figures),
            "wrong": self.wrong,
            "error": self.error,
        }

    @classmethod
    def from_json(cls, entry: dict[str, Any], world_size: int, nccl_tests: bool) -> Result:
        fields = {field.name: entry[field.name] for field in dataclasses.fields(Cell)}
        cell = Cell(**{**fields, "pair": fields["pair"] and tuple(fields["pair"])})
        hash((entry["backend"], cell))  # results are looked up by these
        if entry["error"]:
            return cls(entry["backend"], cell, world_size, error=str(entry["error"]))
        time = float(entry["mean_us" if nccl_tests else "median_us"])
        if not 0 < time < math.inf:
            raise ValueError(f"a time is {time}")
        if nccl_tests:
            return cls(entry["backend"], cell, world_size, wrong=entry["wrong"], mean_us=time)
        return cls(entry["backend"], cell, world_size, time, float(entry["p99_us"]), entry["wrong"])


@dataclass(frozen=True)
class Report:
    """All the results of a run. ``hosts`` has each rank's host, and ``nccl_tests`` is the mode."""

    device: str
    torch: str
    hosts: list[str]
    results: list[Result]
    nccl_tests: bool = False

    @property
    def world_size(self) -> int:
        return len(self.hosts)

    @property
    def backends(self) -> list[str]:
        return list(dict.fromkeys(result.backend for result in self.results))

    def write(self, path: Path) -> None:
        document = {
            "format": FORMAT,
            "device": self.device,
            "world_size": self.world_size,
            "torch": self.torch,
            "hosts": self.hosts,
            "nccl_tests": self.nccl_tests,
            "results": [result.to_json(self.nccl_tests) for result in self.results],
        }
        path.write_text(json.dumps(document, indent=1) + "\n")

    @classmethod
    def read(cls, path: Path) -> Report:
        try:
            document = json.loads(path.read_bytes())
            if document["format"] != FORMAT:
                raise SetupError(f"{path} has format {document['format']!r}; this release reads {FORMAT}.")
            hosts, nccl_tests = document["hosts"], bool(document.get("nccl_tests"))
            results = [Result.from_json(entry, len(hosts), nccl_tests) for entry in document["results"]]
            return cls(document["device"], document["torch"], hosts, results, nccl_tests)
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise SetupError(
                f"{path} is not a readable report ({cause}). Write one with `accel-plugins bench --json`."
            ) from error


def speedups(results: Sequence[Result], backend: str, reference: str) -> dict[Cell, float]:
    """Return the reference's time over the backend's, for each cell that both ran."""
    times = {(result.backend, result.cell): result.time_us for result in results if not result.error}
    return {
        cell: times[reference, cell] / time
        for (name, cell), time in times.items()
        if name == backend and (reference, cell) in times
    }
