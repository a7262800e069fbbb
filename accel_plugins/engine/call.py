"""What a call asks for, without its tensors: the unit that is checked, planned, compared and recorded."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Spec(NamedTuple):
    """What matters about a tensor. Strides are left out: no route may depend on them."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    layout: torch.layout

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Spec:
        return cls(tensor.shape, tensor.dtype, tensor.device, tensor.layout)

    @property
    def numel(self) -> int:
        return self.shape.numel()

    def __str__(self) -> str:
        return (
            f"{'' if self.layout is torch.strided else 'sparse '}{dtype_name(self.dtype)}{list(self.shape)}"
        )


class Reduction(NamedTuple):
    """A reduce op by its name in ``REDUCE_OPS``, and the factor of a ``premul_sum``."""

    op: str
    factor: float | None = None


Splits = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class Call:
    """One call, named as in ``torch.distributed``. A tensor that is used in place counts as an output.

    :param splits: The output's and the input's split sizes; an empty one means equal parts.
    :param peer: The other end of a send or receive, or -1 for any source.
    """

    name: str
    outputs: tuple[Spec, ...] = ()
    inputs: tuple[Spec, ...] = ()
    reduction: Reduction | None = None
    root: int | None = None
    splits: Splits | None = None
    peer: int | None = None
    tag: int = 0
    #: What the memory that is kept for it grows with.
    weight: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        splits = sum(map(len, self.splits)) if self.splits else 0
        object.__setattr__(self, "weight", len(self.outputs) + len(self.inputs) + splits // 8)

    @property
    def is_p2p(self) -> bool:
        return self.peer is not None

    def __str__(self) -> str:
        if self.outputs and self.inputs:
            arguments = [f"output={_list(self.outputs)}", f"input={_list(self.inputs)}"]
        else:
            arguments = [_list(specs) for specs in (self.outputs, self.inputs) if specs]
        if self.reduction:
            arguments.append(f"op={self.reduction.op.upper()}")
        if self.root is not None:
            arguments.append(f"root={self.root}")
        if self.splits:
            arguments += [f"output_splits={list(self.splits[0])}", f"input_splits={list(self.splits[1])}"]
        if self.is_p2p:
            arguments += [f"peer={'any' if self.peer == -1 else self.peer}", f"tag={self.tag}"]
        return f"{self.name}({', '.join(arguments)})"


def _list(specs: tuple[Spec, ...]) -> str:
    return str(specs[0]) if len(specs) == 1 else f"[{', '.join(map(str, specs))}]"
