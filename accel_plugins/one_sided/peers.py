"""What one group has of one-sided communication: its pools, and the way to map its ranks' memory."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from accel_plugins.api.errors import SetupError
from accel_plugins.engine.group.group import Group
from accel_plugins.one_sided.memory import Block, Segment, check_origin, with_index
from accel_plugins.one_sided.pool import Pools, new_segment
from accel_plugins.one_sided.words import Words


def refusal(group: Group) -> str | None:
    """Say why a group's ranks can't map each other's memory, if they can't. All of them say the same."""
    if not group.plugin.capabilities.shares_memory:
        return (
            f"backend {group.plugin.name!r} has no memory that peers can map. It would need "
            "`Communicator.share_memory`, and `shares_memory` in its capabilities"
        )
    if group.collectives.declaration.size < group.info.size:
        return "the group has several islands, which share no memory. Use a group of one island's ranks"
    return None


class Offer(NamedTuple):
    """The bytes of a block that a rank shows its peers."""

    block: Block
    start: int
    nbytes: int


class Peers:
    """Lasts until its group ends.

    :param all_gather: The group's own, with an output and an input. It waits.
    """

    def __init__(self, group: Group, all_gather: Callable[[Tensor, Tensor], object]) -> None:
        self.group, self.health, self._all_gather = group, group.health, all_gather
        self.rank, self.size = group.info.rank, group.info.size
        self._pools = Pools(group.plugin)
        #: Memory that can be mapped for as long as this rank is in the group, and each rank's handle of its.
        self._presence: Segment | None = None
        self._presences: list[str] = []

    @property
    def device(self) -> torch.device:
        return with_index(self.group.info.device)

    def raise_if_stopped(self) -> None:
        if self.health.failure is not None:
            self.health.note_report()
            raise self.health.error()

    def require_mapping(self, what: str) -> None:
        self.raise_if_stopped()
        if reason := refusal(self.group):
            raise SetupError(f"{self.health.label}: {what} can't be used, since {reason}.")

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        self.raise_if_stopped()
        if self.group.plugin.capabilities.shares_memory and device.type == self.group.info.device.type:
            return self._pools.empty(numel, dtype, with_index(device))
        return torch.empty(numel, dtype=dtype, device=device)

    def map_all(self, offer: Callable[[], tuple[Offer, Any]]) -> tuple[list[UntypedStorage], list[Any]]:
        """A collective: return each rank's memory and note. If one rank fails, all raise.

        :param offer: Returns this rank's memory, and a note that JSON can hold.
        """
        own: list[Segment] = []

        def describe() -> Any:
            (block, start, nbytes), note = offer()
            check_origin(block.segment, self.group.plugin, self.device)
            own.append(block.segment)
            block.is_exposed = True
            return block.segment.handle.hex(), block.segment.nbytes, block.start + start, nbytes, note

        described, storages = self._on_all_ranks("offer its memory", describe), []

        def map_each() -> None:
            for rank, (handle, size, start, nbytes, _) in enumerate(described):
                segment = own[0]
                if rank != self.rank:
                    segment = Segment(self.group.plugin, self.device, size, bytes.fromhex(handle))
                storages.append(segment.storage(start, nbytes))

        self._on_all_ranks("map its peers' memory", map_each)  # until then nobody may free its own
        return storages, [each[-1] for each in described]

    def new_words(self, count: int) -> list[Words]:
        """A collective: return so many words of each rank's, all 0."""

        def offer() -> tuple[Offer, str]:
            self._presence = self._presence or new_segment(self.group.plugin, self.device, Words.BYTES)
            segment = new_segment(self.group.plugin, self.device, nbytes := count * Words.BYTES)
            Words(segment.storage()).clear()
            return Offer(Block(segment, 0, nbytes), 0, nbytes), self._presence.handle.hex()

        storages, self._presences = self.map_all(offer)
        return [Words(storage) for storage in storages]

    def absence(self, rank: int) -> Exception | None:
        """Return the vendor's error if a peer has died or left. An idle Communicator need not notice that."""
        try:
            if rank != self.rank:
                Segment(self.group.plugin, self.device, Words.BYTES, bytes.fromhex(self._presences[rank]))
        except Exception as error:
            return error
        return None

    def close(self) -> None:
        self._pools, self._presence = Pools(self.group.plugin), None

    def _on_all_ranks(self, deed: str, function: Callable[[], Any]) -> list[Any]:
        result = failure = None
        try:
            result = function()
        except Exception as error:
            failure = error
        outcomes = self._gather([failure and f"{type(failure).__name__}: {failure}", result])
        for global_rank, (problem, _) in zip(self.group.info.global_ranks, outcomes, strict=True):
            if problem:
                raise RuntimeError(
                    f"{self.health.label}: rank {global_rank} can't {deed}. {problem}"
                ) from failure
        return [result for _, result in outcomes]

    def _gather(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        longest = max(map(int, self._gather_bytes(b"%8d" % len(text))))
        return [json.loads(each) for each in self._gather_bytes(text.ljust(longest))]

    def _gather_bytes(self, data: bytes) -> list[bytes]:
        input = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self.device)
        self._all_gather(output := input.new_empty(self.size * len(data)), input)
        rows = output.cpu().view(self.size, -1)
        self.raise_if_stopped()  # an aborted call may have left its stream without an error
        return [bytes(row) for row in rows.tolist()]
