"""Local reductions. Parts are combined in the order given, so the same parts always give the same bits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from accel_plugins.engine.call import dtype_name
from accel_plugins.engine.transport.tensors import DeviceLimits

_BITWISE = ("band", "bor", "bxor")
_KERNELS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
_BOOL_OPS = {"sum": "bor", "max": "bor", "product": "band", "min": "band"}
#: torch's kernels combine two values of these dtypes exactly as ``reduce_into`` must.
_ORDINARY = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64}
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def refusal(dtype: torch.dtype, op: str) -> str | None:
    """Say why ``op`` makes no sense on ``dtype``, if it doesn't."""
    is_inexact = dtype.is_floating_point or dtype.is_complex
    if op in _BITWISE and is_inexact:
        need = "an integer or bool"
    elif op in ("min", "max") and dtype.is_complex:
        need = "a real"
    elif op == "premul_sum" and not is_inexact:
        need = "a floating-point"
    elif op == "avg" and dtype is torch.bool:
        need = "a numeric"
    else:
        return None
    return f"`op` is {op.upper()}, which needs {need} dtype, but the tensor is {dtype_name(dtype)}"


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which to combine values, so that the result is rounded only once."""
    if dtype.is_complex:
        return torch.complex64 if dtype.itemsize < 8 else dtype
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def needs_host(limits: DeviceLimits, dtype: torch.dtype, op: str) -> bool:
    """Say whether the device lacks a kernel that ``reduce_into`` would use."""
    widest = accumulator(dtype)
    if op == "avg" and not (dtype.is_floating_point or dtype.is_complex):
        widest = torch.int64
    return not (limits.computes(dtype) and limits.computes(widest))


def is_one_kernel(dtype: torch.dtype, parts: int, op: str) -> bool:
    """Say whether a single call of torch's kernel for ``op`` gives the result."""
    return parts == 2 and dtype in _ORDINARY and op != "avg"


def reducer(dtype: torch.dtype, parts: int, op: str, limits: DeviceLimits) -> Callable[..., object]:
    """Return ``reduce_on_device`` as a function of an output and so many parts."""
    if is_one_kernel(dtype, parts, op) and not needs_host(limits, dtype, op):
        kernel = _KERNELS[op]
        return lambda output, first, second: kernel(first, second, out=output)
    return lambda output, *parts: reduce_on_device(output, parts, op, limits)


def reduce_on_device(output: Tensor, parts: Sequence[Tensor], op: str, limits: DeviceLimits) -> None:
    """Like ``reduce_into``, on the host where the device lacks a kernel."""
    if output.is_cpu or len(parts) == 1 or not needs_host(limits, output.dtype, op):
        reduce_into(output, parts, op)
    else:
        on_host = [part.cpu() for part in parts]
        reduce_into(on_host[0], on_host, op)
        output.copy_(on_host[0])


def scale_into(output: Tensor, input: Tensor, factor: float, limits: DeviceLimits) -> None:
    on_host = needs_host(limits, input.dtype, "sum") or needs_host(limits, output.dtype, "sum")
    scaled = (input.cpu() if on_host else input).to(accumulator(input.dtype)) * factor
    output.copy_(scaled.to(output.dtype))


def divide(tensor: Tensor, divisor: int, limits: DeviceLimits) -> None:
    tensor.div_(divisor) if limits.computes(tensor.dtype) else tensor.copy_(tensor.cpu().div_(divisor))


def reduce_into(output: Tensor, parts: Sequence[Tensor], op: str) -> None:
    """Reduce flat tensors into ``output`` exactly as the engine's derived collectives do.

    They are combined in the order given, and narrow floats are rounded only once. ``output`` may be one of
    the parts, and no other part is changed.

    :param op: A name from ``REDUCE_OPS``, other than ``premul_sum``.
    """
    dtype = output.dtype
    if is_one_kernel(dtype, len(parts), op):
        _KERNELS[op](parts[0], parts[1], out=output)
    elif len(parts) == 1:
        output.copy_(parts[0])
    elif dtype in _SIGNED:
        _reduce_unsigned(output, parts, op)
    elif dtype is torch.bool:
        _fold(output, parts, _BOOL_OPS.get(op, op))
    elif op == "avg" and not (dtype.is_floating_point or dtype.is_complex):
        floor, is_inexact = _floored_mean(parts)
        output.copy_(floor + (is_inexact & (floor < 0)))
    elif (wide := accumulator(dtype)) is not dtype:
        total = parts[0].to(wide)
        for part in parts[1:]:
            _KERNELS[op](total, part if dtype in _ORDINARY else part.to(wide), out=total)
        output.copy_(total.div_(len(parts)) if op == "avg" else total)
    else:
        _fold(output, parts, op)
        if op == "avg":
            output.div_(len(parts))


def _fold(output: Tensor, parts: Sequence[Tensor], op: str) -> None:
    kernel = _KERNELS[op]
    total = parts[0]
    for part in parts[1:-1]:
        total = kernel(total, part) if total is parts[0] else kernel(total, part, out=total)
    kernel(total, parts[-1], out=output)


def _floored_mean(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the mean rounded down, and where it was rounded. Dividing first avoids overflow."""
    count = len(parts)
    wide = [part.to(torch.int64) for part in parts]
    quotients, remainders = wide[0] // count, wide[0] % count
    for part in wide[1:]:
        quotients += part // count
        remainders += part % count
    return quotients + remainders // count, remainders % count != 0


def _reduce_unsigned(output: Tensor, parts: Sequence[Tensor], op: str) -> None:
    """torch has no kernels for these. Flipping the top bit maps them onto signed integers, in order."""
    signed = _SIGNED[output.dtype]
    flip = torch.iinfo(signed).min if op in ("min", "max", "avg") else 0
    result, shifted = output.view(signed), [part.view(signed) ^ flip for part in parts]
    if op == "avg":
        result.copy_(_floored_mean(shifted)[0])
    else:
        _fold(result, shifted, op)
    result ^= flip
