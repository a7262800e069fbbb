"""The engine's hold on one Communicator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from accel_plugins.capabilities import Capabilities, Support
from accel_plugins.communicator import Communicator, GroupInfo, Handle, implements
from accel_plugins.engine import streams
from accel_plugins.engine.device import DeviceLimits
from accel_plugins.engine.health import Health

_BYTES_ONLY = Support(dtypes=["uint8"])
_POLL_SECONDS = 0.05


def declared_supports(
    communicator: type[Communicator], capabilities: Capabilities, op: str, ranks: tuple[int, ...], world: int
) -> list[Support]:
    """Return what is declared for ``op`` on the group with these global ranks."""
    if op == "transfer" and op not in capabilities.ops:
        return [_BYTES_ONLY] if implements(communicator, op) else []
    return [each for each in capabilities.supports(op) if each.groups is None or each.groups(ranks, world)]


class Link:
    """Calls a Communicator, waits for its handles, and knows what it accepts on this group."""

    def __init__(
        self,
        communicator: Communicator,
        capabilities: Capabilities,
        info: GroupInfo,
        world_size: int,
        health: Health,
    ) -> None:
        self.communicator = communicator
        self.capabilities = capabilities
        self.rank, self.size, self.device = info.rank, info.size, info.device
        self.limits = DeviceLimits(capabilities)
        self._global_ranks, self._world_size = info.global_ranks, world_size
        self._health = health
        self._drains_stream = streams.has_streams(info.device) and not capabilities.stream_ordered

    def supports(self, op: str) -> list[Support]:
        kind = type(self.communicator)
        return declared_supports(kind, self.capabilities, op, self._global_ranks, self._world_size)

    def starter(self, op: str) -> Callable[..., Handle | None]:
        """Return the Communicator's method, safe to call on tensors that a stream is still writing."""
        method = getattr(self.communicator, op)
        if not self._drains_stream:
            return method

        def start(*arguments: Any) -> Handle | None:
            torch.accelerator.current_stream(self.device).synchronize()
            return method(*arguments)

        return start

    def runner(self, op: str) -> Callable[..., None]:
        """Like ``starter``, but the function also waits for the handle."""
        start = self.starter(op)

        def run(*arguments: Any) -> None:
            if (handle := start(*arguments)) is not None:
                self.finish(handle)

        return run

    def finish(self, handle: Handle) -> None:
        while not poll(handle, _POLL_SECONDS):
            if self._health.failure is not None:
                raise self._health.error()


def poll(handle: Handle, timeout: float) -> bool:
    if (ended := handle.wait(timeout)) is None:
        raise TypeError(f"{type(handle).__name__}.wait returned None. It must say whether the call has ended")
    return ended
