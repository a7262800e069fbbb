"""What one group has of one-sided communication: its pools, and the way to map its ranks' memory."""

from __future__ import annotations

import atexit
import contextlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from accel_plugins.api.errors import SetupError
from accel_plugins.engine.group.group import Group
from accel_plugins.engine.transport.devices import is_capturing
from accel_plugins.loading.validation import communicator_class
from accel_plugins.one_sided.memory import Block, Segment, tensor_on, with_index
from accel_plugins.one_sided.pool import Pool, new_segment
from accel_plugins.one_sided.words import Words
from accel_plugins.support.synchronizing import has_streams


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
        self._pools: dict[object, Pool] = {}
        #: One word for each rank, which it sets when it leaves.
        self._goodbyes: list[Words] = []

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

    def has_pool(self, device: torch.device) -> bool:
        return self.group.plugin.capabilities.shares_memory and device.type == self.group.info.device.type

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        self.raise_if_stopped()
        device = with_index(device)
        # A graph would go on using memory that the pool has given to another tensor.
        if numel <= 0 or not self.has_pool(device) or (has_streams(device) and is_capturing(device)):
            return torch.empty(numel, dtype=dtype, device=device)
        key = torch.accelerator.current_stream(device) if has_streams(device) else device
        pool = self._pools.get(key) or self._pools.setdefault(key, Pool(self.group.plugin, device))
        return tensor_on(pool.allocate(numel * dtype.itemsize), dtype, [numel])

    def map_all(self, offer: Callable[[], tuple[Offer, Any]]) -> tuple[list[UntypedStorage], list[Any]]:
        """A collective: return each rank's memory and note. If one rank fails, all raise.

        :param offer: Returns this rank's memory, and a note that JSON can hold.
        """
        own: list[Offer] = []

        def describe() -> Any:
            (block, start, nbytes), note = offer()
            self._check_origin(block.segment)
            own.append(Offer(block, block.start + start, nbytes))
            block.is_exposed = True
            return block.segment.handle.hex(), block.segment.nbytes, block.start + start, nbytes, note

        described, storages = self._on_all_ranks("offer its memory", describe), []

        def map_each() -> None:
            for rank, (handle, size, start, nbytes, _) in enumerate(described):
                segment = own[0].block.segment
                if rank != self.rank:
                    segment = Segment(self.group.plugin, self.device, size, bytes.fromhex(handle))
                storages.append(segment.storage(start, nbytes))

        self._on_all_ranks("map its peers' memory", map_each)  # until then nobody may free its own
        return storages, [each[-1] for each in described]

    def new_words(self, count: int) -> list[Words]:
        """A collective: return so many words of each rank's, all 0."""
        if not self._goodbyes:
            self._goodbyes = self._zeros(1)
            atexit.register(self.close)
        return self._zeros(count)

    def has_left(self, rank: int) -> bool:
        return any(words.read(0) for words in self._goodbyes[rank : rank + 1])

    def close(self) -> None:
        """Free what the pools keep, and end the peers' waits for this rank."""
        atexit.unregister(self.close)
        goodbyes, self._goodbyes, self._pools = self._goodbyes, [], {}
        if goodbyes and not self.health.is_disowned:
            device = goodbyes[self.rank].storage.device
            with (
                contextlib.suppress(RuntimeError),  # the device itself has failed
                # The current stream may be held up by a call that will never end.
                torch.Stream(device) if has_streams(device) else contextlib.nullcontext(),
            ):
                goodbyes[self.rank].write(0, 1)

    def _zeros(self, count: int) -> list[Words]:
        def offer() -> tuple[Offer, None]:
            segment = new_segment(self.group.plugin, self.device, nbytes := count * Words.BYTES)
            Words(segment.storage()).clear()
            return Offer(Block(segment, 0, nbytes), 0, nbytes), None

        return [Words(storage) for storage in self.map_all(offer)[0]]

    def _check_origin(self, segment: Segment) -> None:
        makers = (communicator_class(each).share_memory for each in (segment.plugin, self.group.plugin))
        if len(set(makers)) > 1:
            raise ValueError(f"the tensor's memory is from the backend {segment.plugin.name!r}")
        if segment.device != self.device:
            raise ValueError(f"the tensor is on {segment.device}, but the group is on {self.device}")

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
