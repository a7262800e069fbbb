"""Turns the ranks' replies to a case into one outcome."""

from __future__ import annotations

from collections.abc import Sequence

from accel_plugins.api.errors import SetupError
from accel_plugins.conformance.outcome import Outcome, Verdict
from accel_plugins.launch import Reply

_OUTPUT_LIMIT = 4000
_RANKS_IN_DETAIL = 4


def judge(replies: Sequence[Reply]) -> Outcome:
    """Report the likely first cause: a death, else a wrong value, else an exception, else a hang."""
    for reply in replies:
        if reply.status == "unusable":
            raise SetupError(reply.summary)
    if died := [reply for reply in replies if reply.status == "died"]:
        return _process_failure("crash", died, f"a rank {died[0].summary}")
    hung = [reply for reply in replies if reply.status == "hung"]
    outcomes = [(reply, _outcome(reply)) for reply in replies if reply.status != "hung"]
    for verdict in ("wrong", "error"):
        for reply, outcome in outcomes:
            if outcome.verdict == verdict:
                waiting = f" (and {name_ranks(hung)} never returned)" if hung else ""
                message = f"rank {reply.rank}: {outcome.message}{waiting}"
                return Outcome(outcome.verdict, message, outcome.cause, outcome.detail + _printed(reply))
    if hung:
        return _process_failure("hang", hung, "no answer in time")
    notable = [outcome for _, outcome in outcomes if outcome.message]
    return min(notable, key=lambda outcome: outcome.verdict != "skipped", default=Outcome("pass"))


def refused_alike(replies: Sequence[Reply]) -> bool:
    """Say whether every rank that took part raised the same type of exception."""
    endings = set()
    for reply in replies:
        if reply.status != "returned":
            return False
        outcome = reply.value.outcome
        if outcome.verdict == "error" or reply.value.took_part:
            endings.add((outcome.verdict, outcome.cause.partition(":")[0]))
    return len(endings) == 1


def name_ranks(replies: Sequence[Reply]) -> str:
    return f"rank{'s' * (len(replies) > 1)} {', '.join(str(reply.rank) for reply in replies)}"


def _outcome(reply: Reply) -> Outcome:
    if reply.status == "raised":
        return Outcome("error", reply.summary, reply.summary.partition("\n")[0][:200], reply.detail)
    return Outcome("pass") if reply.value is None else reply.value.outcome


def _process_failure(verdict: Verdict, culprits: Sequence[Reply], cause: str) -> Outcome:
    alike = [reply for reply in culprits if reply.summary == culprits[0].summary or verdict == "hang"]
    detail = "".join(
        (f"Stack of rank {reply.rank}:\n{reply.detail}\n" if reply.detail else "") + _printed(reply)
        for reply in culprits[:_RANKS_IN_DETAIL]
    )
    summary = culprits[0].summary.replace("was ", "were ") if len(alike) > 1 else culprits[0].summary
    return Outcome(verdict, f"{name_ranks(alike)} {summary}", cause, detail)


def _printed(reply: Reply) -> str:
    output = reply.output.strip()
    if len(output) > 2 * _OUTPUT_LIMIT:
        output = f"{output[:_OUTPUT_LIMIT]}\n...\n{output[-_OUTPUT_LIMIT:]}"
    return f"Output of rank {reply.rank}:\n{output}\n" if output else ""
