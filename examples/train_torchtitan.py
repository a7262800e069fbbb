"""Trains torchtitan's Llama debug model with FSDP2, and on four ranks with tensor parallelism too.

    pip install torchtitan==0.2.2 triton
    torchrun --standalone --nproc-per-node 4 examples/train_torchtitan.py shm

torchtitan's own trainer needs a GPU's memory statistics, so the loop is written out here. Later releases
have only attention kernels with no backward pass on a CPU. gloo can't run this: it has no PREMUL_SUM.
"""

import sys

import torch
import torch.distributed as dist
import torchtitan.distributed.parallel_dims
from torchtitan.config import JobConfig
from torchtitan.distributed import ParallelDims
from torchtitan.distributed.utils import clip_grad_norm_
from torchtitan.models.llama3 import Transformer, llama3_args, parallelize_llama

import accel_plugins

device = accel_plugins.init_process_group(sys.argv[1])
rank, world_size = dist.get_rank(), dist.get_world_size()
torchtitan.distributed.parallel_dims.device_type = device.type  # it says cuda when it finds no accelerator

config = JobConfig()
config.training.seq_len = 32
config.training.mixed_precision_param = "float32"
config.parallelism.disable_loss_parallel = True
tensor_ranks = 2 if world_size >= 4 else 1
dims = ParallelDims(
    dp_replicate=1, dp_shard=-1, cp=1, tp=tensor_ranks, pp=1, ep=1, etp=1, world_size=world_size
)

torch.manual_seed(0)
tokens = torch.randint(llama3_args["debugmodel"].vocab_size, (4, config.training.seq_len + 1))
tokens = tokens.chunk(world_size // tensor_ranks)[rank // tensor_ranks].to(device)
model = Transformer(llama3_args["debugmodel"])
with torch.no_grad():
    model.init_weights()
model = parallelize_llama(model.to(device), dims, config)
optimizer = torch.optim.AdamW(model.parameters(), lr=8e-4)

if rank == 0:
    print(f"{world_size} rank(s) on {device.type} with {dist.get_backend()}")
for step in range(4):
    optimizer.zero_grad()
    logits = model(tokens[:, :-1])
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
    loss.backward()
    clip_grad_norm_(list(model.parameters()), max_norm=1.0)
    optimizer.step()

    total = loss.detach()
    dist.all_reduce(total)
    if rank == 0:
        print(f"step {step} loss {total.item() / world_size:.6f}")

dist.destroy_process_group()
