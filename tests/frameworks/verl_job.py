"""verl's own manager and rollout workers take weights from two trainers, while the replicas change.

The trainer and the server are stand-ins, since verl's need a GPU.
"""

from types import SimpleNamespace

import ray
import torch
from own_ray import BACKEND, start, take_device
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineRegistry, CheckpointEngineWorker
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.import_utils import import_external_libs
from verl.workers.config import CheckpointEngineConfig, RolloutConfig

CONFIG = CheckpointEngineConfig(
    backend="accel_plugins",
    custom_backend_module="accel_plugins.frameworks.verl",
    engine_kwargs={"accel_plugins": {"dist_backend": BACKEND, "timeout": 100}},
    update_weights_bucket_megabytes=1,
)


def weights_at(step):
    return {"large": torch.arange(700_000.0).view(-1, 7) + step, "small": torch.full([3], step).bfloat16()}


@ray.remote
class Trainer(Worker):
    def __init__(self):
        super().__init__()
        self.device = take_device(self.rank)
        import_external_libs(CONFIG.custom_backend_module)
        self.engine = CheckpointEngineRegistry.new(
            CONFIG.backend,
            is_master=self.rank == 0,
            bucket_size=1 << 20,
            **CONFIG.engine_kwargs[CONFIG.backend],
        )

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps, mode):
        weights = ((name, each.to(self.device)) for name, each in weights_at(global_steps).items())
        await self.engine.send_weights(weights, global_steps=global_steps)
        assert next(weights, None) is None, "a sharded trainer's ranks must all gather"

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, *args, **kwargs):
        return getattr(self.engine, method)(*args, **kwargs)


class Server:
    def __init__(self, device):
        self.device, self.steps = device, []

    async def update_weights(self, weights, global_steps, wire_format):
        got = {name: tensor async for name, tensor in weights}
        assert {each.device for each in got.values()} == {self.device}
        torch.testing.assert_close(got, weights_at(global_steps), rtol=0, atol=0, check_device=False)
        self.steps.append(global_steps)


@ray.remote
class Rollout(CheckpointEngineWorker):
    def __init__(self):
        super().__init__(RolloutConfig(name="vllm", checkpoint_engine=CONFIG), None, Server(take_device(2)))

    def steps(self):
        return self.server_adapter.steps


def start_workers(kind, count):
    pool = RayResourcePool([count], use_gpu=False, max_colocate_count=1)
    return RayWorkerGroup(pool, RayClassWithInitArgs(kind), device_name="cpu")


def start_replica():
    async def nothing(**_):
        pass

    controls = ["abort_all_requests", "release_kv_cache", "resume_kv_cache", "resume_generation"]
    return SimpleNamespace(workers=start_workers(Rollout, 1).workers, **dict.fromkeys(controls, nothing))


def steps_of(replica):
    return ray.get(replica.workers[0].steps.remote())


start()
manager = CheckpointEngineManager(CONFIG, start_workers(Trainer, 2), [first := start_replica()])
manager.update_weights(global_steps=1)
manager.add_replicas([second := start_replica()])
manager.update_weights(global_steps=2)
assert steps_of(first) == [1, 2]
ray.kill(manager.replicas.pop(0).workers[0])
manager.update_weights(global_steps=3)
assert steps_of(second) == [2, 3]
ray.shutdown()
