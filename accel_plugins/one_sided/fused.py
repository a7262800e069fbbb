"""``symm_mem``'s fused operators, made of a group's own collectives.

The rows are cut into pieces, and one piece travels while another is multiplied. No sum is cut, so the
rounding is that of the unfused pair. Inductor asserts that results have the strides of torch's meta kernels.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, ReduceScatterOptions
from torch.distributed.distributed_c10d import AllgatherOptions

_MOST_PIECES = 4
#: Of one rank's part of a piece. With fewer rows a product is inefficient, and with fewer bytes a collective.
_LEAST_ROWS, _LEAST_BYTES = 128, 256 << 10
_REDUCE_OPS = {"sum": ReduceOp.SUM, "avg": ReduceOp.AVG}


def all_gather_matmul(
    shard: Tensor, weights: Sequence[Tensor], dim: int, group: ProcessGroup
) -> tuple[Tensor, list[Tensor]]:
    """Return the ranks' shards, joined along ``dim``, and the product of that with each weight."""
    size, dim = group.size(), _checked_dim("gather_dim", dim, shard)
    joins_columns = dim == shard.ndim - 1
    width = shard.shape[-1] * (size if joins_columns else 1)
    for weight in weights:
        _check_factors(shard, weight, width)
    first = 0 if joins_columns else dim
    moved = shard.movedim(first, 0)
    own = moved.flatten(0, -2).contiguous()
    whole = own.new_empty(len(own) * (1 if joins_columns else size), width)
    products = [own.new_empty(len(whole), weight.shape[1]) for weight in weights]

    def multiply(source: Tensor, start: int) -> None:
        for weight, product in zip(weights, products, strict=True):
            torch.mm(source, weight, out=product[start : start + len(source)])

    pieces = _pieces(own)
    if len(pieces) == 1 and not joins_columns:
        _wait(group._allgather_base(whole, own, _gathering(in_background=False)))
        multiply(whole, 0)
    else:
        parts = whole.tensor_split(size, dim=int(joins_columns))
        agreement = _agree_on(pieces, group, own)
        # A library gathers into one tensor, so a list of views would be staged in fresh memory anyway.
        buffers = [own.new_empty(size * len(own[piece]), own.shape[1]) for piece in pieces]
        arrivals = [
            group._allgather_base(buffer, own[piece], _gathering(in_background=True))
            for piece, buffer in zip(pieces, buffers, strict=True)
        ]
        if joins_columns:
            starts = [0]
        else:
            multiply(own, group.rank() * len(own))
            starts = [rank * len(own) for rank in range(size) if rank != group.rank()]
        _wait(agreement)
        for piece, buffer, arrival in zip(pieces, buffers, arrivals, strict=True):
            arrival.wait()
            for part, rows in zip(parts, buffer.tensor_split(size), strict=True):
                part[piece].copy_(rows)
            for start in starts:
                multiply(whole[start:][piece], start + piece.start)

    def unflatten(matrix: Tensor) -> Tensor:
        length = len(moved) * (1 if joins_columns else size)
        return matrix.view(length, *moved.shape[1:-1], matrix.shape[1]).movedim(0, first)

    # With one rank the meta kernel leaves the gathered tensor in the order of its dimensions.
    gathered = unflatten(whole).contiguous() if size == 1 else unflatten(whole)
    return gathered, [unflatten(product) for product in products]


