"""Runs the collective and DDP tests that ship in torch against a CPU backend.

    pip install expecttest
    python benchmarks/torch_own_tests.py --backend shm

torch picks these tests by the backend's name. Here a backend gets all that torch runs on gloo, and the CPU
tests that it keeps for MPI.
"""

from __future__ import annotations

import multiprocessing
import os
import sys
import unittest
from typing import Any
from unittest import mock

import click

# Tests that only torch's own backends can pass, by the start of their names.
ONLY_FOR_GLOO = {
    "test_monitored_barrier": "it expects gloo's own words, and up to 2.13 torch refuses other backends",
    "test_ddp_logging_data": "torch logs every third-party backend as 'custom'",
}


def load_tests(backend: str, world_size: int) -> type[unittest.TestCase]:
    from torch.testing._internal import common_distributed, common_utils

    # This asks for 8 ranks, but the tests that it guards use ranks 1 and 2.
    common_distributed.skip_if_small_worldsize = lambda test: test
    # These would start the ranks, only to find no GPU.
    common_distributed.skip_if_no_gpu = skip = common_utils.skip_but_pass_in_sandcastle("needs a GPU")
    common_distributed.skip_if_lt_x_gpu = lambda *_, **__: skip
    # The module reads these while it is imported, to decide what to skip.
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(world_size))
    from torch.testing._internal.distributed import distributed_test

    distributed_test.BACKEND = os.environ["BACKEND"] = backend

    class TorchTests(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self) -> None:
            super().setUp()
            # Forking saves importing torch again in every rank of every test.
            self._start_processes(multiprocessing.get_context("fork").Process)

        def _test_accumulate_gradients_no_sync(self, *arguments: Any, **options: Any) -> None:
            # This builds a CPU model only for a backend whose name it knows. The group exists by now.
            with mock.patch.object(distributed_test, "BACKEND", "gloo"):
                super()._test_accumulate_gradients_no_sync(*arguments, **options)

    for name in unittest.TestLoader().getTestCaseNames(TorchTests) if backend != "gloo" else ():
        test = getattr(TorchTests, name)
        if getattr(test, "__unittest_skip_why__", "").startswith("Only MPI supports"):
            test.__unittest_skip__ = False
        for prefix, reason in ONLY_FOR_GLOO.items():
            if name.startswith(prefix):
                test.__unittest_skip__, test.__unittest_skip_why__ = True, reason
    return TorchTests


@click.command(help=__doc__)
@click.option("--backend", required=True)
@click.option("--world-size", type=click.IntRange(min=3), default=4, show_default=True)
@click.option("-k", "patterns", multiple=True, help="Run the tests whose name matches this glob; may repeat.")
def main(backend: str, world_size: int, patterns: tuple[str, ...]) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ["OMP_NUM_THREADS"] = "1"
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*.{pattern}" for pattern in patterns] or None
    tests = loader.loadTestsFromTestCase(load_tests(backend, world_size))
    result = unittest.TextTestRunner(verbosity=2).run(tests)
    sys.exit(0 if result.wasSuccessful() and result.testsRun > len(result.skipped) else 1)


if __name__ == "__main__":
    main()
