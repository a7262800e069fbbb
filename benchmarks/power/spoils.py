"""Ways to spoil the result of a call that has ended."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from accel_plugins.conformance.calls import REDUCING, item_size
from accel_plugins.conformance.covering import Row

_ONE_TENSOR = ("broadcast", "all_reduce", "reduce")


@dataclass(frozen=True)
class Ended:
    """One rank's tensors after a call.

    :param earlier: What the outputs held before it.
    """

    outputs: list[Tensor]
    earlier: list[Tensor]
    inputs: list[Tensor]


@dataclass(frozen=True)
class Spoil:
    """One way to go wrong.

    :param can_change: Says whether it can change anything in a call of this operation with these values.
    """

    apply: Callable[[Ended], None]
    can_change: Callable[[str, Row], bool]


def bits(tensor: Tensor) -> Tensor:
    """Return the same memory as integers, with at least one dimension."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return torch.atleast_1d(real.view(getattr(torch, f"int{8 * real.itemsize}")))


def _last(tensor: Tensor) -> Tensor:
    return (words := bits(tensor))[(-1,) * words.dim()]


def _flip_last_bit(call: Ended) -> None:
    for output in call.outputs[-1:]:
        _last(output).bitwise_xor_(1)


def _leave_last_element(call: Ended) -> None:
    for output, earlier in zip(call.outputs, call.earlier, strict=True):
        _last(output).copy_(_last(earlier))


def _write_nothing(call: Ended) -> None:
    for output, earlier in zip(call.outputs, call.earlier, strict=True):
        bits(output).copy_(bits(earlier))


def _zero_second_half(call: Ended) -> None:
    for words in map(bits, call.outputs):
        words[len(words) // 2 :] = 0


def _shift_by_one(call: Ended) -> None:
    for words in map(bits, call.outputs):
        words.copy_(words.roll(1))


def _write_past_the_end(call: Ended) -> None:
    for word in map(_last, call.outputs):
        if (word.storage_offset() + 2) * word.itemsize <= word.untyped_storage().nbytes():
            word.as_strided((), (), word.storage_offset() + 1).zero_()


def _change_the_input(call: Ended) -> None:
    for tensor in call.inputs[:1]:
        _last(tensor).bitwise_xor_(1)


def _ignore_strides(call: Ended) -> None:
    for output in call.outputs:
        flat = output.as_strided((output.numel(),), (1,))
        bits(flat).copy_(bits(output.clone(memory_format=torch.contiguous_format).flatten()))


def _lose_low_byte(call: Ended) -> None:
    for output in call.outputs:
        bits(output).bitwise_and_(-256)


def _replacing(chosen: Callable[[Tensor, float], Tensor], value: float) -> Callable[[Ended], None]:
    """Return a spoil that replaces some floats, as a copy through arithmetic would."""

    def apply(call: Ended) -> None:
        for output in call.outputs:
            real = torch.view_as_real(output) if output.is_complex() else output
            mask = torch.atleast_1d(chosen(real.double(), torch.finfo(real.dtype).tiny))
            bits(real).masked_fill_(mask, bits(torch.tensor(value).to(real.dtype))[0])

    return apply


def _has_data(op: str, row: Row) -> bool:
    return row["size"] != "empty"


def _is_rewritten(op: str, row: Row) -> bool:
    """A call in place has its result already in a group of one, and on the root of a scatter."""
    in_place = op in _ONE_TENSOR or row.get("overlap") == "in_place"
    is_idle = (
        (row["group_size"] == "1" or op == "scatter") and in_place and row.get("reduce_op") != "premul_sum"
    )
    return _has_data(op, row) and not is_idle


def _moves_floats(op: str, row: Row) -> bool:
    return (
        _has_data(op, row) and op not in REDUCING and ("float" in row["dtype"] or "complex" in row["dtype"])
    )


SPOILS = {
    "flips one low bit": Spoil(_flip_last_bit, _has_data),
    "leaves the last element": Spoil(_leave_last_element, _is_rewritten),
    "writes nothing": Spoil(_write_nothing, _is_rewritten),
    "zeroes the second half": Spoil(_zero_second_half, _has_data),
    "shifts by one element": Spoil(_shift_by_one, _has_data),
    "writes past the end": Spoil(_write_past_the_end, _has_data),
    "changes its input": Spoil(
        _change_the_input, lambda op, row: _has_data(op, row) and op not in _ONE_TENSOR
    ),
    "ignores strides": Spoil(_ignore_strides, lambda op, row: row["layout"] not in ("dense", "offset")),
    "loses the low byte": Spoil(
        _lose_low_byte, lambda op, row: _has_data(op, row) and item_size(row["dtype"]) > 1
    ),
    "drops the payload of NaN": Spoil(_replacing(lambda x, _: x.isnan(), float("nan")), _moves_floats),
    "drops the sign of zero": Spoil(_replacing(lambda x, _: x == 0, 0.0), _moves_floats),
    "flushes subnormals": Spoil(_replacing(lambda x, tiny: (x != 0) & (x.abs() < tiny), 0.0), _moves_floats),
}
