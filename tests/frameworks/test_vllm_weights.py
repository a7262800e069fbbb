"""Two FSDP ranks send weights to two of vLLM's own workers, which hold tensor-parallel layers.

The store stands in for the server's HTTP routes, and a namespace for its model runner.
"""

import itertools
import json
import os
import signal
from datetime import timedelta
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from accel_plugins import SetupError
from installed_backends import on_installed
from toy_backends import store
from vllm_ranks import run_on_platform

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not find_spec("vllm"), reason="vllm is not installed")]

TIMEOUT = timedelta(seconds=200)


class Client:
    """Each method calls the workers' of that name, in the server that ``life`` numbers."""

    def __init__(self):
        self.store, self.life = store(), 0
        self.store.set_timeout(TIMEOUT)

    def __getattr__(self, method):
        def call(*arguments):
            key = f"{self.life}/{self.store.add(f'{self.life}/calls', 1)}"
            self.store.set(key, json.dumps([method, arguments]))
            answers = [json.loads(self.store.get(f"{key}/{rank}")) for rank in range(2)]
            if errors := [error for error, _ in answers if error]:
                raise ConnectionError(errors)
            return [result for _, result in answers]

        return call


def serve(life, rank, backend, device):
    from vllm.config import (
        ParallelConfig,
        VllmConfig,
        WeightTransferConfig,
        set_current_vllm_config,
    )
    from vllm.distributed import parallel_state as state
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
    from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
    from vllm.model_executor.models.utils import AutoWeightsLoader
    from vllm.plugins import load_general_plugins
    from vllm.v1.worker.gpu_worker import Worker

    class PlatformWorker(Worker):
        def _validate_triton(self):
            """Only the model runner needs it."""

    class Model(nn.Sequential):
        def load_weights(self, weights):
            loaded = AutoWeightsLoader(self).load_weights(weights)
            if fate == ["refuse"]:
                raise ValueError(f"asked to {fate.pop()}")
            if fate == ["die"]:
                calls.set(f"{key}/{rank}", json.dumps(["the server is gone", None]))
                os.kill(os.getpid(), signal.SIGKILL)
            return loaded

    load_general_plugins()
    transfer, address = WeightTransferConfig(backend="accel_plugins"), f"{os.environ['INIT_METHOD']}{life}"
    config = VllmConfig(
        parallel_config=ParallelConfig(tensor_parallel_size=2), weight_transfer_config=transfer
    )
    with set_current_vllm_config(config), torch.device(device):
        worker = PlatformWorker(config, device.index or 0, rank, address)
        state.init_distributed_environment(2, rank, address, device.index or 0, backend)
        state.initialize_model_parallel(tensor_model_parallel_size=2)
        model = Model(
            ColumnParallelLinear(4, 30, return_bias=False), RowParallelLinear(30, 3, return_bias=False)
        )
        record_metadata_for_reloading(model)
    worker.model_runner = SimpleNamespace(get_model=lambda: model, on_target_weights_replaced=lambda: None)
    worker.weight_transfer_engine = WeightTransferEngineFactory.create_engine(transfer, config, device, model)
    fate, calls = [], Client().store
    worker.generate, worker.meet_fate = lambda: model(torch.eye(4).to(device)).tolist(), fate.append
    for number in itertools.count(1):
        method, arguments = json.loads(calls.get(key := f"{life}/{number}"))
        try:
            answer = None, None if method == "stop" else getattr(worker, method)(*arguments)
        except Exception as error:
            answer = repr(error), None
        calls.set(f"{key}/{rank}", json.dumps(answer))
        if method == "stop":
            return


def train(rank, backend, device):
    from torch.distributed.fsdp import fully_shard
    from vllm.distributed.weight_transfer import ModuleSource, WeightTransferTrainerFactory

    from accel_plugins.frameworks.vllm.weight_transfer import TrainerInfo

    dist.init_process_group(backend, os.environ["INIT_METHOD"], TIMEOUT, 2, rank)
    torch.manual_seed(0)
    model, client = nn.Sequential(nn.Linear(4, 30), nn.Linear(30, 3)).to(device), Client()
    fully_shard(model, mesh=dist.init_device_mesh(device.type, [2]))

    def start(workers, source):
        info = TrainerInfo(backend, "127.0.0.1", workers, rank=rank, bucket_bytes=200, timeout=TIMEOUT)
        return WeightTransferTrainerFactory.trainer_init(info, client=client, source=source)

    def succeed():
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(0.1)
            engine.send_weights()
            expected = model(torch.eye(4).to(device)).cpu()
        model.reshard()
        for output in [] if rank else client.generate():
            torch.testing.assert_close(torch.tensor(output), expected)

    def fail(engine, words, fate=None):
        if rank:
            return engine.send_weights()
        if fate:
            client.meet_fate(fate)
        with pytest.raises(ConnectionError, match=words):
            return engine.send_weights()

    with pytest.raises(SetupError, match="pass a source"):
        start(2, None)
    engine = start(2, ModuleSource(model))
    succeed()
    succeed()
    fail(start(3, ModuleSource(model)), "expects 3 worker")
    fail(engine, "asked to refuse", "refuse")
    succeed()
    fail(engine, "the server is gone", "die")
    client.life += 1
    succeed()
    if rank == 0:
        client.stop()
    engine.shutdown()


@on_installed
def test_workers_follow_the_trainer_through_failed_rounds_and_a_restart(backend, tmp_path):
    def main(process, size):
        job, rank = divmod(process, 2)
        device = torch.device(f"sim:{process}" if backend == "simccl" else "cpu")
        return serve(job - 1, rank, backend, device) if job else train(rank, backend, device)

    run_on_platform(backend, main, 6, tmp_path, may_die=[2, 3])
