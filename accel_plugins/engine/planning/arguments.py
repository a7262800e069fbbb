"""Checks of a call's arguments, made before anything is sent."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from accel_plugins.engine.call import Call, Spec, dtype_name
from accel_plugins.engine.execution import arithmetic


def check_call(call: Call, size: int, device: torch.device, any_device: bool) -> None:
    """Check what all operations have in common."""
    specs = (*call.outputs, *call.inputs)
    for index, spec in enumerate(specs):
        name = "the tensor" if not (call.outputs and call.inputs) else "the input"
        name = "the output" if call.inputs and index < len(call.outputs) else name
        if spec.layout is not torch.strided and not is_sparse_sum(call):
            raise TypeError(f"{name} has the layout {spec.layout}. Pass a dense one, from to_dense()")
        if spec.device != device and not any_device:
            raise ValueError(
                f"{name} is on the device {spec.device}, but this rank's group is on {device}. "
                "Move it there, or make the group with another device_id"
            )
        if spec.device != specs[0].device:
            raise ValueError(f"{name} is on the device {spec.device}, but another is on {specs[0].device}")
        if call.reduction and (reason := arithmetic.refusal(spec.dtype, call.reduction.op)):
            raise TypeError(reason)
    if call.root is not None and not 0 <= call.root < size:
        raise ValueError(f"the root (src or dst) is {call.root}, but the group has the ranks 0 to {size - 1}")


def is_sparse_sum(call: Call) -> bool:
    is_sum = call.name == "all_reduce" and call.reduction is not None and call.reduction.op == "sum"
    return is_sum and [spec.layout for spec in call.outputs] == [torch.sparse_coo]


def one_dtype(*specs: Spec) -> torch.dtype:
    dtypes = dict.fromkeys(dtype_name(spec.dtype) for spec in specs)
    if len(dtypes) > 1:
        raise TypeError(f"the output and the input must have one dtype, but have {' and '.join(dtypes)}")
    return specs[0].dtype


def expect_length(name: str, specs: Sequence[Spec], length: int) -> None:
    if len(specs) != length:
        raise ValueError(f"{name} holds {len(specs)} tensor(s), but must hold {length}")


def expect_numel(name: str, spec: Spec, numel: int, because: str) -> None:
    if spec.numel != numel:
        raise ValueError(f"{name} has the size {spec.numel}, but must have {numel} elements: {because}")


def all_to_all_counts(call: Call, rank: int, size: int) -> tuple[list[int], list[int]]:
    """Return the elements that this rank expects from each rank, and those that it sends to each."""
    if call.name == "all_to_all":
        expect_length("output_tensor_list", call.outputs, size)
        expect_length("input_tensor_list", call.inputs, size)
        expected, sent = ([spec.numel for spec in side] for side in (call.outputs, call.inputs))
    else:
        output_splits, input_splits = call.splits or ((), ())
        sent = _split_counts("input", call.inputs[0], input_splits, size)
        expected = _split_counts("output", call.outputs[0], output_splits, size)
    if expected[rank] != sent[rank]:
        raise ValueError(
            f"the input has {sent[rank]} element(s) for this rank itself, but the output "
            f"has room for {expected[rank]}. Make the sizes or splits agree"
        )
    return expected, sent


def _split_counts(side: str, spec: Spec, splits: Sequence[int], size: int) -> list[int]:
    """Return the number of elements for each rank. Splits count rows, and none means equal parts."""
    rows = spec.shape[0] if spec.shape else 1
    if not splits:
        if rows % size:
            raise ValueError(
                f"the {side} has {rows} row(s), which {size} ranks can't share equally. "
                f"Pass {side}_split_sizes"
            )
        return [spec.numel // size] * size
    if len(splits) != size or min(splits) < 0 or sum(splits) != rows:
        raise ValueError(
            f"{side}_split_sizes is {list(splits)}, but must be {size} sizes, none negative, "
            f"that add up to the {side}'s {rows} row(s)"
        )
    return [split * spec.shape[1:].numel() for split in splits]
