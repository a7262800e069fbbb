"""The one sparse collective: the SUM that DDP needs. Its sizes depend on its data, so it has no one route."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

SUMMARY = "all_gather and a local sum. The ranks' numbers of entries differ."


@torch.no_grad()
def sparse_sum(all_gather: Callable[[Tensor, Tensor], None], size: int, tensors: Sequence[Tensor]) -> None:
    """Show every rank all the entries, and let each add them up."""

    def gather_rows(rows: Tensor, counts: Sequence[int]) -> Tensor:
        padded = rows.new_zeros((max(counts), *rows.shape[1:]))
        padded[: len(rows)] = rows
        all_gather(gathered := padded.new_empty((size, *padded.shape)), padded)
        return torch.cat([part[:count] for part, count in zip(gathered, counts, strict=True)])

    (tensor,) = tensors
    mine = tensor.coalesce()
    outline = torch.tensor([mine.indices().shape], device=tensor.device)
    dimensions, counts = gather_rows(outline, [1] * size).t().tolist()
    if len(set(dimensions)) > 1:
        raise ValueError(f"the ranks' tensors have different numbers of sparse dimensions: {dimensions}")
    indices, values = gather_rows(mine.indices().t(), counts).t(), gather_rows(mine.values(), counts)
    tensor.copy_(torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=True).coalesce())
