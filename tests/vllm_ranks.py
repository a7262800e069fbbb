"""Runs a function in ranks whose vLLM finds ``frameworks/vllm_platform.py`` by entry point."""

import importlib
import sys
from pathlib import Path

from accel_plugins import register
from every_backend import generated
from ranks import run_ranks
from sim_ranks import run_on_sim
from vendor_stand_ins import write_distribution


def run_on_platform(backend, function, world_size, folder, may_die=(), **variables):
    """``acme`` is the package that ``accel-plugins new`` writes for a transport."""
    (folder / "acme_vllm.py").write_text('def platform():\n    return "vllm_platform.AcmePlatform"\n')
    write_distribution(folder, "acme-vllm", entry_points="[vllm.platform_plugins]\nacme = acme_vllm:platform")
    source = f"{generated('transport', 'cpu').name}/acme/src"

    def main(rank, size):
        sys.path += [str(folder), str(Path(__file__).with_name("frameworks")), source]
        register(importlib.import_module("accel_acme.backend").AcmePlugin)
        return function(rank, size)

    env = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "ACME_BACKEND": backend, **variables}
    run = run_on_sim if backend == "simccl" else run_ranks
    return run(main, world_size, env=env, timeout=280, may_die=may_die)
