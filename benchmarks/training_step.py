"""A training step of a small transformer under DDP and FSDP2, ``shm`` and gloo taking turns."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from figure import Figure
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from accel_plugins.bench.timing import TURNS, time_calls
from accel_plugins.launch import Rank, resolve_target, run_on_ranks

VOCABULARY, WIDTH, LAYERS, BATCH, TOKENS = 1024, 256, 4, 2, 64


def measure() -> Iterator[Figure]:
    medians = run_on_ranks("training_step:rank_main", (), resolve_target("gloo", "cpu", 2), timeout=600)[0]
    parameters = sum(parameter.numel() for parameter in transformer().parameters())
    print(f"{parameters / 1e6:.1f} M parameters, {BATCH} x {TOKENS} tokens a rank")
    for method, (gloo, shm, fake, alone) in medians.items():
        times = {"gloo": gloo, "shm": shm, "fake": fake, "no wrapper": alone}
        print(f"{method}:", ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in times.items()))
        yield Figure(
            f"the time that shm adds to a {method} step, over gloo's",
            (shm - alone) / (gloo - alone),
            at_most=0.35,
        )
        yield Figure("the same for fake, which is the wrapper's own work", (fake - alone) / (gloo - alone))


def rank_main(rank: Rank) -> dict[str, list[float]]:
    groups = [dist.group.WORLD, dist.new_group(backend="shm"), dist.new_group(backend="fake")]
    medians = {}
    for method, wrap in (("DDP", with_ddp), ("FSDP2", with_fsdp2)):
        models = [*(wrap(transformer(), group) for group in groups), transformer()]
        steps = [training_step(model, rank.rank) for model in models]
        samples: list[list[float]] = [[] for _ in steps]
        for _ in range(TURNS):
            for step, seconds in zip(steps, samples, strict=True):
                dist.barrier()
                seconds += time_calls(step, lambda: None, 5, 1)[1:]
        assert math.isclose(steps[0](), steps[1](), rel_tol=1e-4), "the backends' losses differ"
        medians[method] = [statistics.median(seconds) for seconds in samples]
    return medians


def transformer() -> nn.Sequential:
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True) for _ in range(LAYERS)]
    return nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY), nn.LogSoftmax(-1)
    )


def with_ddp(model: nn.Sequential, group: dist.ProcessGroup) -> nn.Module:
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=group)
    if dist.get_backend(group) == "fake":  # its futures hold no tensor
        wrapped.register_comm_hook(None, noop_hook)
    return wrapped


def with_fsdp2(model: nn.Sequential, group: dist.ProcessGroup) -> nn.Module:
    mesh = DeviceMesh.from_group(group, "cpu")
    for layer in model:
        if isinstance(layer, nn.TransformerEncoderLayer):
            fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def training_step(model: nn.Module, rank: int) -> Callable[[], float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    tokens, labels = torch.randint(VOCABULARY, (2, BATCH, TOKENS), generator=torch.manual_seed(rank))

    def step() -> float:
        optimizer.zero_grad()
        loss = nn.functional.nll_loss(model(tokens).flatten(0, 1), labels.flatten())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
