"""The calls during which faults are staged. In each, all ranks depend on one rank, called the hub."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from accel_plugins.conformance.faults.trial import Trial, Unready
from accel_plugins.conformance.outcome import Outcome
from accel_plugins.conformance.setting import Needs

#: The operation in ``Capabilities.ops`` that each call uses.
_OPERATIONS = {
    "all_reduce": "all_reduce",
    "broadcast": "broadcast",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_to_all_single": "all_to_all",
    "barrier": "barrier",
    "recv": "transfer",
    "batch_isend_irecv": "transfer",
    "work": "all_reduce",
    "future": "all_reduce",
    "ddp": "all_reduce",
}
CALLS = tuple(_OPERATIONS)


def needs(name: str) -> Needs:
    return Needs(op=_OPERATIONS[name], dtype="float32")


def error_kind(name: str) -> type[Exception]:
    """torch passes on only the text of an error that goes through a future."""
    return RuntimeError if name in ("future", "ddp") else dist.DistBackendError


def prepare(trial: Trial, name: str, hub: int, count: int = 128) -> Callable[[], object]:
    """Return this rank's side of a call on ``trial.group``, which has been seen to work."""
    # First on the default group, whose timeout leaves room for whatever torch imports on first use.
    for group in (dist.group.WORLD, trial.group):
        with trial.setting_up():
            call = _bind(trial, group, name, hub, count)
        trial.rehearse(call)
    if name == "ddp":
        # DDP's second step starts with a broadcast, to agree on its buckets.
        trial.rehearse(call)
    return call


def _bind(
    trial: Trial, group: dist.ProcessGroup | None, name: str, hub: int, count: int
) -> Callable[[], object]:
    part = trial.tensor(count, 0)
    peers = [rank for rank in range(trial.size) if rank != hub] if trial.rank == hub else [hub]
    parts = [trial.tensor(count) for _ in range(trial.size)]
    match name:
        case "all_reduce":
            return partial(dist.all_reduce, part, group=group)
        case "broadcast":
            return partial(dist.broadcast, part, hub, group=group)
        case "all_gather":
            return partial(dist.all_gather, parts, part, group=group)
        case "reduce_scatter":
            return partial(dist.reduce_scatter, part, parts, group=group)
        case "all_to_all_single":
            output, input = (trial.tensor(count * trial.size) for _ in range(2))
            return partial(dist.all_to_all_single, output, input, group=group)
        case "barrier":
            return partial(dist.barrier, group=group)
        case "recv":
            move = dist.send if trial.rank == hub else dist.recv
            return lambda: [move(part, peer, group=group) for peer in peers]
        case "batch_isend_irecv":
            batch = [dist.P2POp(dist.isend, part, peer, group) for peer in peers]
            batch += [dist.P2POp(dist.irecv, parts[peer], peer, group) for peer in peers]
            return lambda: [work.wait() for work in dist.batch_isend_irecv(batch)]
        case "work":
            return lambda: dist.all_reduce(part, group=group, async_op=True).wait()
        case "future":
            return lambda: dist.all_reduce(part, group=group, async_op=True).get_future().wait()
        case _:
            return _ddp_step(trial, group, count)


def _ddp_step(trial: Trial, group: dist.ProcessGroup | None, count: int) -> Callable[[], object]:
    model, inputs = torch.nn.Linear(count, 1).to(trial.device), trial.tensor(count)
    try:
        model(inputs).sum().backward()
    except RuntimeError as error:
        raise Unready(Outcome("skipped", f"the device can't train a model: {error}")) from error
    parallel = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    return lambda: parallel(inputs).sum().backward()
