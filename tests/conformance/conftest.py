from dataclasses import replace

import pytest

from accel_plugins.conformance.runner import Request, run_suite
from accel_plugins.launch import Ranks, resolve_target


@pytest.fixture(scope="session")
def suite():
    """Run the suite on a CPU backend. The ranks of each world size import torch only once."""
    base = resolve_target("gloo", world_size=1)
    pools = {}

    def run(backend, expression, world_size=2, imports=(), **request):
        target = replace(base, backend=backend, world_size=world_size, imports=tuple(imports))
        if world_size not in pools:
            pools[world_size] = Ranks(target)
            pools[world_size].preload += ["accel_plugins.bridge.factory", "conformance.planted"]
        ranks = pools[world_size]
        ranks.retarget(target)
        try:
            return run_suite(ranks, Request(expression=expression, **{"timeout": 90, **request}))
        finally:
            ranks.kill()

    yield run
    for ranks in pools.values():
        ranks.__exit__(None)
