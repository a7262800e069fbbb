"""Symmetric memory and windows. The suite's level one-sided has most of their cases."""

import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

import accel_plugins
from accel_plugins import SetupError
from accel_plugins.loading import compiler
from every_backend import generated, run_on
from ranks import run_ranks
from resources import resources
from timing import soon

HAS_WINDOWS = hasattr(dist, "_new_window")


@pytest.fixture(scope="module", autouse=True)
def built():
    compiler.ONE_SIDED.make()


def run_level(*arguments, env=None, status=0):
    command = [sys.executable, "-m", "accel_plugins", "test", "--level", "one-sided", *arguments]
    result = subprocess.run(
        command, env={**os.environ, **(env or {})}, capture_output=True, text=True, timeout=280
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("kind", ["shm", "simccl"])
def test_the_manuals_calls(kind):
    def main(rank, device):
        import torch._ops  # so that the closure holds no `torch.ops`, which can't be pickled

        tensor = symm_mem.empty(2, 3, device=device).fill_(rank + 1)
        handle = symm_mem.rendezvous(tensor, dist.group.WORLD)
        assert isinstance(handle, symm_mem._SymmetricMemory) and handle.multicast_ptr == 0
        assert symm_mem.rendezvous(tensor[1], dist.group.WORLD) is handle
        assert handle.buffer_ptrs[rank] == tensor.data_ptr()
        assert symm_mem.rendezvous(torch.ones(1, device=device), dist.group.WORLD) is None
        with pytest.raises(NotImplementedError, match="kernels"):
            handle.buffer_ptrs_dev  # noqa: B018
        handle.barrier()
        assert handle.get_buffer(1 - rank, (2, 3), torch.float32).tolist() == [[2 - rank] * 3] * 2
        for each in (tensor, accel_plugins.empty(2, 3).copy_(tensor)):
            total = torch.ops.symm_mem.one_shot_all_reduce(each, "sum", dist.group.WORLD.group_name)
            assert total.tolist() == [[3] * 3] * 2

    run_on(kind, main)


@pytest.mark.slow
def test_a_loop_that_makes_and_drops_them_levels_off():
    def main(rank, size):
        def step():
            symm_mem.rendezvous(symm_mem.empty(1 << 16), dist.group.WORLD).barrier()
            dist.all_reduce(symm_mem.empty(1 << 16).zero_())
            if HAS_WINDOWS:
                dist._new_window(accel_plugins.empty(1 << 18)).tensor_deregister()
            return len([each for each in resources() if "/dev/shm" in str(each)])

        gc.disable()
        counts = [step() for _ in range(30)]
        assert max(counts[10:]) <= max(counts[:10]) + 2, counts

    run_ranks(main, 2, "shm")


def test_a_pool_never_reuses_what_a_peer_can_still_write():
    def main(rank, size):
        handle = symm_mem.rendezvous(accel_plugins.empty(8), dist.group.WORLD)
        later = accel_plugins.empty(8).zero_()
        dist.barrier()
        handle.get_buffer(1 - rank, (8,), torch.float32).fill_(1)
        handle.barrier()
        assert not later.any()

    run_ranks(main, 2, "shm")


def test_ranks_may_be_threads_in_a_group_of_their_own():
    def main(rank, size):
        def thread(rank):
            group = accel_plugins.create_group("shm", store=shared_store, rank=rank, size=2)
            dist.all_reduce(pooled := accel_plugins.empty(1 << 18, group=group).fill_(1), group=group)
            if HAS_WINDOWS:
                window = dist._new_window(pooled, group)
                window.put(torch.tensor([7.0 + rank]), 1 - rank, 0, False)
                window.wait_signal(1 - rank, False)
            group.shutdown()
            return pooled[:2].tolist()

        shared_store = dist.HashStore()
        return list(ThreadPoolExecutor(2).map(thread, range(2)))

    assert run_ranks(main, 1) == [[[8, 2], [7, 2]] if HAS_WINDOWS else [[2, 2]] * 2]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="this release can't shrink a group")
