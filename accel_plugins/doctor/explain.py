"""Plans a call as one rank would, without any rank, and puts the route into words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import Plugin
from accel_plugins.detection.routes import call_for
from accel_plugins.engine.call import Reduction, Spec, dtype_name
from accel_plugins.engine.execution.route import Exchange, Native, Route, Start
from accel_plugins.engine.planning import arguments, forms
from accel_plugins.engine.planning.layout import Layout
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.support.units import format_size

#: Planning takes time in proportion to the largest buffer.
_MAX_BUFFER_BYTES = 64 << 30


def describe(
    plugin: Plugin,
    device_type: str,
    *,
    operation: str,
    dtype: str,
    size: int,
    world_size: int,
    rank: int,
    root: int,
    reduce_op: str,
    islands: Sequence[int] = (),
) -> dict[str, Any]:
    """Return the route as JSON data. ``size`` is the bytes of one rank's part.

    :param islands: The number of ranks in each.
    """
    if len(islands) > 1 and plugin.capabilities.multi_host:
        raise SetupError(f"backend {plugin.name!r} spans hosts itself, so it has no islands. Drop --islands.")
    try:
        device, own = torch.device(device_type), torch.device(plugin.device_type)
    except RuntimeError:
        raise SetupError(
            f"torch has no device {device_type!r}. Install its package, or name it with --import."
        ) from None
    if not hasattr(torch, dtype):
        raise SetupError(f"torch {torch.__version__} has no dtype {dtype}. Choose another.")
    if rank >= world_size:
        raise SetupError(f"there is no rank {rank} in a world of {world_size}. Ranks count from 0.")
    part = Spec(
        torch.Size([-(-size // getattr(torch, dtype).itemsize)]), getattr(torch, dtype), device, torch.strided
    )
    reduction = Reduction(reduce_op, 0.5 if reduce_op == "premul_sum" else None)
    call = call_for(operation, part, world_size, rank == root, root, reduction)
    for side in (call.outputs, call.inputs):
        if sum(spec.numel * spec.dtype.itemsize for spec in side) > _MAX_BUFFER_BYTES:
            raise SetupError(
                f"a buffer would be over {format_size(_MAX_BUFFER_BYTES)}. Give a smaller --size."
            )
    names = [str(island) for island, ranks in enumerate(islands or [world_size]) for _ in range(ranks)]
    layout = Layout(Declaration(plugin, rank, tuple(range(world_size)), world_size, own), names)
    try:
        arguments.check_call(call, world_size, own, plugin.any_device)
        route = forms.plan(call, layout.own, layout.wire, layout.islands)
    except (TypeError, ValueError) as error:
        raise SetupError(f"{operation} would be refused: {error}.") from None
    sent = [span.nbytes for step in _exchanges(route) for span, _ in step.sends]
    on_wire = [edge for step in _exchanges(route) if step.on_fallback for edge in step.sends]
    return {
        "format": 1,
        "backend": plugin.name,
        "device": device.type,
        "world_size": world_size,
        "rank": rank,
        "call": str(call),
        "algorithm": route.algorithm,
        "chosen": route.chosen,
        "passed_over": route.passed_over,
        "fitted": _fitted(route, layout.island),
        "steps": [str(step) for step in route.steps],
        "messages_sent": len(sent),
        "bytes_sent": sum(sent),
        "islands": [len(island) for island in layout.islands],
        "bytes_to_other_islands": sum(span.nbytes for span, peer in on_wire if names[peer] != names[rank]),
    }


def lines(report: dict[str, Any], most_steps: int) -> Iterator[str]:
    yield "{call:.200} on {backend} for {device}, rank {rank} of {world_size}".format(**report)
    yield f"Route: {report['algorithm']}"
    for heading, key in (("Chosen", "chosen"), ("Passed over", "passed_over"), ("Fitted", "fitted")):
        yield from [f"{heading}:"] if report[key] else ()
        yield from (f"  {name}: {reason}" for name, reason in report[key].items())
    steps = report["steps"]
    yield "Steps:"
    yield from (f"  {number}. {step}" for number, step in enumerate(steps[:most_steps], 1))
    if len(steps) > most_steps:
        yield f"  and {len(steps) - most_steps} more, which --json writes too"
    if report["messages_sent"]:
        yield f"It sends {report['messages_sent']} message(s), {format_size(report['bytes_sent'])} in all."
    if len(report["islands"]) > 1:
        yield f"It sends {format_size(report['bytes_to_other_islands'])} to other islands."


def _exchanges(route: Route) -> list[Exchange]:
    steps = (step.exchange if isinstance(step, Start) else step for step in route.steps)
    return [step for step in steps if isinstance(step, Exchange)]


def _fitted(route: Route, declaration: Declaration) -> dict[str, str]:
    """Say what is done to the tensors on their way to the Communicator, where the steps don't show it."""
    edges = (
        edge for step in _exchanges(route) if not step.on_fallback for edge in (*step.sends, *step.recvs)
    )
    dtypes = dict.fromkeys(span.buffer.dtype for span, _ in edges)
    fits = {f"transfer of {dtype_name(dtype)}": declaration.fit("transfer", dtype) for dtype in dtypes}
    fitted = {name: f"{fit}." for name, fit in fits.items() if fit and not fit.is_direct}
    if declaration.capabilities.acquires and (
        dtypes or any(isinstance(step, Native) for step in route.steps)
    ):
        fitted["each tensor"] = "acquired before the Communicator's call, and released after it."
    return fitted
