"""Calls a collective that the vendor implements, in as many padded pieces as its declaration asks for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from accel_plugins.engine.link import Link
from accel_plugins.engine.wire import Epilogue, Wire, run_all

Route = Callable[..., None]


class Role(NamedTuple):
    """What a collective does with one of its tensors, which holds ``rows`` equal parts."""

    rows: int
    reads: bool
    writes: bool


def roles(op: str, rank: int, size: int, arguments: Sequence[Any]) -> tuple[Role, ...]:
    """Describe the tensors at the start of a Communicator method's arguments."""
    if op == "broadcast":
        return (Role(1, arguments[-1] == rank, arguments[-1] != rank),)
    if op in ("all_reduce", "reduce"):
        return (Role(1, True, op == "all_reduce" or arguments[-1] == rank),)
    output_rows = size if op in ("all_gather", "gather", "all_to_all") else 1
    input_rows = size if op in ("scatter", "reduce_scatter", "all_to_all") else 1
    return Role(output_rows, False, True), Role(input_rows, True, False)


def native_route(link: Link, op: str, wire: Wire) -> Route:
    run = link.runner(op)
    if wire.is_direct:
        return run

    def run_in_pieces(*arguments: Any) -> None:
        fitted = list(arguments)
        conversions: Epilogue = []
        tensors = {
            index: (wire.convert(arguments[index], role.writes, conversions), role)
            for index, role in enumerate(roles(op, link.rank, link.size, arguments))
            if arguments[index] is not None
        }
        length = min(tensor.numel() // role.rows for tensor, role in tensors.values())
        for span in wire.spans(length):
            copies: Epilogue = []
            for index, (tensor, role) in tensors.items():
                fitted[index] = wire.piece(tensor, role.rows, span, role.reads, role.writes, copies)
            run(*fitted)
            run_all(copies)
        run_all(conversions)

    return run_in_pieces


def native_uneven_route(link: Link, wire: Wire, itemsize: int) -> Route:
    """For ``all_to_all_v``. No rank knows the others' counts, so the wire must keep lengths as they are."""
    run = link.runner("all_to_all_v")
    if wire.is_direct:
        return run

    def run_as_bytes(output: Tensor, input: Tensor, *counts: Sequence[int]) -> None:
        epilogue: Epilogue = []
        tensors = wire.convert(output, True, epilogue), wire.convert(input, False, epilogue)
        carried = [wire.piece(tensor, 1, (0, tensor.numel()), False, False, epilogue) for tensor in tensors]
        run(*carried, *([count * itemsize for count in side] for side in counts))
        run_all(epilogue)

    return run_as_bytes