def test_survivors_meet_again_on_the_same_tensor_after_a_death_in_its_all_reduce():
    def main(rank, size):
        tensor = symm_mem.empty(1 << 22)
        old = symm_mem.rendezvous(tensor, dist.group.WORLD)
        if rank == 2:
            soon(0.2, lambda: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(dist.DistBackendError):
            while True:
                dist.all_reduce(tensor)
        dist.shrink_group([2], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        with pytest.raises(dist.DistBackendError):
            old.barrier()
        handle = symm_mem.rendezvous(tensor.fill_(rank + 1), dist.group.WORLD)
        assert handle.get_buffer(1 - rank, tensor.shape, tensor.dtype).eq(2 - rank).all()
        handle.barrier()
        dist.all_reduce(pooled := accel_plugins.empty(1 << 18).fill_(1))
        assert pooled.eq(2).all()

    run_ranks(main, 3, "shm", may_die=[2])


def test_ctrl_c_ends_a_wait_and_the_group():
    def main(rank, size):
        handle = symm_mem.rendezvous(symm_mem.empty(1), dist.group.WORLD)
        soon(0.1, lambda: os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            handle.wait_signal(0)
        with pytest.raises(dist.DistBackendError, match="interrupted"):
            handle.barrier()

    run_ranks(main, 1, "shm")


def test_a_wait_has_its_own_timeout():
    def main(rank, size):
        handle = symm_mem.rendezvous(symm_mem.empty(1), dist.group.WORLD)
        with pytest.raises(dist.DistBackendError, match=r"wait_signal on channel 2 timed out after 0\.05 s"):
            handle.wait_signal(0, channel=2, timeout_ms=50)

    run_ranks(main, 1, "shm")


@pytest.mark.slow
def test_islands_refuse_but_one_islands_group_works():
    def main(rank, device):
        tensor, island = symm_mem.empty(4), dist.new_group([1, 2])
        with pytest.raises(SetupError, match="several islands"):
            symm_mem.rendezvous(tensor, dist.group.WORLD)
        if HAS_WINDOWS:
            assert not dist._supports_window()
            with pytest.raises(SetupError, match="several islands"):
                dist._new_window(tensor)
        if rank:
            symm_mem.rendezvous(tensor, island).barrier()

    run_on("islands", main, 3)


def test_other_backends_refuse_and_need_no_compiler_to():
    def main(rank, size):
        with pytest.raises(SetupError, match=r"'relay' has no memory.*share_memory"):
            symm_mem.empty(4)

    run_ranks(main, 1, "relay", env={"CXX": "no-such-compiler"})

    def beside_shm(rank, size):
        for backend, why in (("gloo", "built with the SDK"), ("relay", "share_memory")):
            with pytest.raises(SetupError, match=why):
                symm_mem.rendezvous(symm_mem.empty(4), dist.new_group(backend=backend))

    run_ranks(beside_shm, 1, "shm")


@pytest.mark.slow
@pytest.mark.parametrize("backend, device", [("shm", "cpu"), ("simccl", "sim")])
def test_a_sample_of_the_level(backend, device):
    cases = "not (fused or _owner or n131 or rank0 or output_pooled or fsdp2)"
    assert "✓ all pass" in run_level(
        "--backend", backend, "--device", device, "--world-size", "3", "-k", cases
    )


STREAM_FAULTS = {
    "pool[stream-record_stream": "pool._watch_record_stream = lambda: None",
    "pool[stream-other_stream": "pool.has_streams = lambda device: False",
    "symmetric_memory[stream-signal": """
def write(self, *arguments, correct=words.Words.write):
    with torch.Stream("sim"):
        correct(self, *arguments)

words.Words.write = write
""",
}


@pytest.mark.heavy
@pytest.mark.parametrize("case", STREAM_FAULTS)
def test_a_planted_fault_of_stream_order_is_caught(case, tmp_path):
    source = f"import torch\nfrom accel_plugins.one_sided import pool, words\n{STREAM_FAULTS[case]}"
    (tmp_path / "fault.py").write_text(source)
    target = "--import", "fault", "--backend", "simccl", "--device", "sim"
    assert " wrong\n" in run_level(*target, "-k", case, env={"PYTHONPATH": str(tmp_path)}, status=1)


@pytest.mark.heavy
@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_generated_package_gets_the_whole_level_from_the_one_method(device, tmp_path):
    lender = {
        "cpu": "accel_shm.communicator import ShmCommunicator",
        "sim": "accel_sim.simccl import HostDriven",
    }
    (tmp_path / "sharing.py").write_text(f"""
import dataclasses
import accel_plugins
from accel_acme.backend import AcmeCommunicator, AcmePlugin
from {lender[device]} as Lender

AcmeCommunicator.share_memory = staticmethod(Lender.share_memory)
AcmePlugin.capabilities = dataclasses.replace(AcmePlugin.capabilities, shares_memory=True)
accel_plugins.register(AcmePlugin)
""")
    env = {"PYTHONPATH": f"{tmp_path}:{generated('transport', device).name}/acme/src"}
    env |= {"ACCEL_PLUGINS_SIM": "4"} if device == "sim" else {}
    output = run_level(
        "--import", "sharing", "--backend", "acme", "--device", device, "-k", "not fused", env=env
    )
    assert "dead_owner" in output
