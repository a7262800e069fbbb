"""The last rank makes another call than the others."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist

from accel_plugins.conformance.case import Case
from accel_plugins.conformance.faults import calls
from accel_plugins.conformance.faults.scenario import fault_case
from accel_plugins.conformance.faults.trial import Trial
from accel_plugins.conformance.setting import Setting

_COUNT = 128
_GUARD = -3.0
#: For each way to disagree: the call that ranks make, and the words that tell the two sides apart.
_DISAGREEMENTS = {
    "operation": ("all_reduce", "all_reduce", "broadcast"),
    "size": ("all_reduce", str(_COUNT), str(3 * _COUNT)),
    "dtype": ("all_reduce", "float32", "int32"),
    "reduce_op": ("all_reduce", "SUM", "MAX"),
    "root": ("broadcast", "root=0", "root=1"),
    "splits": ("all_to_all_single", f"[{_COUNT}, ", f"[{_COUNT + 1}, "),
}


def cases(setting: Setting) -> Iterator[Case]:
    # On a stream the error comes after the call has returned, unless calls are compared before they run.
    ask_for_check = setting.has("stream_ordered")
    for kind, (name, *_) in _DISAGREEMENTS.items():
        yield fault_case(setting, "mismatch", kind, disagreement, kind, ask_for_check, uses=calls.needs(name))
    for size, count in (("small", _COUNT), ("large", 2**20)):
        for fit, expected in (("short", count // 2), ("long", count * 2)):
            arguments = (count, expected, ask_for_check)
            variant = f"{size}-{fit}_buffer"
            yield fault_case(
                setting, "recv_size", variant, wrong_buffer, *arguments, uses=calls.needs("recv")
            )
    yield fault_case(setting, "debug_detail", "size", under_detail, uses=calls.needs("all_reduce"))


def disagreement(trial: Trial, kind: str, ask_for_check: bool) -> None:
    name, common, odd = _DISAGREEMENTS[kind]
    _connect(trial, ask_for_check)
    calls.prepare(trial, name, hub=0)
    naming = {"the others' call": common, "the odd call": odd}
    naming |= {f"rank {rank}": f"rank {rank}" for rank in (0, trial.last_rank)}
    trial.expect_error(trial.attempt(_call(trial, kind)), naming=naming)


def wrong_buffer(trial: Trial, sent: int, expected: int, ask_for_check: bool) -> None:
    _connect(trial, ask_for_check)
    calls.prepare(trial, "recv", hub=0)
    if trial.rank == 0:
        trial.attempt(partial(dist.send, trial.tensor(sent), trial.last_rank, trial.group), once=True)
    elif trial.rank == trial.last_rank:
        memory = trial.tensor(expected + sent, _GUARD)
        trial.expect_error(trial.attempt(partial(dist.recv, memory[:expected], 0, trial.group)))
        if memory.cpu()[expected:].ne(_GUARD).any():
            trial.breach("wrong", "a receive overran its buffer", f"expected {expected} elements of {sent}")


def under_detail(trial: Trial) -> None:
    """With ``TORCH_DISTRIBUTED_DEBUG=DETAIL`` sound calls work, and torch's own check sees a wrong shape."""
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
    dist.set_debug_level_from_env()
    trial.connect()
    ending = trial.attempt(_call(trial, "size"), once=True)
    trial.expect_error(ending, RuntimeError, naming={"the cause": "mismatch"})


def _connect(trial: Trial, ask_for_check: bool) -> None:
    if ask_for_check:
        os.environ["ACCEL_PLUGINS_CHECK"] = "1"
    trial.connect()


def _call(trial: Trial, kind: str) -> Callable[[], object]:
    is_odd, group, tensor = trial.rank == trial.last_rank, trial.group, trial.tensor(_COUNT)
    match kind:
        case "operation" if is_odd:
            return partial(dist.broadcast, tensor, 0, group=group)
        case "size" if is_odd:
            return partial(dist.all_reduce, trial.tensor(3 * _COUNT), group=group)
        case "dtype" if is_odd:
            return partial(dist.all_reduce, trial.tensor(_COUNT, dtype=torch.int32), group=group)
        case "reduce_op" if is_odd:
            return partial(dist.all_reduce, tensor, dist.ReduceOp.MAX, group=group)
        case "root":
            return partial(dist.broadcast, tensor, int(is_odd), group=group)
        case "splits":
            # Each rank's own splits add up, so only a comparison shows the fault.
            sends = [_COUNT] * trial.size
            expects = [_COUNT + is_odd, *sends[1:]]
            output, input = trial.tensor(sum(expects)), trial.tensor(sum(sends))
            return partial(dist.all_to_all_single, output, input, expects, sends, group=group)
        case _:
            return partial(dist.all_reduce, tensor, group=group)
