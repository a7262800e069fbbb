"""Runs a function on each kind of backend, the packages that ``accel-plugins new`` writes included."""

import functools
import importlib
import os
import subprocess
import sys
import tempfile
from dataclasses import replace

import pytest

from accel_plugins import register, scaffold
from accel_sim import Simccl
from accel_sim.simccl import StreamOrdered
from ranks import IN_PYTHON, run_ranks
from sim_ranks import run_on_sim
from toy_backends import init

GENERATED = ("transport", "ccl", "transport on sim", "ccl on sim")
ON_CPU = (
    "shm",
    "shm in Python",
    "relay",
    "islands",
    "transport",
    "transport without abort",
    "ccl",
    "ccl in Python",
)
HOST_DRIVEN = (*ON_CPU, "transport without abort on sim", "ccl on sim")
ALL = (*HOST_DRIVEN, "simccl")
QUICK = ("shm", "transport", "simccl")


def on(*kinds):
    """The kinds that are not ``QUICK`` are slow tests."""
    marked = [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in kinds]
    return pytest.mark.parametrize("kind", marked)


class Quiet(StreamOrdered):
    """Stands in for NCCL, whose kernel just leaves its stream when it is aborted."""

    def _launch(self, kernel, *tensors):
        import torch

        def quietly(*views):
            try:
                self.check()
                kernel(*views)
            except Exception as error:
                self._failure = self._failure or error

        torch.sim.launch(quietly, *tensors)


class QuietPlugin(Simccl):
    name, communicator, default_for_device = "quiet", Quiet, False


@functools.cache
def generated(template, device):
    """Return a folder that holds the unedited package ``acme``, and lasts as long as this process."""
    folder = tempfile.TemporaryDirectory()
    previous = os.getcwd()
    try:
        os.chdir(folder.name)
        scaffold.write_package("acme", template, device)
    finally:
        os.chdir(previous)
    if template == "ccl":
        command = "cc -shared -fPIC -fwrapv -pthread standin/standin.c -o src/accel_acme/libstandin.so"
        subprocess.run(command.split(), cwd=f"{folder.name}/acme", check=True)
    return folder


def run_on(kind, function, world_size=2, *, group_timeout=60, env=None, **options):
    """Call ``function(rank, device)`` in a world of that kind. On islands, rank 0 has one of its own."""
    backend, on_sim = kind.split()[0], kind.endswith("sim") or kind in ("simccl", "quiet")
    source = None
    if backend in ("transport", "ccl"):
        source = f"{generated(backend, 'sim' if on_sim else 'cpu').name}/acme/src"

    def main(rank, size):
        if source:
            sys.path.append(source)
            plugin = importlib.import_module("accel_acme.backend").AcmePlugin
            if "without abort" in kind:
                plugin.capabilities = replace(plugin.capabilities, abort=False)
            register(plugin)
        if kind == "quiet":
            register(QuietPlugin)
        if kind == "islands":
            os.environ["ACCEL_PLUGINS_ISLAND"] = str(min(rank, 1))
        init("acme" if source else "shm" if kind == "islands" else backend, rank, size, group_timeout)
        return function(rank, f"sim:{rank}" if on_sim else "cpu")

    env = {**(IN_PYTHON if kind.endswith("Python") else {}), **(env or {})}
    return (run_on_sim if on_sim else run_ranks)(main, world_size, env=env, **options)
