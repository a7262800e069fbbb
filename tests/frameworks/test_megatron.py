"""Megatron-Core's pipeline schedules and gradient buckets give the gradients that they give on gloo."""

import functools
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch import nn

from every_backend import run_on

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not find_spec("megatron"), reason="needs megatron-core")]

# A message is larger than any backend's buffers, so a send must wait for its receive.
WIDTH, ROWS, MICROBATCHES = 64, 2048, 8
OVERLAPPED = {"virtual_pipeline_model_parallel_size": 2, "overlap_p2p_comm": True, "batch_p2p_comm": False}
SHARDED = {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "overlap_param_gather": True}
#: For four ranks: the pipeline's stages, its options, and those of data parallelism.
LAYOUTS = {
    "1F1B": (4, {}, {}),
    "1F1B, unbatched, with shapes sent": (4, {"batch_p2p_comm": False, "variable_seq_lengths": True}, {}),
    "interleaved": (4, {"virtual_pipeline_model_parallel_size": 2}, {}),
    "interleaved and overlapped": (4, OVERLAPPED, {}),
    "with early receives": (4, {**OVERLAPPED, "overlap_p2p_comm_warmup_flush": True}, {}),
    "buckets": (1, {}, {"overlap_grad_reduce": True}),
    "sharded buckets": (1, {}, SHARDED),
    "two stages with sharded buckets": (2, {**OVERLAPPED, "overlap_p2p_comm_warmup_flush": True}, SHARDED),
}


def map_cuda_to(device):
    """All that these parts of Megatron need in place of CUDA."""
    zeros = torch.zeros
    torch.zeros = lambda *a, **k: zeros(*a, **(k | {"device": device} if k.get("device") == "cuda" else k))
    torch.cuda.current_device = lambda: device
    torch.cuda.synchronize = torch.get_device_module(device).synchronize


class Stage(nn.Module):
    def __init__(self, index, config, vp_stage):
        from megatron.core.enums import ModelType

        super().__init__()
        torch.manual_seed(index)
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
        self.config, self.vp_stage, self.model_type = config, vp_stage, ModelType.encoder_or_decoder

    def set_input_tensor(self, received):
        (self.received,) = received

    def forward(self, batch):
        return self.layers(batch if self.received is None else self.received).tanh() * 2


def run_layout(device, stages, options, buckets):
    """Return this rank's part of the gradients, and an output after a step of the sharded optimizer."""
    from megatron.core import parallel_state as state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig

    virtual = options.get("virtual_pipeline_model_parallel_size")
    state.initialize_model_parallel(1, stages, virtual, distributed_timeout_minutes=1)
    stage, replica = state.get_pipeline_model_parallel_rank(), state.get_data_parallel_rank()
    config = TransformerConfig(
        num_layers=8,
        hidden_size=WIDTH,
        num_attention_heads=1,
        pipeline_model_parallel_size=stages,
        pipeline_dtype=torch.float32,
        moe_token_dispatcher_type="alltoall",
        **options,
    )
    chunks = [
        DistributedDataParallel(
            config,
            DistributedDataParallelConfig(bucket_size=WIDTH**2, **buckets),
            Stage(stage + stages * index, config, index if virtual else None).to(device),
        )
        for index in range(virtual or 1)
    ]
    config.no_sync_func = [chunk.no_sync for chunk in chunks] if virtual else chunks[0].no_sync
    batches = torch.randn(MICROBATCHES, ROWS, 1, WIDTH, generator=torch.Generator().manual_seed(replica))
    get_forward_backward_func()(
        forward_step_func=lambda rows, chunk: (chunk(next(rows)), lambda out: (out.square().mean(), {})),
        data_iterator=[iter(batches.to(device)) for _ in chunks],
        model=chunks,
        num_microbatches=MICROBATCHES,
        seq_length=ROWS,
        micro_batch_size=1,
    )
    results = []
    for chunk in chunks:
        chunk.finish_grad_sync()
        assert stages > 1 or len(chunk.buffers[0].buckets) > 1
        for bucket in chunk.buffers[0].buckets:
            gradients = bucket.grad_data
            if buckets is SHARDED:
                gradients = gradients.chunk(4 // stages)[replica]
                bucket.param_data.chunk(4 // stages)[replica].sub_(gradients)
            results.append(gradients.cpu().clone())
        if buckets is SHARDED:
            chunk.zero_grad_buffer()
            with torch.no_grad():
                chunk.module.set_input_tensor([None])
                results.append(chunk(batches[0, :4].to(device)).cpu())  # its hooks gather the parameters
    dist.barrier()
    state.destroy_model_parallel()
    return [each.tolist() for each in results]


@functools.cache
def results_on(kind):
    def main(rank, device):
        map_cuda_to(torch.device(device))
        return {name: run_layout(device, *layout) for name, layout in LAYOUTS.items()}

    return run_on(kind, main, 4, timeout=250)


@pytest.mark.timeout(500)
@pytest.mark.parametrize("kind", ["shm", "simccl", "transport", "ccl"])
def test_every_layout_matches_gloo(kind):
    for got, expected in zip(results_on(kind), results_on("gloo"), strict=True):
        for name in LAYOUTS:
            for ours, gloos in zip(got[name], map(torch.tensor, expected[name]), strict=True):
                scale = gloos.abs().max().item()
                assert scale > 0
                torch.testing.assert_close(torch.tensor(ours), gloos, rtol=0, atol=1e-4 * scale, msg=name)
