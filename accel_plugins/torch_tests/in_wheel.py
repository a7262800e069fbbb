"""The collective and DDP tests that ship in torch. It picks them by the backend's name: these are gloo's."""

from __future__ import annotations

import os
import unittest
from typing import Any

import torch
import torch.distributed as dist
from torch.testing._internal import common_distributed

# The module reads these while it is imported. Its tests "for GPUs" name CUDA.
os.environ["BACKEND"] = "gloo"
if not torch.cuda.is_available():
    common_distributed.skip_if_no_gpu = _skip = unittest.skip("it is written for CUDA")  # type: ignore[assignment]
    common_distributed.skip_if_lt_x_gpu = lambda *_, **__: _skip  # type: ignore[assignment]
from torch.testing._internal.distributed import distributed_test

# Tests that only torch's own backends can pass, by the start of their names.
_ONLY_FOR_GLOO = {
    "test_monitored_barrier": "it expects gloo's own words",
    "test_ddp_logging_data": "it expects gloo's name in torch's log",
    "test_get_backend": "it expects gloo's name",
    "test_backend_": "it expects gloo's name",
}


class TestDistributed(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    """Their tensors are made on the default device, so they run on any."""

    def setUp(self) -> None:
        for start, reason in _ONLY_FOR_GLOO.items():
            if self._testMethodName.startswith(start):
                self.skipTest(reason)
        super().setUp()
        self._spawn_processes()

    def run_test(self, *arguments: Any) -> None:
        device_type = os.environ["ACCEL_PLUGINS_DEVICE"]
        if device_type != "cpu":
            torch.set_default_device(device_type)
        assert dist.is_initialized()
        super().run_test(*arguments)


for _name in unittest.TestLoader().getTestCaseNames(TestDistributed):
    if getattr(_test := getattr(TestDistributed, _name), "__unittest_skip_why__", "").startswith("Only MPI"):
        _test.__unittest_skip__ = False
