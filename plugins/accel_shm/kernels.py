"""Reduces one chunk with torch's vector kernels, in rank order, so that every rank gets the same bits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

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
#: torch spreads a longer kernel over its threads, which would fight the other ranks for their cores.
_SERIAL_ELEMENTS = 32768


def reduce_into(output: Tensor, parts: Sequence[Tensor], op: str) -> None:
    """``output`` may be one of the parts."""
    kernel = _KERNELS[op]
    if output.numel() > _SERIAL_ELEMENTS and torch.get_num_threads() > 1:
        for piece, *pieces in zip(*(each.split(_SERIAL_ELEMENTS) for each in (output, *parts)), strict=True):
            reduce_into(piece, pieces, op)
    elif len(parts) == 2 and op != "avg":
        kernel(parts[0], parts[1], out=output)
    elif len(parts) == 1:
        output.copy_(parts[0])
    else:
        # Half-precision values add up in float32, and are rounded once.
        is_half = output.itemsize == 2 and output.is_floating_point()
        total = kernel(parts[0].float() if is_half else parts[0], parts[1])
        for part in parts[2:]:
            kernel(total, part, out=total)
        output.copy_(total.div_(len(parts)) if op == "avg" else total)
