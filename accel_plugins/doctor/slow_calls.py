"""Says which of an SDK backend's everyday calls are not its own, or not compiled, and why."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from accel_plugins.api.capabilities import OPERATIONS
from accel_plugins.api.plugin import Plugin
from accel_plugins.detection.routes import way_of
from accel_plugins.engine.dispatch.channel import PRIVATE_BYTES
from accel_plugins.support.units import format_size

_REDUCTIONS = (
    ("float32", "sum"),
    ("bfloat16", "sum"),
    ("float32", "avg"),
    ("bfloat16", "avg"),
    ("float32", "max"),
)
_RANKS, _BYTES = 2, 1 << 20


def slow_calls(plugin: Plugin, device_type: str) -> list[dict[str, str]]:
    found = defaultdict(list)
    for op in OPERATIONS:
        kinds = _REDUCTIONS if "reduce" in op else _REDUCTIONS[:1]
        ways = {kind: way_of(plugin, device_type, _RANKS, op, *kind, _BYTES) for kind in kinds}
        slow = {kind: way for kind, way in ways.items() if way.kind != "native"}
        for way in dict.fromkeys(way.kind for way in slow.values()):
            names = [
                f"{reduce_op.upper()} on {dtype}"
                for (dtype, reduce_op), each in slow.items()
                if each.kind == way
            ]
            reason = next(each.reason for each in slow.values() if each.kind == way)
            is_own = device_type == plugin.device_type and "The plugin" in reason
            label = op if len(names) == len(ways) else f"{op} ({', '.join(names)})"
            found[way, "The plugin doesn't declare these." if is_own else reason].append(label)
    rows = [
        (", ".join(calls), "through the host" if way == "host" else way, reason)
        for (way, reason), calls in found.items()
    ]
    return [
        dict(zip(("calls", "way", "reason"), row, strict=True))
        for row in (*rows, *_in_python(plugin, device_type))
    ]


def _in_python(plugin: Plugin, device_type: str) -> Iterator[tuple[str, str, str]]:
    capabilities = plugin.capabilities
    if not capabilities.abort:
        calls = f"calls over {format_size(PRIVATE_BYTES)}" if device_type == "cpu" else "all calls"
        yield (
            calls,
            "in Python, on another thread",
            "The Communicator has no `abort`, so a timeout must abandon them.",
        )
    if capabilities.acquires:
        yield "all calls", "in Python", "Each tensor goes through `acquire` and `release`."
    fitted = [
        op
        for op in capabilities.ops
        if any(
            each.multiple_of * each.aligned_to > 1 or each.allocates or each.max_bytes
            for each in capabilities.supports(op)
        )
    ]
    if fitted:
        yield ", ".join(fitted), "in Python", "Their tensors may need padding, cutting or copying."
