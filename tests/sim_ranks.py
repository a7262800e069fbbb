"""Runs a function in ranks that have the sim device."""

import functools

import pytest

from ranks import run_ranks

MINIMAL = {"ACCEL_PLUGINS_SIM_MINIMAL": "1"}
NARROW = {"ACCEL_PLUGINS_SIM_NARROW": "1"}


def run_on_sim(function, world_size, backend=None, *, env=None, plugins=(), group_timeout=60, **options):
    """Like ``run_ranks``. Rank r is bound to sim:r, and there is one device more than there are ranks."""

    def main(rank, world_size):
        import os
        from datetime import timedelta

        import torch
        import torch.distributed as dist

        import accel_plugins
        from accel_sim import runtime

        runtime.install()
        torch.sim.set_device(rank)
        for plugin in plugins:
            accel_plugins.register(plugin)
        if backend:
            timeout = timedelta(seconds=group_timeout)
            dist.init_process_group(backend, os.environ["INIT_METHOD"], timeout, world_size, rank)
        return function(rank, world_size)

    return run_ranks(
        main, world_size, env={"ACCEL_PLUGINS_SIM": str(world_size + 1), **(env or {})}, **options
    )


def in_sim_process(test=None, *, env=None):
    """Decorate a test to run in a process of its own with two sim devices."""
    if test is None:
        return functools.partial(in_sim_process, env=env)

    @functools.wraps(test)
    def run(**arguments):
        run_on_sim(lambda rank, world_size: test(**arguments), 1, env=env)

    return run


def run_on(backend, function, world_size=2, **options):
    """Call ``function(rank, device)`` on the device that the backend is made for."""
    if backend == "simccl":
        return run_on_sim(lambda rank, size: function(rank, f"sim:{rank}"), world_size, backend, **options)
    return run_ranks(lambda rank, size: function(rank, "cpu"), world_size, backend, **options)


on_every_backend = pytest.mark.parametrize("backend", ["shm", "relay", "simccl"])
