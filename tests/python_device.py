"""Importing this makes the device "plain" with torch's Python hook. It has no streams, and host memory.

It stands in for a vendor's first bring-up: every kernel is the CPU's.
"""

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("plain")

aten = torch.ops.aten
DEVICE, HOST = torch.device("plain", 0), torch.device("cpu")
ON_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
METADATA_ONLY = [
    aten._reshape_alias.default,
    aten.as_strided.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
    aten.unfold.default,
    aten.view.default,
    aten.view_as_complex.default,
    aten.view_as_real.default,
]


def point_at(alias, tensor):
    """Make ``alias`` a view of the memory of a tensor that is on the other side."""
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), alias.device, memory.nbytes())
    storage.owner = memory
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    aten.set_.source_Storage_storage_offset.redispatch(ON_HOST, alias, storage, *layout)
    return alias


def on_device(tensor):
    return point_at(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


def on_host(tensor):
    if tensor.is_cpu:
        return tensor
    alias = torch.empty(0 if tensor.numel() else tensor.shape, dtype=tensor.dtype)
    if tensor.numel():
        point_at(alias, tensor)
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def run_on_host(op, *args, **kwargs):
    originals = {}

    def to_host(tensor):
        originals[id(alias := on_host(tensor))] = tensor
        return alias

    def to_device(result):
        original = originals.get(id(result))
        if original is None:
            return on_device(result)
        return original if original.shape == result.shape else point_at(original, result)

    args, kwargs = tree_map_only(torch.device, lambda _: HOST, (args, kwargs))
    args, kwargs = tree_map_only(torch.Tensor, to_host, (args, kwargs))
    return tree_map_only(torch.Tensor, to_device, op(*args, **kwargs))


def copy_from(source, target, non_blocking=False):
    on_host(target).copy_(on_host(source))
    return target


kernels, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
fallback.fallback(run_on_host, "PrivateUse1")
kernels.impl("_copy_from", copy_from, "PrivateUse1")
for key in ("Conjugate", "Negative"):  # torch would resolve these bits by copying, for ever
    kernels.impl("_copy_from", torch.library.fallthrough_kernel, key)
for op in METADATA_ONLY:
    kernels.impl(op, lambda *args, op=op, **kwargs: op.redispatch(ON_HOST, *args, **kwargs), "PrivateUse1")
for op in (aten.empty.memory_format, aten.empty_strided.default):
    kernels.impl(op, lambda *args, op=op, **kwargs: run_on_host(op, *args, **kwargs), "PrivateUse1")
