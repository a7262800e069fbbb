"""The real Inductor and the real torchtitan on the fused operators, against one process."""

import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from accel_plugins.conformance.cases.frameworks.job import sample, seeded
from every_backend import run_on

LATER = Path(sys.prefix, "later")


def assert_close(got, expected):
    torch.testing.assert_close(got.cpu(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["shm", "transport"])
def test_a_sequence_parallel_model_under_inductor(kind):
    def main(rank, device):
        from torch._inductor import config
        from torch._inductor.utils import run_and_get_code
        from torch.distributed._symmetric_memory import enable_symm_mem_for_group
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        model, reference = (
            seeded(nn.Sequential(nn.Linear(256, 8, bias=False), nn.Tanh(), nn.Linear(8, 256, bias=False)))
            for _ in range(2)
        )
        mesh = init_device_mesh("cpu", (2,))
        plan = {"0": ColwiseParallel(input_layouts=Shard(1)), "2": RowwiseParallel(output_layouts=Shard(1))}
        parallelize_module(model, mesh, plan)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            enable_symm_mem_for_group(mesh.get_group().group_name)
        config._micro_pipeline_tp, config.compile_threads, config.fx_graph_cache = True, 1, False

        inputs = (sample(0, 3, 400, 256) / 16).requires_grad_()
        own = inputs.detach().chunk(2, dim=1)[rank].clone().requires_grad_()
        output, (forward,) = run_and_get_code(torch.compile(model, fullgraph=True), own)
        _, (backward,) = run_and_get_code(output.square().sum().backward)
        (expected := reference(inputs)).square().sum().backward()
        assert_close(output, expected.chunk(2, dim=1)[rank])
        assert_close(own.grad / 100, inputs.grad.chunk(2, dim=1)[rank] / 100)
        for got, wanted in zip(model.parameters(), reference.parameters(), strict=True):
            assert_close(got.grad.full_tensor() / 100, wanted.grad / 100)
        names = "fused_all_gather_matmul", "fused_matmul_reduce_scatter"
        return [f"symm_mem.{name}.default(" in code for code in (forward, backward) for name in names]

    # In any other build the pass leaves the graph alone. From 2.16 it does on a CPU too.
    fuses = (dist.is_nccl_available() or dist.is_xccl_available()) and torch.__version__ < "2.16"
    assert run_on(kind, main, timeout=280, group_timeout=250) == [[fuses] * 4] * 2


@pytest.mark.heavy
@pytest.mark.skipif(not LATER.exists(), reason="scripts/test-frameworks installs torchtitan")
@pytest.mark.parametrize("kind", ["shm", "relay", "transport", "ccl", "simccl"])
def test_torchtitans_linear_layers(kind):
    def main(rank, device):
        sys.path.insert(0, str(LATER))
        from torchtitan.distributed.linear import AllGatherLinear, AllGatherLinearMulti, LinearReduceScatter

        # A stand-in for `mm(out_dtype=)`, which the last layer's backward calls and torch lacks on a CPU.
        with pytest.raises(NotImplementedError):
            torch.mm(torch.eye(1), torch.eye(1), out_dtype=torch.float32)
        library = torch.library.Library("aten", "IMPL")
        library.impl("mm.dtype", lambda left, right, dtype: left.to(dtype) @ right.to(dtype), "CPU")

        shapes = (1024, 512), (8, 512), (8,), (8, 512), (8, 512), (512, 8), (512,)
        wholes = [(sample(seed, *shape) / 8).requires_grad_() for seed, shape in enumerate(shapes)]
        x, w, bias, w1, w3, w2, last_bias = wholes
        expected = ((x @ w.T + bias) * (x @ w1.T) + x @ w3.T) @ w2.T + last_bias
        expected.square().sum().backward()

        def own(tensor, dim):
            return tensor.detach() if dim is None else tensor.detach().chunk(2, dim)[rank]

        dims = 0, 0, 0, 0, 0, 1, None
        parts = [own(*each).to(device, copy=True).requires_grad_() for each in zip(wholes, dims, strict=True)]
        x, w, bias, w1, w3, w2, last_bias = parts
        group = dist.group.WORLD, dist.group.WORLD.group_name
        gate, up = AllGatherLinearMulti.apply(x, w1, w3, *group)
        hidden = AllGatherLinear.apply(x, w, bias, *group) * gate + up
        output = LinearReduceScatter.apply(hidden, w2, last_bias, *group)
        assert_close(output, own(expected, 0))
        output.square().sum().backward()
        for part, whole, dim in zip(parts, wholes, dims, strict=True):
            assert_close(part.grad, own(whole.grad, dim))

    run_on(kind, main)
