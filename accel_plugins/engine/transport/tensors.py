"""Copies and views that respect what the device can store and compute."""

from __future__ import annotations

from collections.abc import Container, Mapping

import torch
from torch import Tensor

from accel_plugins.api.capabilities import Capabilities
from accel_plugins.engine.call import dtype_name

#: A device may keep its tensors' memory to itself.
has_storage = torch._C._has_storage


class DeviceLimits:
    """A device's declared limits. Where it has no kernel for a dtype, only dense copies are asked of it."""

    def __init__(self, capabilities: Capabilities) -> None:
        self._stores = capabilities.device_stores
        self._computes = capabilities.device_computes

    def stores(self, dtype: torch.dtype) -> bool:
        return self._stores is None or dtype_name(dtype) in self._stores

    def computes(self, dtype: torch.dtype) -> bool:
        return self.stores(dtype) and (self._computes is None or dtype_name(dtype) in self._computes)

    def read(self, tensor: Tensor) -> Tensor:
        """Return the tensor's values in one dense dimension: a view if possible, else a copy."""
        if (view := flat_view(tensor)) is not None:
            return view
        return self.copy(tensor)

    def copy(self, tensor: Tensor) -> Tensor:
        """Return the tensor's values in one dense dimension of new memory."""
        dense = tensor.new_empty(tensor.shape)
        is_plain_copy = tensor.is_contiguous() or self.computes(tensor.dtype)
        return dense.copy_(tensor if is_plain_copy else tensor.cpu().contiguous()).view(-1)

    def write(self, tensor: Tensor, values: Tensor) -> None:
        """Store dense ``values`` in a tensor of any layout."""
        if not (tensor.is_contiguous() or self.computes(tensor.dtype)):
            values = values.cpu()
        tensor.copy_(values.view(tensor.shape))


def flat_view(tensor: Tensor) -> Tensor | None:
    """Return a one-dimensional view if the tensor's memory holds exactly its values, in order."""
    if tensor.is_neg() or tensor.is_conj():
        return None
    if tensor.stride() == (1,):
        return tensor
    if not tensor.is_contiguous():
        return None
    # Not view(-1): that keeps the odd stride of a single element, which no change of dtype accepts.
    return tensor.as_strided((tensor.numel(),), (1,))


def overlap(first: Tensor, second: Tensor) -> bool:
    """Say whether two dense tensors share memory."""
    if not (has_storage(first) and has_storage(second)):
        return True  # nothing says that they don't
    if not first.is_cpu and first.untyped_storage() is not second.untyped_storage():
        return False  # a device's pointers may be handles, which can't be compared
    start, other_start = first.data_ptr(), second.data_ptr()
    return start < other_start + second.nbytes and other_start < start + first.nbytes


def is_share(whole: Tensor | None, part: Tensor | None, index: int) -> bool:
    """Say whether a dense tensor is the one at this index among the equal shares of another."""
    if whole is None or part is None or not has_storage(whole):
        return False
    memory, start = _address(whole)
    return _address(part) == (memory, start + index * part.nbytes)


def sharing_memory(tensors: Mapping[int, Tensor], written: Container[int]) -> list[list[int]]:
    """Return the keys of each run of tensors that may overlap, and of which one is written."""
    runs: list[list[int]] = []
    end = (0, 0)
    for start, key in sorted((_address(each), key) for key, each in tensors.items() if each.numel()):
        if start >= end:
            runs.append([])
        runs[-1].append(key)
        end = max(end, (start[0], start[1] + _extent(tensors[key])))
    return [run for run in runs if len(run) > 1 and any(key in written for key in run)]


def _extent(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.stride(), tensor.shape, strict=True)
    return (1 + sum(stride * (length - 1) for stride, length in steps)) * tensor.itemsize


def _address(tensor: Tensor) -> tuple[int, int]:
    if tensor.is_cpu:
        return 0, tensor.data_ptr()
    if not has_storage(tensor):
        return 0, 0
    return tensor.untyped_storage()._cdata, int(tensor.storage_offset()) * tensor.itemsize
