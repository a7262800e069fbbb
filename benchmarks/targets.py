"""Measures the project's speed and memory targets, and prints each figure beside its target.

    python benchmarks/targets.py              # everything
    python benchmarks/targets.py gloo derived # some rows

Every figure is a ratio taken in one run. The exit status is 1 if a target is missed. They are for the
compiled path; ACCEL_PLUGINS_COMPILED=0 measures the other.
"""

from __future__ import annotations

import os
import pkgutil
import sys

import click

from accel_plugins import SetupError

ROWS = {
    "calls": "every_call:measure",
    "uncompiled": "every_call:without_the_compiled_path",
    "sim": "every_call:on_sim",
    "ucx": "against_ucx:measure",
    "gloo": "collectives:shm_against_gloo",
    "mpich": "against_mpich:measure",
    "mpich_two_copies": "against_mpich:without_direct_reads",
    "oversubscribed": "collectives:more_ranks_than_cores",
    "fake": "against_fake:measure",
    "deepspeed": "against_deepspeed:measure",
    "thread": "busy_thread:measure",
    "relay": "collectives:relay_against_gloo",
    "derived": "collectives:derived_against_native",
    "memory": "extra_memory:measure",
    "training": "training_step:measure",
    "fused": "fused:measure",
    "import": "import_hook:measure",
    "suite": "suite_time:measure",
    "messages": "many_messages:measure",
    "groups": "many_groups:measure",
    "islands": "islands:measure",
    "one_copy": "one_copy:measure",
    "pool": "pool:measure",
    "pool_mpich": "pool:against_mpich",
    "pool_fsdp2": "pool:fsdp2",
    "deaths": "deaths:measure",
}


@click.command(help=__doc__)
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)))
def main(rows: tuple[str, ...]) -> None:
    os.environ.setdefault("ACCEL_PLUGINS_COMPILED", "1")
    figures = []
    for row in rows or ROWS:
        print(f"\n== {row}", flush=True)
        try:
            figures += pkgutil.resolve_name(ROWS[row])()
        except SetupError as error:
            figures.append(f"not run {row}: {error}")
    print("", *figures, sep="\n")
    if any(isinstance(figure, str) for figure in figures):
        sys.exit(2)
    sys.exit(0 if all(figure.met for figure in figures) else 1)


if __name__ == "__main__":
    main()
