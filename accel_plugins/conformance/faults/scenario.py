"""Plays one scenario on fresh ranks and gives the verdict. It runs in the command, so it loads no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from accel_plugins.conformance.case import Case
from accel_plugins.conformance.outcome import SOUND, Outcome, Verdict
from accel_plugins.conformance.setting import Needs, Setting
from accel_plugins.launch import Ranks, Reply

_PLAY = "accel_plugins.conformance.faults.trial:play"
_VERDICTS: dict[str, Verdict] = {"died": "crash", "raised": "error", "unusable": "error", "hung": "hang"}


@dataclass
class Account:
    """What one rank saw.

    :param events: What the backend did, in words.
    :param breaches: Where that falls short of what the SDK promises. The verdict ``pass`` marks advice.
    :param unready: Why the scenario could not be set up, as the verdict for the whole case.
    """

    events: list[str] = field(default_factory=list)
    breaches: list[Outcome] = field(default_factory=list)
    unready: Outcome | None = None

    @property
    def left_peers_waiting(self) -> bool:
        return self.unready is not None


@dataclass(frozen=True)
class Scenario:
    """A fault to stage on fresh ranks. Calling it does so, and returns the verdict.

    :param function: ``"module:function"``, called on each rank with a ``Trial`` and the ``arguments``.
    :param binding: A breach fails the case. Otherwise it is reported as advice.
    :param declared: The backend declares the operations that the scenario uses.
    :param only_queues: The backend's calls return before they have run, so a later call tells what failed.
    :param victim: The rank that kills itself.
    :param exits: Every rank ends its own process, which should leave with status 0.
    """

    function: str
    arguments: tuple[Any, ...]
    binding: bool
    declared: bool
    has_streams: bool
    only_queues: bool
    victim: int | None
    exits: bool

    def __call__(self, ranks: Ranks, timeout: float) -> Outcome:
        ranks.start(group_timeout=None)
        has_deaths = self.exits or self.victim is not None
        replies = ranks.call(_PLAY, self, timeout=timeout, grace=timeout if has_deaths else 5)
        accounts = {reply.rank: reply.value for reply in replies if reply.status == "returned"}
        for account in accounts.values():
            if account.unready:
                return account.unready
        breaches = self._mishaps([reply for reply in replies if not self._is_planned_death(reply)])
        breaches += [breach for account in accounts.values() for breach in account.breaches]
        if not breaches:
            told = (f"rank {rank} {'; '.join(each.events)}" for rank, each in accounts.items() if each.events)
            return Outcome("pass", next(told, "every rank exited with status 0" if self.exits else ""), SOUND)
        worst = next((each for each in breaches if each.verdict != "pass"), breaches[0])
        return worst if self.binding else replace(worst, verdict="pass")

    def _is_planned_death(self, reply: Reply) -> bool:
        if self.exits:
            return reply.status == "died" and reply.value == 0
        return reply.rank == self.victim and reply.summary == "was killed by SIGKILL"

    @staticmethod
    def _mishaps(replies: Sequence[Reply]) -> list[Outcome]:
        return [
            Outcome(verdict, f"rank {reply.rank} {reply.summary}", f"a rank {status}", str(reply))
            for status, verdict in _VERDICTS.items()
            for reply in replies
            if reply.status == status
        ]


def fault_case(
    setting: Setting,
    kind: str,
    variant: str,
    function: Callable[..., None],
    *arguments: Any,
    uses: Needs,
    victim: int | None = None,
    exits: bool = False,
    promised_by: str | None = None,
    is_promised: bool = True,
    is_claimed: bool = False,
) -> Case:
    """Return the case that plays ``function(trial, *arguments)``.

    :param promised_by: A member of ``Capabilities`` by which a native backend takes on the SDK's promise.
    :param is_promised: The SDK promises this for such a backend at all.
    :param is_claimed: The scenario runs only if the backend tells torch that it can, which is a promise too.
    """
    promises = is_claimed or setting.strict or (promised_by is not None and setting.has(promised_by))
    scenario = Scenario(
        function=f"{function.__module__}:{function.__name__}",
        arguments=arguments,
        binding=is_promised and promises,
        declared=setting.declares(uses),
        has_streams=setting.has_streams,
        only_queues=setting.has_streams and setting.strict and setting.has("stream_ordered"),
        victim=victim,
        exits=exits,
    )
    return Case(
        op=kind,
        variant=variant,
        drive=scenario,
        skip="it needs two ranks or more" if setting.world_size < 2 else "",
        patience=3,
    )
