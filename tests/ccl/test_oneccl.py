"""Intel's real oneCCL, on loopback. `.ci/install-oneccl` installs it."""

import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from accel_oneccl import OneCcl
from collective_checks import check_collectives
from ranks import run_ranks
from vendor_stand_ins import write_distribution

needs_oneccl = pytest.mark.skipif(not OneCcl().installed(), reason="oneCCL is not installed")


@needs_oneccl
def test_oneccl_moves_real_data():
    run_ranks(check_collectives, 2, "oneccl")


@needs_oneccl
def test_a_dead_peer_hangs_the_library_but_the_caller_gets_its_timeout():
    def job(rank, size):
        dist.all_reduce(torch.ones(1))
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match="all_reduce"):
            dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        return "survived"

    assert run_ranks(job, 2, "oneccl", group_timeout=8, may_die=[1])[0] == "survived"


@needs_oneccl
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_oneccl_passes_the_suite_on_three_ranks():
    command = [sys.executable, "-m", "accel_plugins", "test", "--backend", "oneccl", "--world-size", "3"]
    subprocess.run(command, check=True)


@needs_oneccl
@pytest.mark.slow
def test_two_messages_to_one_peer_in_a_batch_keep_their_order():
    # In this program oneCCL swaps them in a fifth of the runs or more, if they are in one group.
    command = [sys.executable, "-m", "accel_plugins", "test", "--backend", "oneccl", "--world-size", "3"]
    subprocess.run([*command, "-k", "program[random9]", "--repeat", "60"], check=True)


def test_the_sycl_build_is_refused_before_it_can_crash(tmp_path, monkeypatch):
    write_distribution(tmp_path, "oneccl")
    write_distribution(tmp_path, "oneccl-cpu")
    (tmp_path / "oneccl_cpu-1.0.dist-info/RECORD").write_text("libccl.so.1,,3\n")
    (tmp_path / "libccl.so.1").write_text("much larger")
    monkeypatch.syspath_prepend(tmp_path)
    assert "overwritten" in OneCcl().probe().reason
    (tmp_path / "libccl.so.1").unlink()
    assert not OneCcl().probe()
