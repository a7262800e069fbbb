"""What a running case is given on each rank."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from accel_plugins.conformance.buffers import first_difference
from accel_plugins.conformance.outcome import Outcome, Verdict
from accel_plugins.conformance.setting import Setting
from accel_plugins.launch import Rank
from accel_plugins.support.synchronizing import synchronize

#: How long a late rank keeps the others waiting.
LATE_SECONDS = 0.03


class Skipped(Exception):
    """The case can't run here."""


@dataclass(kw_only=True)
class Context:
    """One rank's view of a case. ``rank`` and ``size`` are those in ``group``.

    :param process: The rank's process, for the suite's own cases. Its members may change.
    :param ranks: The global rank of each group rank.
    :param seed: Differs from case to case, and is the same on every rank.
    :param store: Shared by the ranks, and empty when the case starts. It does not go through the backend.
    :param findings: What ``wrong`` and ``advise`` have noted.
    :param meetings: How often each group has called ``exchange``.
    :param keep: Holds buffers, also beyond a failed case, in case the backend writes to them late.
    """

    process: Rank
    setting: Setting
    group: dist.ProcessGroup
    ranks: tuple[int, ...]
    seed: int
    store: dist.Store
    findings: list[Outcome] = field(default_factory=list)
    keep: list[Any] = field(default_factory=list)
    meetings: Counter[tuple[int, ...]] = field(default_factory=Counter)

    @property
    def rank(self) -> int:
        return self.ranks.index(self.process.rank)

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def device(self) -> torch.device:
        return self.process.device

    def within(self, ranks: tuple[int, ...] | None, group: Any = None) -> Context | None:
        """Return the context of a subgroup, or ``None`` outside it.

        Without a ``group`` every rank of the world must call this, and the group is kept for later cases.
        """
        if ranks is None:
            return self
        if group is None:
            groups = self.process.state.setdefault("groups", {})
            if ranks not in groups:
                options: dict[str, Any] = {} if list(ranks) == sorted(ranks) else {"sort_ranks": False}
                groups[ranks] = dist.new_group(list(ranks), **options)
            group = groups[ranks]
        return replace(self, group=group, ranks=ranks) if self.process.rank in ranks else None

    def wrong(self, cause: str, message: str = "") -> None:
        """Fail the case, but go on, so that no peer is left waiting."""
        self.findings.append(Outcome("wrong", message or cause, cause))

    def advise(self, cause: str, message: str = "", *, binds_sdk: bool = True) -> None:
        """Note something that torch's documentation doesn't promise. It fails only an SDK backend."""
        verdict: Verdict = "wrong" if self.setting.strict and binds_sdk else "pass"
        self.findings.append(Outcome(verdict, message or cause, cause))

    def expect_equal(self, name: str, got: Any, expected: Any) -> None:
        """Compare two tensors exactly, or two plain values."""
        if isinstance(got, torch.Tensor):
            if difference := first_difference(name, got.detach().cpu(), expected.detach().cpu()):
                self.wrong("wrong values", difference)
        elif got != expected:
            self.wrong(f"wrong {name}", f"{name} is {got!r:.200}, expected {expected!r:.200}")

    def skip(self, reason: str) -> NoReturn:
        raise Skipped(reason)

    def require_kernels(self) -> None:
        """Skip the case on a device that can copy but not compute."""
        try:
            torch.ones(1, device=self.device).add(1)
        except NotImplementedError:
            self.skip(f"{self.device.type} can't compute")

    def exchange(self, text: str = "") -> list[str]:
        """Wait for the group's other ranks and return the text of each, without using the backend."""
        self.meetings[self.ranks] += 1
        keys = [f"{self.ranks}/{self.meetings[self.ranks]}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], text)
        while not self.store.check(keys):
            time.sleep(0.002)
        return [self.store.get(key).decode() for key in keys]

    def make_late(self, rank: int) -> None:
        """Let every rank but this one go on first."""
        self.exchange()
        if self.rank == rank:
            time.sleep(LATE_SECONDS)

    def synchronize(self) -> None:
        """Wait for everything that is queued on this rank's device."""
        synchronize(self.device)
