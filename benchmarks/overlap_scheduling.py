"""Step time of a small mixture-of-experts model: eager, compiled, and compiled with a cost model.

accel-plugins calibrate --backend shm --world-size 2 --json shm.json
torchrun --nproc-per-node 2 benchmarks/overlap_scheduling.py shm shm.json
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import Tensor, nn
from torch._inductor.compile_fx import compile_fx

import accel_plugins.cost

all_gather = getattr(collectives, "all_gather_single_autograd", collectives.all_gather_tensor_autograd)


class MixtureOfExperts(nn.Module):
    """One routed expert on each rank, beside a shared expert whose weights are sharded."""

    def __init__(self, width: int) -> None:
        super().__init__()
        ranks = dist.get_world_size()
        self.router = nn.Linear(width, ranks, bias=False)
        self.up = nn.Linear(width, width, bias=False)
        self.down = nn.Linear(width, width, bias=False)
        self.shards = nn.ParameterList(torch.randn(width // ranks, width) / width**0.5 for _ in range(3))

    def forward(self, tokens: Tensor) -> Tensor:
        group, ranks = dist.group.WORLD, dist.get_world_size()
        gate, choice = self.router(tokens).softmax(dim=1).max(dim=1)
        order = choice.argsort(stable=True)
        outgoing = nn.functional.one_hot(choice, ranks).sum(dim=0)
        incoming = collectives.wait_tensor(collectives.all_to_all_single(outgoing, None, None, group))
        sent, received = outgoing.tolist(), incoming.tolist()
        for count in (*sent, *received):
            torch._check(count >= 0)
        torch._check(sum(sent) == tokens.shape[0])
        routed = collectives.all_to_all_single_autograd(tokens[order], received, sent, group)
        routed = collectives.all_to_all_single_autograd(
            self.down(self.up(routed).relu()), sent, received, group
        )
        routed = routed[order.argsort()] * gate[:, None]
        for shard in self.shards:
            tokens = (tokens @ all_gather(shard, 0, group)).tanh()
        return routed + tokens


def step(model: nn.Module, forward: Callable[[Tensor], Tensor], tokens: Tensor) -> list[Tensor]:
    """Return the output and the gradients."""
    output = forward(tokens)
    gradients = torch.autograd.grad(output.square().mean(), list(model.parameters()))
    return [output.detach(), *gradients]


def compiled(model: nn.Module, tokens: Tensor) -> Callable[[Tensor], Tensor]:
    """Compile both passes now, for any number of tokens, with the settings that are in force."""
    torch._dynamo.config.capture_scalar_outputs = True
    # Dynamo keeps one cache for each compiler, and the settings are no part of its key.
    forward = torch.compile(model, fullgraph=True, backend=lambda *graph: compile_fx(*graph))
    torch._dynamo.mark_dynamic(tokens, 0)
    step(model, forward, tokens)
    return forward


def main(backend: str, cost_model: str, width: int = 512, steps: int = 100) -> None:
    dist.init_process_group(backend)
    torch.manual_seed(dist.get_rank())
    model = MixtureOfExperts(width)
    batches = [torch.randn(240 + 8 * index + 3 * dist.get_rank(), width) for index in range(4)]
    forwards = {"eager": model, "compiled": compiled(model, batches[0])}
    accel_plugins.cost.install(cost_model, dynamic_size=256)
    forwards["compiled, with overlap scheduling"] = compiled(model, batches[0])
    seconds: dict[str, list[float]] = {name: [] for name in forwards}
    for index in range(steps):
        tokens = batches[index % len(batches)]
        expected = None
        for name, forward in forwards.items():
            dist.barrier()
            started = time.perf_counter()
            results = step(model, forward, tokens)
            seconds[name].append(time.perf_counter() - started)
            torch.testing.assert_close(results, expected := expected or results, rtol=1e-3, atol=1e-4)
    if dist.get_rank() == 0:
        for name, times in seconds.items():
            print(f"{name:<35} {statistics.median(times) * 1e3:7.2f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:3])
