"""Trains a small model with DDP on whichever accelerator is there, or on the CPU.

torchrun --standalone --nproc-per-node 2 examples/train.py
ACCEL_PLUGINS_SIM=2 torchrun --standalone --nproc-per-node 2 examples/train.py
"""

import torch
import torch.distributed as dist
from torch import nn

import accel_plugins

device = accel_plugins.init_process_group()
rank, world_size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
model = nn.parallel.DistributedDataParallel(model.to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
inputs = torch.randn(240, 8)[rank::world_size]
inputs, targets = inputs.to(device), inputs.sum(dim=1, keepdim=True).to(device)

if rank == 0:
    print(f"{world_size} rank(s) on {device.type} with {dist.get_backend()}")
for step in range(20):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()

    total = loss.detach()
    dist.all_reduce(total)
    if rank == 0:
        print(f"step {step} loss {total.item() / world_size:.6f}")

dist.destroy_process_group()
