"""Keeps the table in docs/algorithms.md true. When it fails, it prints the new rows."""

from pathlib import Path

import torch

from accel_plugins.engine.planning import forms
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.support.units import format_size, parse_size
from route_checker import count, make_call
from toy_backends import toy

PAGE = Path(__file__).parents[2] / "docs" / "algorithms.md"


def cost(op, nbytes, dtype, size):
    length = nbytes // dtype.itemsize // (1 if op in ("all_reduce", "broadcast") else size)
    declaration = Declaration(toy(), 0, tuple(range(size)), size, torch.device("cpu"))
    route = forms.plan(make_call(op, 0, size, length, dtype), declaration, None)
    counts = count(route)
    algorithm = route.algorithm.removeprefix("derived + ").partition(" + ")[0]
    return f"{algorithm}: {counts.steps:,}, {counts.messages_sent:,}, {format_size(counts.bytes_sent)}"


def test_the_table_is_what_the_engine_plans():
    header, _, *rows = (
        PAGE.read_text().partition("## Costs")[2].partition("\n\n|")[2].partition("\n\n")[0].splitlines()
    )
    sizes = [int(cell.split()[0].replace(",", "")) for cell in header.split("|")[1:-1]]
    assert sizes == [8, 64, 1024, 4096] and len(rows) > 10
    computed = []
    for row in rows:
        call = row.split("|")[1].strip()
        op, nbytes, dtype = call.split(", ")
        cells = [cost(op, parse_size(nbytes), getattr(torch, dtype), size) for size in sizes]
        computed.append(f"| {' | '.join([call, *cells])} |")
    assert rows == computed, "\n".join(["", *computed])
