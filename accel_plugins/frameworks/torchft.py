"""The process group that torchft's ``Manager`` takes. It needs the extra ``torchft``."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future
from torchft.process_group import ProcessGroupWrapper

from accel_plugins.bridge.standalone import create_group
from accel_plugins.frameworks.failures import engine_groups, find_failure, handle_failures

__all__ = ["ProcessGroup"]


class ProcessGroup(ProcessGroupWrapper):
    """Joins the replicas of each quorum in a new group of an SDK backend.

    :param timeout: For joining a quorum's replicas, and for each operation.
    :param device: This rank's device. Default: the current one of the backend's type.
    :raises SetupError: If an argument is wrong, or the backend can't be used here.
    """

    def __init__(
        self,
        backend: str,
        timeout: timedelta = timedelta(seconds=60),
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__(timeout)
        self._backend, self._device = backend, device
        self._error: Exception | None = None
        # The Manager only logs what `configure` raises, and would try again for ever.
        trial = self._create_pg(dist.HashStore(), 0, 1)
        self._has_tags = all(group.plugin.capabilities.tags for group in engine_groups(trial))
        trial.shutdown()

    def getBackendName(self) -> str:
        return f"torchft-{self._backend}"

    def allreduce(self, tensors: list[torch.Tensor], opts: object) -> dist.Work:
        """As on torchft's NCCL group, an asynchronous one that fails is reported only by ``errored``.

        torchft's DDP doesn't survive an error that the Manager hears of during the backward pass.
        """
        if not getattr(opts, "asyncOp", True):
            return super().allreduce(tensors, opts)
        try:
            work = super().allreduce(tensors, opts)
        except dist.DistBackendError as error:
            self._report(error)
            work = None
        return _ReportingWork(work, tensors, self._report)

    def send(self, tensors: list[torch.Tensor], dst_rank: int, tag: int) -> dist.Work:
        """torchft tags a checkpoint's messages, but also keeps them in order, since NCCL ignores tags."""
        return super().send(tensors, dst_rank, tag if self._has_tags else 0)

    def recv(self, tensors: list[torch.Tensor], src_rank: int, tag: int) -> dist.Work:
        return super().recv(tensors, src_rank, tag if self._has_tags else 0)

    def errored(self) -> Exception | None:
        """Return why the step must not be committed. Collectives that are only queued are waited for."""
        if failure := find_failure(self._pg):
            self._report(failure)
        return self._error

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        for group in engine_groups(self._pg):
            group.set_timeout(timeout.total_seconds())

    def abort(self, errored: bool = True) -> None:
        super().abort(errored)
        # `configure` starts by calling this with False.
        self._error = dist.DistBackendError(f"the {self._backend} group was aborted.") if errored else None

    def shutdown(self) -> None:
        if self._pg is not None:
            self._pg.shutdown()
        super().shutdown()

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        made = create_group(
            self._backend, store=store, rank=rank, size=world_size, timeout=self._timeout, device=self._device
        )
        handle_failures(made)  # the Manager asks `errored` before it commits a step
        return made

    def _report(self, error: Exception) -> None:
        for group in engine_groups(self._pg):
            group.health.is_reported = True
        self._error = self._error or error


class _ReportingWork(dist.Work):
    """Hands its failure to ``report``.

    :param work: ``None`` if the operation failed to start.
    """

    def __init__(
        self, work: dist.Work | None, tensors: list[torch.Tensor], report: Callable[[Exception], None]
    ) -> None:
        super().__init__()
        self._work, self._tensors, self._report = work, tensors, report

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        try:
            return self._work is not None and self._work.wait(timeout)
        except RuntimeError as error:
            self._report(error)
            return False

    def is_completed(self) -> bool:
        return self._work is None or self._work.is_completed()

    def block_current_stream(self) -> None:
        self.wait()

    synchronize = block_current_stream

    def get_future(self) -> Future[Any]:
        """Wait first, so that callbacks run on the caller's stream.

        The Manager divides the gradients in one, and can switch streams only on torch's own devices.
        """
        self.wait()
        future: Future[Any] = Future()
        future.set_result(self._tensors)
        return future
