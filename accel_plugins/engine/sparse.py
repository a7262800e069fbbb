"""The one sparse collective: the SUM that DDP needs for sparse embeddings."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from accel_plugins.engine.call import Call, Spec
from accel_plugins.engine.native import Route
from accel_plugins.engine.routes import Router


def is_sparse_sum(call: Call) -> bool:
    is_sum = call.name == "all_reduce" and call.reduction is not None and call.reduction.op == "sum"
    return is_sum and [spec.layout for spec in call.outputs] == [torch.sparse_coo]


def sparse_sum(router: Router, spec: Spec) -> Callable[[Sequence[Tensor], Sequence[Tensor]], None]:
    """Show every rank all the entries, and let each add them up."""
    gather_integers = router.find("all_gather", torch.int64, spec.device)
    gather_values = router.find("all_gather", spec.dtype, spec.device)
    router.host_routes += 1  # the numbers of entries are read on the host

    def everyones(all_gather: Route, rows: Tensor, counts: Sequence[int]) -> Tensor:
        padded = rows.new_zeros((max(counts), *rows.shape[1:]))
        padded[: len(rows)] = rows
        gathered = padded.new_empty((router.size, *padded.shape))
        if padded.numel():
            all_gather(gathered.view(-1), padded.view(-1))
        return torch.cat([part[:count] for part, count in zip(gathered, counts, strict=True)])

    @torch.no_grad()
    def steps(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        mine = outputs[0].coalesce()
        outline = torch.tensor([mine.indices().shape], device=spec.device)
        dimensions, counts = everyones(gather_integers, outline, [1] * router.size).t().tolist()
        if len(set(dimensions)) > 1:
            raise ValueError(f"the ranks' tensors have different numbers of sparse dimensions: {dimensions}")
        indices = everyones(gather_integers, mine.indices().t(), counts).t()
        values = everyones(gather_values, mine.values(), counts)
        outputs[0].copy_(
            torch.sparse_coo_tensor(indices, values, spec.shape, check_invariants=True).coalesce()
        )

    return steps
