"""Values at the edges of a dtype."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterator

import torch
import torch.distributed as dist

from accel_plugins.api.capabilities import DTYPES
from accel_plugins.conformance.calls import FAMILY, OPS, REDUCING, CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.operands import Operands
from accel_plugins.conformance.operations import case_for, special_case, start, wait_for
from accel_plugins.conformance.rounding import error_bound
from accel_plugins.conformance.setting import Setting
from accel_plugins.support.exact_data import PERIOD, Pattern, pattern

_NARROW = ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16")


def cases(setting: Setting) -> Iterator[Case]:
    for op in OPS:
        for dtype in ("float32", "bfloat16"):
            if (call := CallSpec(op, dtype, (256,))).possible(setting.world_size):
                yield special_case("non_finite", _non_finite, call)
    for op in REDUCING:
        for dtype in ("float16", "bfloat16", "float32", "float64"):
            yield from (
                special_case("nan", _nan, CallSpec(op, dtype, (256,), each)) for each in ("min", "max")
            )
        if setting.world_size > 2:
            for dtype in _NARROW:
                yield special_case("rounds_once", _rounds_once, CallSpec(op, dtype, (512,)))
                yield special_case("near_overflow", _near_overflow, CallSpec(op, dtype, (512,)))
    for dtype in ("float32", "bfloat16"):
        for length in (256, 2**17):
            yield special_case("same_bits", _same_bits, CallSpec("all_reduce", dtype, (length,)))
    if setting.world_size > 1:
        yield from map(case_for, _rounded(setting.world_size))
        integers = [name for name in DTYPES if "int" in name]
        for op, dtype, reduce_op, length in itertools.product(
            REDUCING, integers, ("sum", "product"), (5, 4099)
        ):
            yield case_for(CallSpec(op, dtype, (length,), reduce_op, data="wraps"))


def _rounded(ranks: int) -> Iterator[CallSpec]:
    """Libraries have one loop for short buffers and another for long ones, and each rounds in its own way."""
    for op in REDUCING:
        for dtype in ("float16", "bfloat16", "float32", "float64"):
            yield from (CallSpec(op, dtype, (length,), data="unbiased") for length in (2048, 65536))
            yield CallSpec(op, dtype, (2048,), data="ties")
            # A wider bound would let a missing rank through.
            if error_bound(dtype, ranks) < 0.1:
                for reduce_op in ("sum", "product", "avg", "premul_sum"):
                    yield CallSpec(op, dtype, (2048,), reduce_op, data="inexact")


def _run(context: Context, call: CallSpec, inputs: torch.Tensor, reduced: torch.Tensor) -> Operands:
    dtype = getattr(torch, call.dtype)
    operands = Operands(context, call, data=Pattern(inputs.to(dtype), reduced.to(dtype)))
    wait_for(start(operands))
    return operands


def _holders(size: int) -> torch.Tensor:
    """Pick one rank for each position, in turn."""
    return torch.arange(size)[:, None] == torch.arange(PERIOD) % size


def _non_finite(context: Context, call: CallSpec) -> None:
    """Gradient scalers rely on one rank's infinity or NaN reaching every rank."""
    odd_values = torch.tensor([math.inf, -math.inf, math.nan, 1, -1]).repeat(PERIOD)[:PERIOD]
    inputs = torch.where(_holders(context.size), odd_values, 0)
    _run(context, call, inputs, odd_values).check()


def _nan(context: Context, call: CallSpec) -> None:
    usual = pattern(call.dtype, call.reduce_op, context.size)
    period = len(usual.reduced)
    spoiled = torch.arange(period) % 67 < context.size
    inputs = torch.where(_holders(context.size)[:, :period] & spoiled, math.nan, usual.inputs)
    operands = _run(context, call, inputs, torch.where(spoiled, math.nan, usual.reduced))
    operands.check(advice="one rank's NaN is lost in MIN or MAX")


def _rounds_once(context: Context, call: CallSpec) -> None:
    """Each small value is lost if it is added to the large one in the tensor's own precision."""
    small = torch.finfo(getattr(torch, call.dtype)).eps / 2
    inputs = torch.where(_holders(context.size), 1, small).double()
    operands = _run(context, call, inputs, inputs.sum(0))
    operands.check(advice="a sum is rounded after every step", binds_sdk=_is_derived(context, call))


def _near_overflow(context: Context, call: CallSpec) -> None:
    """The total is finite, though a partial sum may not be."""
    limits = torch.finfo(getattr(torch, call.dtype))
    # bfloat16 has the range of float32, so a wider sum would not help it.
    large = min(limits.max, 2.0**120)
    holders = _holders(context.size).double()
    inputs = (holders + holders.roll(1, 0) - holders.roll(2, 0)) * large
    operands = _run(context, call, inputs, inputs.sum(0))
    operands.check(advice="a partial sum overflows", binds_sdk=_is_derived(context, call))


def _is_derived(context: Context, call: CallSpec) -> bool:
    capabilities = context.setting.capabilities
    return capabilities is not None and not any(capabilities.find(FAMILY[op], call.dtype) for op in REDUCING)


def _same_bits(context: Context, call: CallSpec) -> None:
    """torch promises equal bits on every rank, also where the order of a sum matters."""
    generator = torch.Generator().manual_seed(context.seed + context.rank)
    tensor = torch.randn(call.shape, generator=generator).to(getattr(torch, call.dtype)).to(context.device)
    dist.all_reduce(tensor, group=context.group)
    digests = context.exchange(hashlib.sha256(tensor.cpu().view(torch.uint8).numpy().tobytes()).hexdigest())
    if digests[context.rank] != digests[0]:
        context.wrong("the result's bits differ between ranks", "its result differs from that of rank 0")
