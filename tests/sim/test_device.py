"""sim is a device as far as torch can tell."""

import copy
import ctypes
import faulthandler
import io
import os
import signal

import pytest
import torch

from accel_plugins import DTYPES
from sim_ranks import MINIMAL, in_sim_process, run_on_sim


@in_sim_process
def test_it_is_the_accelerator():
    assert torch.accelerator.current_accelerator().type == "sim"
    assert torch.accelerator.device_count() == 2
    torch.accelerator.set_device_index(1)
    assert torch.empty(1, device="sim").device == torch.device("sim:1")
    with pytest.raises(RuntimeError, match="sim:2 does not exist"):
        torch.empty(1, device="sim:2")


@in_sim_process
def test_every_dtype_makes_the_round_trip():
    for name in DTYPES:
        host = torch.arange(12).reshape(3, 4).to(getattr(torch, name))
        back = host.to("sim:0").t().to("sim:1").contiguous().cpu()
        assert torch.equal(back.view(torch.uint8), host.t().contiguous().view(torch.uint8)), name


@in_sim_process
def test_operators_match_the_cpu():
    programs = [
        lambda x: (x @ x.t()).relu().softmax(1),
        lambda x: x[x > 0],
        lambda x: x[torch.tensor([2, 0])],
        lambda x: torch.cat([x, x]).sort(0).values,
        lambda x: torch.fft.ifft(x).conj().imag + 1,
        lambda x: torch.add(x, 1, out=x.new_empty(0)),
        lambda x: torch.nonzero(x > 0, out=x.new_empty(0, dtype=torch.long)),
        lambda x: torch.nonzero(x > 0, out=x.new_empty(50, 2, dtype=torch.long)),
        lambda x: x.clone().resize_(40)[:12],
        lambda x: x.new_empty(0).set_(x.untyped_storage(), 2, (2, 3)),
        lambda x: x.clone().set_(),
        lambda x: x * torch.tensor(2.0, dtype=torch.float64),
        lambda x: torch.nn.functional.conv1d(x[None], x[None, :, :2]),
        lambda x: torch.tril_indices(3, 3, device=x.device),
    ]
    host = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    for program in programs:
        result = program(host.to("sim:1"))
        assert result.device == torch.device("sim:1")
        torch.testing.assert_close(result.cpu(), program(host))


@in_sim_process
def test_training_matches_the_cpu():
    def train(model, device):
        model = copy.deepcopy(model).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.arange(16.0).double().reshape(2, 1, 8).to(device)).square().mean().backward()
            optimizer.step()
        return [parameter.cpu() for parameter in model.parameters()]

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv1d(1, 2, 3), torch.nn.LayerNorm(6), torch.nn.Linear(6, 1))
    torch.testing.assert_close(train(model.double(), "sim:1"), train(model, "cpu"))


@in_sim_process
def test_mixing_devices_raises():
    first, second, host = torch.ones(3, device="sim:0"), torch.ones(3, device="sim:1"), torch.ones(3)
    for operator in (torch.add, torch.dot, torch.Tensor.add_, lambda a, b: torch.cat([a, b])):
        for a, b in ((first, second), (first, host), (host, first)):
            with pytest.raises(RuntimeError, match="same device"):
                operator(a, b)


@in_sim_process
def test_random_state_is_per_device_and_can_be_restored():
    torch.manual_seed(3)
    host_state, state = torch.get_rng_state(), torch.sim.get_rng_state(0)
    first, second = torch.rand(8, device="sim:0"), torch.rand(8, device="sim:0")
    assert not torch.equal(first, second)
    assert torch.equal(torch.rand(8, device="sim:1").cpu(), first.cpu())
    torch.sim.set_rng_state(state, 0)
    assert torch.equal(torch.rand(8, device="sim:0"), first)
    assert torch.equal(torch.rand(8, device="sim:0", generator=torch.Generator("sim").manual_seed(3)), first)
    assert 0 < torch.dropout(torch.ones(64, device="sim"), 0.5, True).count_nonzero() < 64
    assert torch.equal(torch.get_rng_state(), host_state)


@in_sim_process
def test_save_load_and_deepcopy():
    tensor = torch.arange(6.0, device="sim:1")[2:] * 2
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    for restored in (torch.load(file), copy.deepcopy(tensor)):
        assert (restored.device, restored.tolist()) == (tensor.device, [4, 6, 8, 10])


@in_sim_process
def test_host_memory_can_be_pinned():
    tensor = torch.arange(4)
    assert not tensor.is_pinned()
    assert tensor.pin_memory().is_pinned()
    assert tensor.pin_memory().to("sim", non_blocking=True).tolist() == [0, 1, 2, 3]


@in_sim_process
def test_storage_can_be_freed_and_allocated_again():
    tensor = torch.ones(256, device="sim")
    tensor.untyped_storage().resize_(0)
    assert torch.sim.memory_allocated() == 0
    with pytest.raises(RuntimeError, match="resized to 0"):
        tensor.add_(1)
    tensor.untyped_storage().resize_(1024)
    assert torch.sim.memory_allocated() == 1024
    assert tensor.cpu().isnan().all()


@in_sim_process
def test_reading_a_device_pointer_on_the_host_faults():
    tensor = torch.ones(4, device="sim")
    if (child := os.fork()) == 0:
        faulthandler.disable()
        ctypes.string_at(tensor.data_ptr(), 4)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV


@in_sim_process(env=MINIMAL)
def test_the_minimal_device_only_allocates_and_copies():
    tensor = torch.tensor([-5, 2**32 + 7]).to("sim")
    assert tensor.tolist() == [-5, 7]
    assert tensor.clone()[0].item() == -5
    with pytest.raises(NotImplementedError, match="only allocate and copy"):
        tensor + 1
    with pytest.raises(NotImplementedError, match="no streams"):
        torch.Stream()
    with pytest.raises(NotImplementedError, match="no streams"):
        torch.Event().record()


@in_sim_process
def test_moving_a_module_keeps_its_parameters_and_so_its_tied_weights():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    weight = model[1].weight = model[0].weight
    values = weight.tolist()
    for device in ("sim:0", "sim:1", "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert (str(weight.device), weight.tolist()) == (device, values)


@in_sim_process
def test_a_sparse_tensor_cannot_become_the_data_of_a_sim_tensor():
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.ones(2, device="sim").data = torch.ones(2).to_sparse()


@pytest.mark.slow
def test_fsdp1_trains_a_model_that_it_moves_to_the_device():
    def train(rank, size):
        from torch.distributed.fsdp import FullyShardedDataParallel

        torch.manual_seed(0)
        plain, batches = torch.nn.Linear(3, 5), torch.randn(size, 2, 3)
        device = torch.device("sim", rank)
        sharded = FullyShardedDataParallel(copy.deepcopy(plain), device_id=device, use_orig_params=True)
        for model, batch in ((plain, batches), (sharded, batches[rank].to(device))):
            model(batch).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        torch.testing.assert_close(sharded(batches.to(device)).cpu(), plain(batches))

    run_on_sim(train, 2, "simccl")
