"""Chooses how each collective runs on dense tensors. The choice rests only on what all ranks share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel_plugins.engine import switches
from accel_plugins.engine.arithmetic import accumulator, needs_host
from accel_plugins.engine.call import Reduction, dtype_name
from accel_plugins.engine.composed import composed_route
from accel_plugins.engine.derived import Derived
from accel_plugins.engine.link import Link
from accel_plugins.engine.native import Route, native_route, native_uneven_route, roles
from accel_plugins.engine.transfers import Transfers
from accel_plugins.engine.wire import moving_wire, reducing_wire

_BOOL_AS_BYTES = {"sum": "max", "max": "max", "bor": "max", "product": "min", "min": "min", "band": "min"}


class Router:
    """Finds routes: functions that take what the Communicator method of the same name takes.

    In order of preference: the vendor's own collective; the same with another dtype or reduce op that gives
    exactly the same result; derived from ``transfer``; made of other collectives; through the host.
    """

    def __init__(self, link: Link, fallback: Link | None, warn_of_host: Callable[[str], None]) -> None:
        self.link = link
        self.rank, self.size = link.rank, link.size
        self._derived = Derived(Transfers(link)) if link.supports("transfer") else None
        self._on_host = Derived(Transfers(fallback)) if fallback else None
        self._warn_of_host = warn_of_host
        #: Counts the routes found so far that make the host wait, so that a plan can tell if it has one.
        self.host_routes = 0

    def find(
        self, op: str, dtype: torch.dtype, device: torch.device, reduction: Reduction | None = None
    ) -> Route:
        if device.type != self.link.device.type:
            self.host_routes += 1
            return self._through_host(op, self.find(op, dtype, self.link.device, reduction))
        if reduction and reduction.factor is not None:
            return self._premultiplied(op, dtype, device, reduction.factor)
        reduce_op = reduction.op if reduction else None
        if not self.link.limits.stores(dtype) or (
            reduce_op and needs_host(self.link.limits, dtype, reduce_op)
        ):
            self.host_routes += 1
        if route := self._native(op, dtype, reduce_op):
            return route
        what = op.removesuffix("_list") + (f" with {reduce_op.upper()}" if reduce_op else "")
        what += "" if op == "barrier" else f" on {dtype_name(dtype)}"
        switches.permit_derived(what)
        if self._derived:
            return getattr(self._derived, op)
        if route := composed_route(self.link, self._native, op, dtype, reduce_op):
            return route
        self._warn_of_host(what)
        self.host_routes += 1
        return self._through_host(op, getattr(self._on_host, op))

    def control_channel(self) -> tuple[Derived, torch.device]:
        """Return collectives for the engine's own messages, and the device of their tensors."""
        if self._derived:
            return self._derived, self.link.device
        assert self._on_host is not None
        return self._on_host, torch.device("cpu")

    def _native(self, op: str, dtype: torch.dtype, reduce_op: str | None) -> Route | None:
        link = self.link
        if op == "barrier":
            return link.runner(op) if link.supports(op) else None
        if op in ("all_to_all_v", "all_to_all_list"):
            wire = moving_wire(link, "all_to_all_v", dtype)
            if wire is None or not wire.keeps_lengths:
                return None
            route = native_uneven_route(link, wire, dtype.itemsize)
            return route if op == "all_to_all_v" else self._packed(route)
        if reduce_op is None:
            wire = moving_wire(link, op, dtype)
            return native_route(link, op, wire) if wire else None
        if wire := reducing_wire(link, op, dtype, reduce_op):
            return native_route(link, op, wire)
        return self._equivalent(op, dtype, reduce_op) if link.limits.stores(dtype) else None

    def _equivalent(self, op: str, dtype: torch.dtype, reduce_op: str) -> Route | None:
        """Look for a native reduction that gives exactly the same result."""
        if dtype is torch.bool and reduce_op in _BOOL_AS_BYTES:
            other_dtype, other_op = torch.uint8, _BOOL_AS_BYTES[reduce_op]
        elif dtype.is_complex and reduce_op in ("sum", "avg"):
            other_dtype, other_op = dtype.to_real(), reduce_op
        elif (
            reduce_op == "avg"
            and dtype in (torch.float32, torch.float64)
            and self.link.limits.computes(dtype)
        ):
            other_dtype, other_op = dtype, "sum"
        else:
            return None
        if (route := self._native(op, other_dtype, other_op)) is None:
            return None

        def run(*arguments: Any) -> None:
            uses = roles(op, self.rank, self.size, arguments)
            tensors = [tensor.view(other_dtype) for tensor in arguments[: len(uses)]]
            route(*tensors, other_op, *arguments[len(uses) + 1 :])
            if (reduce_op, other_op) == ("avg", "sum") and uses[0].writes:
                tensors[0].div_(self.size)

        return run

    def _premultiplied(self, op: str, dtype: torch.dtype, device: torch.device, factor: float) -> Route:
        limits = self.link.limits
        on_host = needs_host(limits, dtype, "sum")
        # Scaled values of a narrow dtype would be rounded, so they travel in a wide one.
        wide = accumulator(dtype) if limits.stores(accumulator(dtype)) else dtype
        route = self.find(op, wide, device, Reduction("sum"))
        self.host_routes += on_host

        def run(*arguments: Any) -> None:
            uses = roles(op, self.rank, self.size, arguments)
            output, input = arguments[0], arguments[len(uses) - 1]
            scaled = ((input.cpu() if on_host else input).to(accumulator(dtype)) * factor).to(wide).to(device)
            tensors = [scaled] if output is input else [scaled.new_empty(output.numel()), scaled]
            route(*tensors, "sum", *arguments[len(uses) + 1 :])
            if uses[0].writes:
                output.copy_(tensors[0].cpu().to(dtype) if on_host else tensors[0])

        return run

    def _packed(self, all_to_all_v: Route) -> Route:
        def all_to_all_list(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
            output_counts, input_counts = ([part.numel() for part in side] for side in (outputs, inputs))
            received = outputs[0].new_empty(sum(output_counts))
            all_to_all_v(received, self.link.limits.join(inputs), output_counts, input_counts)
            self.link.limits.spread(outputs, received)

        return all_to_all_list

    def _through_host(self, op: str, route: Route) -> Route:
        if op == "barrier":
            return route
        if op == "all_to_all_list":

            def all_to_all_list(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
                received = [host_buffer(output) for output in outputs]
                route(received, [input.cpu() for input in inputs])
                for output, values in zip(outputs, received, strict=True):
                    output.copy_(values)

            return all_to_all_list

        def run(*arguments: Any) -> None:
            staged = list(arguments)
            uses = roles(op, self.rank, self.size, arguments)
            for index, role in enumerate(uses):
                if (tensor := arguments[index]) is not None:
                    staged[index] = tensor.cpu() if role.reads else host_buffer(tensor)
            route(*staged)
            if uses[0].writes and arguments[0] is not None:
                arguments[0].copy_(staged[0])

        return run


def host_buffer(tensor: Tensor) -> Tensor:
    """Return host memory in which to receive the values of a dense tensor."""
    return tensor if tensor.is_cpu else torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