def matmul_reduce_scatter(
    input: Tensor, weight: Tensor, reduce_op: str, dim: int, group: ProcessGroup
) -> Tensor:
    """Return this rank's part, along ``dim``, of the sum or the mean of the ranks' products."""
    size, dim = group.size(), _checked_dim("scatter_dim", dim, input)
    _check_factors(input, weight, input.shape[-1])
    if reduce_op not in _REDUCE_OPS:
        raise ValueError(f"reduce_op must be 'sum' or 'avg', but is {reduce_op!r}.")
    splits_columns = dim == input.ndim - 1
    if (length := weight.shape[1] if splits_columns else input.shape[dim]) % size:
        raise ValueError(
            f"the product's dimension {dim} has {length} elements, which {size} ranks can't share."
        )
    first = 0 if splits_columns else dim
    moved = input.movedim(first, 0)
    rows = moved.flatten(0, -2)
    if splits_columns:
        output = rows.new_empty(*moved.shape[:-1], length // size)
    else:
        output = rows.new_empty(length // size, *moved.shape[1:-1], weight.shape[1])
    own = output.flatten(0, -2)

    pieces = _pieces(own)
    if len(pieces) == 1 and not splits_columns:
        product = torch.mm(rows, weight, out=rows.new_empty(len(rows), weight.shape[1]))
        _wait(group._reduce_scatter_base(own, product, _reducing(reduce_op, in_background=False)))
    else:
        lefts = [rows] * size if splits_columns else rows.tensor_split(size)
        rights = weight.tensor_split(size, dim=1) if splits_columns else [weight] * size
        works = [_agree_on(pieces, group, own)]
        for piece in pieces:
            product = rows.new_empty(size * len(own[piece]), own.shape[1])
            for left, right, part in zip(lefts, rights, product.tensor_split(size), strict=True):
                torch.mm(left[piece], right, out=part)
            works += [
                group._reduce_scatter_base(own[piece], product, _reducing(reduce_op, in_background=True))
            ]
        for work in works:
            _wait(work)
    return output.movedim(0, first).contiguous()


def _pieces(own: Tensor) -> list[slice]:
    """Cut the rows of one rank's part. Only that counts, since the ranks' weights may differ in shape."""
    count = max(1, min(_MOST_PIECES, len(own) // _LEAST_ROWS, own.nbytes // _LEAST_BYTES))
    bounds = [len(own) * index // count for index in range(count + 1)]
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def _agree_on(pieces: Sequence[slice], group: ProcessGroup, own: Tensor) -> Any:
    """Start a call that is a mismatch if the ranks have different numbers of pieces, even of one size."""
    if len(pieces) == 1:
        return None
    sent = own.new_empty(len(pieces))
    return group._allgather_base(
        own.new_empty(len(sent) * group.size()), sent, _gathering(in_background=True)
    )


def _gathering(*, in_background: bool) -> AllgatherOptions:
    options = AllgatherOptions()
    options.asyncOp = in_background
    return options


def _reducing(reduce_op: str, *, in_background: bool) -> ReduceScatterOptions:
    options = ReduceScatterOptions()
    options.reduceOp, options.asyncOp = _REDUCE_OPS[reduce_op], in_background
    return options


def _wait(work: Any) -> None:
    if work is not None:
        work.wait()


def _checked_dim(name: str, dim: int, left: Tensor) -> int:
    if left.ndim < 2:
        raise ValueError(f"A must have at least 2 dimensions, but its shape is {tuple(left.shape)}.")
    if not -left.ndim <= dim < left.ndim:
        raise ValueError(f"{name} is {dim}, but A has {left.ndim} dimensions.")
    return dim % left.ndim


def _check_factors(left: Tensor, right: Tensor, width: int) -> None:
    """Refuse before any piece has been sent, so that the group stays usable."""
    if right.ndim != 2 or len(right) != width:
        raise ValueError(f"B must be a matrix of {width} rows, but its shape is {tuple(right.shape)}.")
    if (left.dtype, left.device) != (right.dtype, right.device):
        raise ValueError(f"A is {left.dtype} on {left.device}, but B is {right.dtype} on {right.device}.")
    if torch.is_grad_enabled() and (left.requires_grad or right.requires_grad):
        raise RuntimeError(
            "torch has no derivative of the fused operators, but a factor requires grad. Call them in a "
            "torch.autograd.Function, or under torch.no_grad()."
        )
