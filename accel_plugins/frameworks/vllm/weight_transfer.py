"""vLLM's weight transfer ``accel_plugins``: the engine of a worker, and that of a trainer.

Each round has a new group, of the trainer's rank 0 and the workers. So a server may restart at any time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any, ClassVar

from torch import Tensor
from torch.distributed import DistBackendError
from torch.distributed.constants import default_pg_timeout

from accel_plugins.api.errors import SetupError
from accel_plugins.frameworks import weights as transfer
from accel_plugins.frameworks.meeting import Host, Invitation
from accel_plugins.frameworks.upstream import Upstream
from accel_plugins.frameworks.vllm import ENGINE_NAME, register_weight_transfer
from accel_plugins.support.synchronizing import synchronize

_VLLM = Upstream("vllm", "0.35.0")
with _VLLM.importing():
    from vllm.distributed.weight_transfer.base import (
        TrainerInitInfo,
        TrainerWeightTransferEngine,
        WeightTransferEngine,
        WeightTransferInitInfo,
        WeightTransferUpdateInfo,
    )
    from vllm.model_executor.model_loader.reload import finish_reload, start_reload

_VLLM.check_call(start_reload, "model")
_VLLM.check_call(finish_reload, "model", "model_config", "device")
register_weight_transfer()  # a trainer loads none of vLLM's plugins

__all__ = ["TrainerInfo"]

#: How long a trainer whose round has failed waits for the server to say why.
_PATIENCE = 5


@dataclass
class TrainerInfo(TrainerInitInfo):
    """For ``WeightTransferTrainerFactory.trainer_init``. It also takes ``rank``, this one's in the trainer.

    :param dist_backend: The backend that carries the weights.
    :param master_address: Of the trainer's rank 0, as the workers reach it.
    :param workers: How many the server has, over all its replicas.
    :param master_port: 0 takes a free one.
    :param timeout: For making a round's group, and for each bucket.
    """

    backend: ClassVar[str] = ENGINE_NAME

    dist_backend: str
    master_address: str
    workers: int
    master_port: int = 0
    bucket_bytes: int = transfer.BUCKET_BYTES
    timeout: timedelta = default_pg_timeout


@dataclass
class _Round(WeightTransferUpdateInfo):
    """All that a worker needs to know."""

    invitation: dict[str, Any]
    workers: int
    bucket_bytes: int


@_VLLM.implemented_by
class WorkerEngine(WeightTransferEngine):
    """Gives the model's own ``load_weights`` about a bucket of whole tensors at a time."""

    init_info_cls, update_info_cls = WeightTransferInitInfo, _Round

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        """Nothing lasts from one round to the next."""

    def shutdown(self) -> None:
        """Nothing lasts from one round to the next."""

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        synchronize(self.device)  # vLLM's way fails without an accelerator

    def receive_weights(self, update_info: _Round) -> None:
        layout, workers = self.parallel_config, update_info.workers
        index = layout.data_parallel_index * layout.world_size + layout.rank
        if workers % layout.world_size or index >= workers:
            raise SetupError(
                f"the trainer expects {workers} worker(s), but this is in replica "
                f"{layout.data_parallel_index} of a server that has {layout.world_size} in each."
            )
        group = Invitation(**update_info.invitation).accept(1 + index, 1 + workers, self.device)
        try:
            with contextlib.closing(transfer.receive_weights(group)) as weights:
                while batch := _take(weights, update_info.bucket_bytes):
                    self.model.load_weights(batch)
                    del batch
        finally:
            group.shutdown()


@_VLLM.implemented_by
class TrainerEngine(TrainerWeightTransferEngine):
    """Rank 0 sends, and only it hears of a failure. The other ranks help to gather the shards."""

    init_info_cls = TrainerInfo

    def __init__(self, info: TrainerInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        self._info = info
        self._host: Host | None = None
        if info.is_sender:
            self._host = Host(info.dist_backend, info.master_address, info.timeout, info.master_port)

    @classmethod
    def trainer_init(cls, init_info: TrainerInfo, *, client: Any, source: Any = None) -> TrainerEngine:
        if source is None or not source.implements_iter_full():
            raise SetupError("pass a source that has iter_full, such as vLLM's ModuleSource.")
        if others := {each.name for each in source.metadata} - set(source.owned_names(0)):
            raise SetupError(f"the trainer's rank 0 sends every weight, but it doesn't own {min(others)!r}.")
        if init_info.workers < 1:
            raise SetupError(f"workers is {init_info.workers!r}. Pass the number that the server has.")
        return cls(init_info, client, source)

    def send_weights(self) -> None:
        weights = self.source.iter_full()
        if not self.is_sender:
            transfer.send_weights(None, weights, self._info.bucket_bytes)
            return
        try:
            if self._host is None:
                raise SetupError("this weight transfer engine has been shut down.")
            self.client.init_weight_transfer_engine({})
            self.client.start_weight_update()
            self._update(self._host, weights)
        except Exception:
            transfer.send_weights(None, weights, self._info.bucket_bytes)  # the other ranks are gathering
            raise
        self.client.finish_weight_update()

    def shutdown(self) -> None:
        self._host = None

    def _update(self, host: Host, weights: transfer.Weights) -> None:
        info, invitation = self._info, host.invite()
        # The request returns only when the round is over.
        thread = ThreadPoolExecutor(1)
        update = asdict(_Round(asdict(invitation), info.workers, info.bucket_bytes))
        request = thread.submit(self.client.update_weights, update)
        thread.shutdown(wait=False)

        def check_request() -> None:
            if request.done():
                request.result()
                raise SetupError("the server has answered update_weights without receiving any.")

        group = host.meet(invitation, 1 + info.workers, meanwhile=check_request)
        try:
            transfer.send_weights(group, weights, info.bucket_bytes)
        except DistBackendError:
            if wait([request], _PATIENCE).done:
                request.result()
            raise
        finally:
            group.shutdown()
        request.result()


def _take(weights: Iterator[tuple[str, Tensor]], limit: int) -> list[tuple[str, Tensor]]:
    batch, size = [], 0
    while size < limit and (pair := next(weights, None)):
        batch.append(pair)
        size += pair[1].nbytes
    return batch
