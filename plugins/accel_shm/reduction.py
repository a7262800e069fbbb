"""Reduces on the calling thread alone."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from accel_plugins import reduce_into

#: torch spreads a longer kernel over its threads, which would fight the other ranks for their cores.
_SERIAL_ELEMENTS = 32768


def reduce_serially(output: Tensor, parts: Sequence[Tensor], op: str) -> None:
    if output.numel() <= _SERIAL_ELEMENTS or torch.get_num_threads() == 1:
        reduce_into(output, parts, op)
        return
    for piece, *pieces in zip(*(each.split(_SERIAL_ELEMENTS) for each in (output, *parts)), strict=True):
        reduce_into(piece, pieces, op)
