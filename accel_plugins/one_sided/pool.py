"""A caching allocator over a vendor's ``share_memory``, by the rules of CUDA's.

No peer takes part in it, so ranks may allocate and free at different times.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from accel_plugins.api.plugin import Plugin
from accel_plugins.engine.transport.devices import is_capturing
from accel_plugins.one_sided.memory import Block, Segment, block_of, tensor_on
from accel_plugins.support import torch_internals
from accel_plugins.support.synchronizing import has_streams

#: No two tensors share a page.
_ALIGNMENT = 4096
_LEAST_SEGMENT_BYTES = 1 << 20
#: A segment is at least this part of the pool, so that many tensors take few of the vendor's handles.
_GROWTH = 8
_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_lock = threading.RLock()


class Pools:
    """A pool for each stream. Dropping this frees what they keep, and leaves each tensor its segment."""

    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin
        self._pools: dict[object, Pool] = {}

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        # A graph would go on using memory that the pool has given to another tensor.
        if numel <= 0 or (has_streams(device) and is_capturing(device)):
            return torch.empty(numel, dtype=dtype, device=device)
        key = torch.accelerator.current_stream(device) if has_streams(device) else device
        pool = self._pools.get(key) or self._pools.setdefault(key, Pool(self._plugin, device))
        return tensor_on(pool.allocate(numel * dtype.itemsize), dtype, [numel])


class Pool:
    """One stream's free memory."""

    def __init__(self, plugin: Plugin, device: torch.device) -> None:
        self._plugin, self._device = plugin, device
        #: For each segment, where each gap starts and ends.
        self._gaps: dict[Segment, dict[int, int]] = {}
        self._freed: deque[Block] = deque()
        #: Freed blocks that other streams may still be using, with an event on each of those.
        self._in_use: list[tuple[Block, list[torch.Event]]] = []
        with _lock:
            _pools.add(self)
            if has_streams(device):
                _watch_record_stream()

    def allocate(self, nbytes: int) -> UntypedStorage:
        size = _aligned(nbytes)
        with _lock:
            self._collect()
            segment, start = self._best_gap(size) or (self._grow(size), 0)
            gaps = self._gaps[segment]
            if (end := gaps.pop(start)) > start + size:
                gaps[start + size] = end
        return Block(segment, start, nbytes).storage(functools.partial(_give_back, weakref.ref(self)))

    def trim(self) -> None:
        """Free the segments that no tensor is on."""
        with _lock:
            self._collect()
            self._gaps = {each: gaps for each, gaps in self._gaps.items() if gaps != {0: each.nbytes}}

    def _best_gap(self, size: int) -> tuple[Segment, int] | None:
        fitting = [
            (end - start, segment, start)
            for segment, gaps in self._gaps.items()
            for start, end in gaps.items()
            if end - start >= size
        ]
        return min(fitting, key=lambda gap: gap[0])[1:] if fitting else None

    def _grow(self, size: int) -> Segment:
        self.trim()  # every free segment is too small, and the new one can do its work
        held = sum(segment.nbytes for segment in self._gaps)
        segment = new_segment(
            self._plugin, self._device, size, max(size, _LEAST_SEGMENT_BYTES, _aligned(held // _GROWTH))
        )
        self._gaps[segment] = {0: segment.nbytes}
        return segment

    def _collect(self) -> None:
        waiting, self._in_use = self._in_use, []
        while self._freed:
            block = self._freed.popleft()
            waiting.append((block, [stream.record_event() for stream in block.streams]))
        for block, events in waiting:
            if block.is_exposed:
                self._gaps.pop(block.segment, None)
            elif not all(event.query() for event in events):
                self._in_use.append((block, events))
            elif (gaps := self._gaps.get(block.segment)) is not None:
                start = next((start for start, end in gaps.items() if end == block.start), block.start)
                end = block.start + _aligned(block.nbytes)
                gaps[start] = gaps.pop(end, end)


def new_segment(plugin: Plugin, device: torch.device, least: int, wanted: int | None = None) -> Segment:
    """If there is no room, free what all pools can, and ask for the least."""
    try:
        return Segment(plugin, device, wanted or least)
    except torch.OutOfMemoryError:
        pass
    with _lock:
        for pool in list(_pools):
            pool.trim()
    return Segment(plugin, device, least)


def _give_back(pool: weakref.ref[Pool], block: Block) -> None:
    """It takes no lock, since a garbage collection may call it from anywhere."""
    block.handles.clear()
    if (owner := pool()) is not None:
        owner._freed.append(block)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


@functools.cache
def _watch_record_stream() -> torch.library.Library:
    """The device's own allocator ignores memory that is not its own."""

    def record_stream(keys: Any, tensor: Tensor, stream: torch.Stream) -> None:
        if torch._C._has_storage(tensor) and (block := block_of(tensor)):
            block.streams.add(stream)
        keys = keys.remove(torch.DispatchKey.BackendSelect)
        torch.ops.aten.record_stream.default.redispatch(keys, tensor, stream)

    torch_internals.hide_from_dynamo(record_stream)
    library = torch.library.Library("aten", "IMPL")
    library.impl("record_stream", record_stream, "BackendSelect", with_keyset=True)
    return library


def _start_afresh_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _pools.clear()


os.register_at_fork(after_in_child=_start_afresh_in_child)
