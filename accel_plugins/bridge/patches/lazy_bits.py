"""Hands tensors with the lazy conjugate or negative bit to an SDK backend as they are.

These kernels run only for such tensors. Other backends get the resolved copies that torch would give them.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from accel_plugins.bridge.backend import unwrap

_KEYS = ("Conjugate", "Negative")
_libraries: list[torch.library.Library] = []


def pass_to_engine() -> None:
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and "." not in name:
            op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            parameters = [argument.name for argument in op._schema.arguments]
            for key in _KEYS if "process_group" in parameters else ():
                kernel = functools.partial(_kernel, op, parameters.index("process_group"))
                library.impl(op, kernel, key, with_keyset=True)


def _kernel(op: Any, group_index: int, keys: Any, *arguments: Any) -> Any:
    group, lists = arguments[group_index], [each if isinstance(each, list) else [each] for each in arguments]
    device = next(each for values in lists for each in values if isinstance(each, Tensor)).device
    if isinstance(group, torch.ScriptObject):
        group = ProcessGroup.unbox(group)
        if torch.device(device.type) in group._device_types and unwrap(group, device):
            for key in _KEYS:
                keys = keys.remove(getattr(torch._C.DispatchKey, key))
            return op.redispatch(keys, *arguments)
    return op(*([*map(_resolved, each)] if isinstance(each, list) else _resolved(each) for each in arguments))


def _resolved(argument: Any) -> Any:
    return argument.resolve_conj().resolve_neg() if isinstance(argument, Tensor) else argument
