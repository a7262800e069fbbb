"""Runs cases on one target, and restarts its ranks when a case leaves them unusable."""

from __future__ import annotations

import itertools
import shlex
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from accel_plugins.conformance.blame import Blame
from accel_plugins.conformance.calls import CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.dimensions import describe
from accel_plugins.conformance.outcome import FAILURES, Outcome
from accel_plugins.conformance.plan import BackendFacts, Listed, RankFacts, SuitePlan
from accel_plugins.conformance.program import Program, Step
from accel_plugins.conformance.results import CaseResult
from accel_plugins.conformance.verdicts import judge, refused_alike
from accel_plugins.launch import RankFailure, Ranks, Reply, values
from accel_plugins.support.selection import select

DEFAULT_TIMEOUT = 30.0
#: After this many hangs and crashes in one operation, the rest of its cases are skipped.
LOSS_LIMIT = 3
_SETUP_SECONDS = 300.0
_LEAST_INIT_SECONDS = 45.0
_INVENTORY = "accel_plugins.conformance.inventory"
_RANK_SIDE = "accel_plugins.conformance.rank_side"
_PRELOAD = (_RANK_SIDE, "numpy.random")


class Session:
    """The cases of one target, and the ranks that run them. Making one starts the ranks and lists the cases.

    :raises RankFailure: If the backend can't make a group.
    """

    def __init__(self, ranks: Ranks, plan: SuitePlan, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._ranks = ranks
        #: Whether this copy of the command is the one that writes files.
        self.reports = ranks.target.reports
        self._timeout = timeout
        self._blame = Blame(ranks, timeout)
        self._serial = itertools.count()
        self._losses: Counter[str] = Counter()
        #: How each good call failed that fails on fresh ranks too.
        self._never_good: dict[tuple[str, tuple[int, ...] | None], str] = {}
        self._cannot_start = ""
        self._warm_module = ""
        ranks.preload += [module for module in _PRELOAD if module not in ranks.preload]
        ranks.prefers_throughput = True
        ranks.init_seconds = max(2 * timeout, _LEAST_INIT_SECONDS)
        ranks.start()
        described = values(ranks.call(f"{_INVENTORY}:describe", timeout=_SETUP_SECONDS))
        self.rank_facts: list[RankFacts] = [facts for facts, _ in described]
        self.backend: BackendFacts = described[0][1]
        self.plan = replace(
            plan,
            dtypes=tuple(filter(self._device_holds, self.backend.dtypes_to_try)),
            known_faults=tuple(fault.cases for fault in self.backend.known_faults),
        )
        listed = values(ranks.call(f"{_RANK_SIDE}:list_cases", self.plan, timeout=_SETUP_SECONDS))[0]
        driven = {item.case.id: item.module for item in listed if item.is_driven}
        drives = ranks.call_privately(f"{_RANK_SIDE}:find_drives", self.plan, driven, timeout=_SETUP_SECONDS)
        listed = [replace(item, case=replace(item.case, drive=drives.get(item.case.id))) for item in listed]
        self.cases: dict[str, Listed] = {item.case.id: item for item in listed}
        #: The ids that each known fault covers.
        self.fault_cases = [
            select(cases, self.cases, partial_words=False) for cases in self.plan.known_faults
        ]
        #: The case in which an ``--in-process`` run lost its ranks.
        self.lost_in = ""
        if ranks.in_process:
            # What is likeliest to cost the ranks comes last.
            faulty = set().union(*self.fault_cases)
            listed.sort(key=lambda item: (item.case.id in faulty, item.case.ends_group))
            self.cases = {item.case.id: item for item in listed}

    def run(self, case_id: str) -> CaseResult:
        listed = self.cases[case_id]
        case, started = listed.case, time.perf_counter()
        world_size = self._ranks.target.world_size
        outcome = self._outcome(listed)
        if self._ranks.lost and not self.lost_in:
            self.lost_in = case_id
        if outcome.verdict in FAILURES and case.drive is None and not self._cannot_start:
            outcome = self._blame.review(case_id, outcome, lambda: self._outcome(listed))
        faults = zip(self.backend.known_faults, self.fault_cases, strict=True)
        if outcome.verdict in FAILURES and (known := next((f for f, ids in faults if case_id in ids), None)):
            outcome = Outcome("known", f"{outcome.verdict}: {outcome.message}", known.summary)
        if outcome.verdict in ("hang", "crash") and case.drive is None:
            self._losses[case.op] += 1
        return CaseResult(
            id=case_id,
            op=case.op,
            level=listed.level,
            topic=listed.module.rpartition(".")[2],
            verdict=outcome.verdict,
            seconds=round(time.perf_counter() - started, 5),
            message=outcome.message,
            cause=outcome.cause or outcome.message,
            detail=outcome.detail if outcome.verdict in (*FAILURES, "device") else "",
            rerun=self._rerun_command(listed) if outcome.verdict in (*FAILURES, "known", "device") else "",
            declared=listed.declared,
            needs=case.needs,
            ranks=case.ranks,
            dimensions=describe(listed.call, case.ranks, world_size) if listed.call else {},
            substantial=self._is_substantial(listed),
            route=listed.route,
        )

    def try_call(self, call: CallSpec, ranks: tuple[int, ...] | None, declared: bool) -> Outcome:
        """Make and judge a call that need be no listed case."""
        return self._settle(self._on_ranks("run_call", call, ranks), Case(op=call.op, ranks=ranks), declared)

    @property
    def has_lost_ranks(self) -> bool:
        return self._ranks.lost

    def draw(self, seed: int, is_over: bool) -> tuple[Program, bool]:
        return values(
            self._ranks.call(f"{_RANK_SIDE}:draw", self.plan, seed, is_over, timeout=_SETUP_SECONDS)
        )[0]

    def try_program(self, program: Program, afresh: bool = False) -> Outcome:
        if afresh:
            self._ranks.kill()
        replies = self._on_ranks("run_program", program, patience=2)
        # Without a plugin nothing is declared.
        return self._settle(replies, Case(op="program"), declared=self.backend.kind != "no plugin")

    def script_for(self, program: Program | Step, heading: str) -> str:
        """Return a script with the data that ``try_program`` gives, or for one step ``try_call``."""
        arguments = (self.plan, program, heading, self._ranks.in_process)
        return values(self._ranks.call(f"{_RANK_SIDE}:script_for", *arguments, timeout=_SETUP_SECONDS))[0]

    def _is_substantial(self, listed: Listed) -> bool:
        """Say whether a pass shows that data got from rank to rank. An empty call's doesn't."""
        case = listed.case
        if len(self.rank_facts) == 1:
            return False
        if listed.level == "frameworks" or listed.module in self.plan.modules:
            return True
        is_alone = case.ranks is not None and len(case.ranks) == 1
        return case.needs.dtype is not None and case.needs.nbytes != 0 and not is_alone

    def _outcome(self, listed: Listed) -> Outcome:
        case = listed.case
        if reason := case.skip or self._cannot_start:
            return Outcome("skipped", reason)
        if self.lost_in:
            return Outcome("skipped", f"the ranks were lost in {self.lost_in}")
        if case.drive and self._ranks.in_process:
            return Outcome("skipped", "it ends the ranks, which --in-process never does")
        if self._losses[case.op] >= LOSS_LIMIT and case.drive is None:
            return Outcome(
                "skipped", f"{case.op} hung or crashed {LOSS_LIMIT} times, so the rest was left out"
            )
        try:
            return self._drive(case) if case.drive else self._call(listed)
        except RankFailure as failure:
            outcome = judge(failure.replies)
            if case.drive is None:
                self._cannot_start = "the ranks could not be started again"
                return replace(outcome, message=f"{self._cannot_start}: {outcome.message}")
            return outcome

    def _drive(self, case: Case) -> Outcome:
        assert case.drive is not None
        try:
            return case.drive(self._ranks, self._timeout * case.patience)
        finally:
            self._ranks.kill()

    def _call(self, listed: Listed) -> Outcome:
        case = listed.case
        if not self._ranks.running or listed.module != self._warm_module:
            # Listing a module's cases again must not count against a short timeout.
            values(
                self._ranks.call(f"{_RANK_SIDE}:warm_up", self.plan, listed.module, timeout=_SETUP_SECONDS)
            )
            self._warm_module = listed.module
        replies = self._on_ranks("run_case", listed.module, case.id, patience=case.patience)
        return self._settle(replies, case, listed.declared)

    def _settle(self, replies: list[Reply], case: Case, declared: bool) -> Outcome:
        """Judge the replies, tell a refusal from an error, and leave the ranks fit for the next case."""
        outcome = judge(replies)
        refused = outcome.verdict == "error" and not declared
        if refused and not refused_alike(replies):
            refused = False
            outcome = replace(outcome, cause=f"not refused alike on all ranks: {outcome.cause}")
        if case.ends_group:
            self._ranks.kill()
            self._warm_module = ""
        if refused or (outcome.verdict in ("wrong", "error") and self._ranks.running):
            aftermath = self._aftermath(case)
            if refused and aftermath is not None:
                message = f"{outcome.message}; the next good call then failed: {aftermath.message}"
                return replace(aftermath, message=message)
        return replace(outcome, verdict="unsupported") if refused else outcome

    def _aftermath(self, case: Case) -> Outcome | None:
        """Make good calls after a failed one. Return how they failed, unless they show a working backend."""
        size = len(case.ranks) if case.ranks else self._ranks.target.world_size
        if case.needs.op == "transfer" and size > 1:
            outcome = self._good_call("send", case.ranks)
            if outcome is not None and outcome.verdict != "pass":
                return outcome
        # A backend may lack subgroups or reductions, but one of these has to work.
        for op, ranks in (("all_reduce", case.ranks), ("all_reduce", None), ("broadcast", None)):
            if (outcome := self._good_call(op, ranks)) is not None:
                return None if outcome.verdict == "pass" else outcome
        return Outcome("error", self._never_good["all_reduce", None], "no call works, so this is no refusal")

    def _good_call(self, op: str, ranks: tuple[int, ...] | None) -> Outcome | None:
        """Return how a plain call ends, or ``None`` if it fails on fresh ranks too."""
        if (op, ranks) in self._never_good:
            return None
        outcome = judge(self._on_ranks("good_call", op, ranks))
        if outcome.verdict == "pass":
            return outcome
        self._ranks.kill()
        self._warm_module = ""
        again = outcome if self._ranks.lost else judge(self._on_ranks("good_call", op, ranks))
        if again.verdict == "pass" or self._ranks.lost:
            return replace(outcome, cause="a refusal left the group unusable")
        self._never_good[op, ranks] = outcome.message
        self._ranks.kill()
        return None

    def _on_ranks(self, function: str, *arguments: Any, patience: float = 1) -> list[Reply]:
        timeout = self._timeout * patience
        arguments = (self.plan, *arguments, next(self._serial))
        return self._ranks.call(f"{_RANK_SIDE}:{function}", *arguments, timeout=timeout, grace=timeout / 3)

    def _device_holds(self, dtype: str) -> bool:
        if self._ranks.target.device_type == "cpu":
            return True
        replies = self._ranks.call(f"{_INVENTORY}:holds", dtype, timeout=_SETUP_SECONDS)
        return all(reply.value is True for reply in replies)

    def _rerun_command(self, listed: Listed) -> str:
        words = ["--cases", listed.module] * (listed.module in self.plan.modules)
        words += ["--level", listed.level] * (listed.level != "collectives")
        return self.command(*words, seed=self.plan.seed) + f" -k {shlex.quote(listed.case.id)}"

    def command(self, *more: str, seed: int) -> str:
        """Return the command line for this target, with these further words."""
        target, plan = self._ranks.target, self.plan
        words = ["accel-plugins", "test", "--backend", target.backend, "--device", target.device_type]
        if self._ranks.in_process:
            words = ["mpiexec", "-n", str(target.world_size), *words, "--in-process"]
        else:
            words += ["--world-size", str(target.world_size)]
        words += ["--islands", ",".join(map(str, target.islands))] if target.islands else []
        words += ["--share-devices"] * target.share_devices + ["--huge"] * plan.huge
        words += [word for module in target.imports for word in ("--import", module)]
        words += [*more, *["--seed", str(seed)] * (seed != 0)]
        words += ["--timeout", f"{self._timeout:g}"] * (self._timeout != DEFAULT_TIMEOUT)
        return shlex.join(words)
