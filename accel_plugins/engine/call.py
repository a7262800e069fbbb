"""What a call asks for, without its tensors: the unit that is checked, planned, compared and recorded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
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


class Sizes(NamedTuple):
    """A call's arguments to a route that serves a class of sizes.

    :param unit: What the route's lengths and offsets are multiplied by.
    :param counts: The elements that an all-to-all expects from each rank, and then those that it sends.
    """

    unit: int = 1
    counts: tuple[int, ...] = ()


#: For a route that was planned for the call's own sizes.
EXACT = Sizes()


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

    def with_shapes(self, shapes: Sequence[torch.Size], splits: Splits | None, tag: int = 0) -> Call:
        """Return a call like this one."""
        pairs, outputs = zip(shapes, (*self.outputs, *self.inputs), strict=True), len(self.outputs)
        specs = tuple(spec if shape == spec.shape else Spec(shape, *spec[1:]) for shape, spec in pairs)
        call = Call(
            self.name, specs[:outputs], specs[outputs:], self.reduction, self.root, splits, self.peer, tag
        )
        return self if call == self else call

    def with_sizes(self, numbers: Sequence[int], tag: int) -> Call:
        """As ``with_shapes``, from the list that ``csrc/history.h`` keeps."""
        reader, tensors = iter(numbers), len(self.outputs) + len(self.inputs)
        lists = [tuple(islice(reader, length)) for length in reader]
        splits = (lists[-2], lists[-1]) if any(lists[tensors:]) else None
        return self.with_shapes([*map(torch.Size, lists[:tensors])], splits, tag)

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
