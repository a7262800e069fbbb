"""A Communicator over a finished torch backend. It asks nothing of a Work but ``wait``."""

# mypy: disable-error-code="override"
from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel_plugins.api.capabilities import Capabilities
from accel_plugins.api.communicator import CallInfo, Communicator, GroupInfo, Message
from accel_plugins.bridge.native import make_native
from accel_plugins.support.synchronizing import has_streams

#: The engine's timeout, whose error says more, comes this long before the backend's own.
_LATER = timedelta(seconds=2)


class WrapCommunicator(Communicator):
    """``backend`` is the wrapped one, made for this group alone."""

    def __init__(self, group: GroupInfo, wraps: str, described: Capabilities) -> None:
        super().__init__(group)
        self.backend = make_native(wraps, replace(group, timeout=group.timeout + _LATER))
        self._coalesces, self._can_abort = described.supports_coalescing, described.abort
        self._drains = not described.stream_ordered and has_streams(group.device)
        self._has_failed = False

    def transfer(self, sends: Sequence[Message], recvs: Sequence[Message]) -> None:
        backend, is_batch = self.backend, self._coalesces and len(sends) + len(recvs) > 1
        # A whole group is told the device, and a Backend has only one.
        device = [self.group.device] if isinstance(backend, dist.ProcessGroup) else []
        if is_batch:
            backend._start_coalescing(*device)
        works = [backend.recv([each.tensor], each.peer, 0) for each in recvs]
        works += [backend.send([each.tensor], each.peer, 0) for each in sends]
        self._wait_for(*([backend._end_coalescing(*device)] if is_batch else works))

    def broadcast(self, tensor: Tensor, root: int, *, call: CallInfo) -> None:
        self._wait_for(self.backend.broadcast([tensor], _options("Broadcast", call, root=root)))

    def all_reduce(self, tensor: Tensor, op: str, *, call: CallInfo) -> None:
        self._wait_for(self.backend.allreduce([tensor], _options("Allreduce", call, op)))

    def reduce(self, tensor: Tensor, op: str, root: int, *, call: CallInfo) -> None:
        tensor = tensor if self.group.rank == root else tensor.clone()  # a backend may use it as scratch
        self._wait_for(self.backend.reduce([tensor], _options("Reduce", call, op, root)))

    def all_gather(self, output: Tensor, input: Tensor, *, call: CallInfo) -> None:
        method = self._method("all_gather_single", "_allgather_base")
        self._wait_for(method(output, input, _options("Allgather", call)))

    def gather(self, output: Tensor | None, input: Tensor, root: int, *, call: CallInfo) -> None:
        self._wait_for(self.backend.gather(self._parts(output), [input], _options("Gather", call, root=root)))

    def scatter(self, output: Tensor, input: Tensor | None, root: int, *, call: CallInfo) -> None:
        options = _options("Scatter", call, root=root)
        self._wait_for(self.backend.scatter([output], self._parts(input), options))

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str, *, call: CallInfo) -> None:
        method = self._method("reduce_scatter_single", "_reduce_scatter_base")
        self._wait_for(method(output, input, _options("ReduceScatter", call, op)))

    def all_to_all(self, output: Tensor, input: Tensor, *, call: CallInfo) -> None:
        self.all_to_all_v(output, input, [], [], call=call)

    def all_to_all_v(
        self,
        output: Tensor,
        input: Tensor,
        output_counts: Sequence[int],
        input_counts: Sequence[int],
        *,
        call: CallInfo,
    ) -> None:
        method = self._method("all_to_all_single", "alltoall_base")
        self._wait_for(method(output, input, [*output_counts], [*input_counts], _options("AllToAll", call)))

    def check(self) -> None:
        error = None
        with contextlib.suppress(AttributeError, RuntimeError):  # it doesn't say
            error = self.backend.get_error() if self._can_abort else None
        if error is not None and error.name != "SUCCESS":
            raise ConnectionError(f"the wrapped backend reports {error.name}")

    def abort(self) -> None:
        self._has_failed = True
        self.backend.abort()

    def close(self) -> None:
        backend = vars(self).pop("backend")
        if not self._has_failed:
            backend.shutdown()

    def _wait_for(self, *works: Any) -> None:
        for work in filter(None, works):
            work.wait()
        if self._drains:
            torch.accelerator.current_stream(self.group.device).synchronize()

    def _parts(self, whole: Tensor | None) -> list[list[Tensor]]:
        return [] if whole is None else [list(whole.chunk(self.group.size))]

    def _method(self, name: str, older_name: str) -> Any:
        """torch's base classes have both, so the nearest class that has either decides."""
        classes = map(vars, type(self.backend).__mro__)
        nearest = next((each for each in classes if name in each or older_name in each), {name})
        return getattr(self.backend, name if name in nearest else older_name)


def _options(kind: str, call: CallInfo, op: str | None = None, root: int | None = None) -> Any:
    options = getattr(dist.distributed_c10d, f"{kind}Options")()
    options.timeout = timedelta(seconds=call.timeout) + _LATER
    if op is not None:
        options.reduceOp = getattr(dist.ReduceOp, op.upper())
    if root is not None:
        options.rootRank = root
    return options
