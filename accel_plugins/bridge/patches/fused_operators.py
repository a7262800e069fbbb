"""Gives ``symm_mem``'s fused operators a kernel for SDK backends.

The dispatcher takes a kernel before its operator is defined, so nothing is imported until the first call.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, distributed_c10d

from accel_plugins.bridge.backend import unwrap
from accel_plugins.support import torch_internals

#: It serves every device, and yields to a kernel of torch's or a vendor's, registered earlier or later.
_KEY = "CompositeExplicitAutogradNonFunctional"
_libraries: list[torch.library.Library] = []


def add_kernels() -> None:
    _libraries.append(library := torch.library.Library("symm_mem", "IMPL"))
    library.impl("fused_all_gather_matmul", _all_gather_matmul, _KEY)
    library.impl("fused_matmul_reduce_scatter", _matmul_reduce_scatter, _KEY)
    torch_internals.hide_from_dynamo(_all_gather_matmul, _matmul_reduce_scatter)


def _all_gather_matmul(
    A: Tensor, Bs: list[Tensor], gather_dim: int, group_name: str, *, return_A: bool = True
) -> tuple[Tensor | None, list[Tensor]]:
    from accel_plugins.one_sided.fused import all_gather_matmul

    gathered, products = all_gather_matmul(A, Bs, gather_dim, _our_group(group_name, A.device))
    return gathered if return_A else None, products


def _matmul_reduce_scatter(A: Tensor, B: Tensor, reduce_op: str, scatter_dim: int, group_name: str) -> Tensor:
    from accel_plugins.one_sided.fused import matmul_reduce_scatter

    return matmul_reduce_scatter(A, B, reduce_op, scatter_dim, _our_group(group_name, A.device))


def _our_group(name: str, device: torch.device) -> ProcessGroup:
    group = distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
    if torch.device(device.type) not in group._device_types or not unwrap(group, device):
        raise NotImplementedError(
            f"torch has no fused operators for {device.type}, and group {name!r} has no backend for it that "
            "is built with accel-plugins."
        )
    return group
