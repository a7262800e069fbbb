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

import click


def load_tests(backend: str, world_size: int) -> type[unittest.TestCase]:
    from torch.testing._internal import common_distributed

    # This asks for 8 ranks, but the tests that it guards use ranks 1 and 2.
    common_distributed.skip_if_small_worldsize = lambda test: test
    # The module reads these while it is imported, to decide what to skip.
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(world_size))
    from torch.testing._internal.distributed import distributed_test

    distributed_test.BACKEND = os.environ["BACKEND"] = backend

    class TorchTests(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self) -> None:
            super().setUp()
            # Forking saves importing torch again in every rank of every test.
            self._start_processes(multiprocessing.get_context("fork").Process)

    for name in unittest.TestLoader().getTestCaseNames(TorchTests):
        test = getattr(TorchTests, name)
        if backend != "gloo" and getattr(test, "__unittest_skip_why__", "").startswith("Only MPI supports"):
            test.__unittest_skip__ = False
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
