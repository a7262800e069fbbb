"""What the suite demands of the native backends that can't run here, against what their sources refuse."""

import mmap
from pathlib import Path

import pytest
import torch

from accel_hccl import Ascend, Gaudi
from accel_nccl import Nccl
from accel_plugins.support.selection import select
from accel_xccl import Ccl, Xccl


def test_the_installed_nccl_backend_refuses_the_list_all_gather_as_declared():
    library = Path(torch.__file__).parent / "lib/libtorch_cuda.so"
    if not (torch.distributed.is_nccl_available() and library.exists()):
        pytest.skip("this torch was built without NCCL")
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as code:
        refuses = code.find(b"ProcessGroupNCCL does not support allgather_coalesced") >= 0
    assert refuses == ("coalesced_list_all_gather" in Nccl().capabilities.refuses)


@pytest.mark.parametrize("plugin", [Xccl, Ccl, Gaudi, Ascend])
def test_only_the_coalesced_form_that_a_backend_lacks_is_excused(plugin):
    refuses = set(plugin.capabilities.refuses)
    assert {"coalesced_list_all_gather", "gather_into_tensor"} <= refuses
    assert "coalesced" not in refuses


def test_gaudi_promises_no_ragged_lists_and_no_batches():
    assert "ragged_all_to_all" in Gaudi.capabilities.refuses
    assert not Gaudi.capabilities.supports_coalescing


def test_the_known_deadlock_of_ccl_covers_rings_that_start_alike_and_no_others():
    rings = {"batch_isend_irecv[float32-n37]", "batch_isend_irecv[float32-n5x3-receives_first]"}
    others = {"batch_isend_irecv[float32-n5x3-alternating]", "send[float32-n5x3-root0-ring]"}
    (fault,) = Ccl.capabilities.known_faults
    assert select(fault.cases, rings | others, partial_words=False) == rings
