"""Memory from a vendor's ``share_memory``, and tensors on it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from accel_plugins.api.plugin import Plugin
from accel_plugins.loading.validation import communicator_class

#: The blocks that tensors are on, by their addresses.
blocks: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()


class Segment:
    """One of the vendor's allocations, or with a ``handle`` a peer's that is mapped here."""

    def __init__(
        self, plugin: Plugin, device: torch.device, nbytes: int, handle: bytes | None = None
    ) -> None:
        self.plugin, self.nbytes, owner = plugin, nbytes, communicator_class(plugin)
        with torch.inference_mode(False):
            result = owner.share_memory(device, nbytes, handle)
        match result:
            case Tensor(dtype=torch.uint8) as memory, bytes() as its_handle if (
                memory.shape,
                memory.stride(),
                memory.device,
            ) == ((nbytes,), (1,), device):
                self._memory, self.handle, self.device = memory, its_handle, device
            case _:
                raise TypeError(
                    f"{owner.__name__}.share_memory must return a dense tensor of {nbytes} uint8 on "
                    f"{device}, "
                    "and a handle of bytes"
                )

    def storage(self, start: int = 0, nbytes: int | None = None) -> UntypedStorage:
        """Return a new storage for these bytes, which keeps all of the vendor's memory."""
        start += int(self._memory.storage_offset())
        return self._memory.untyped_storage()[start : start + (self.nbytes if nbytes is None else nbytes)]


class Block:
    """The part of a segment that one storage has."""

    def __init__(self, segment: Segment, start: int, nbytes: int) -> None:
        self.segment, self.start, self.nbytes = segment, start, nbytes
        #: Those that ``record_stream`` has named.
        self.streams: set[torch.Stream] = set()
        #: What ``rendezvous`` has returned for it, by each group's ``Peers``.
        self.handles: dict[Any, Any] = {}
        #: Peers have tensors on it, and may write to it for ever. Its bytes are never used again.
        self.is_exposed = False

    def storage(self, on_free: Callable[[Block], object] = lambda block: None) -> UntypedStorage:
        """Return its storage. Whichever thread drops that calls ``on_free``."""
        storage = self.segment.storage(self.start, self.nbytes)
        blocks[storage.data_ptr()] = self
        weakref.finalize(storage, on_free, self).atexit = False
        return storage


def check_origin(segment: Segment, plugin: Plugin, device: torch.device) -> None:
    """Raise unless peers on this backend can map the segment."""
    if communicator_class(segment.plugin).share_memory != communicator_class(plugin).share_memory:
        raise ValueError(
            f"the tensor's memory is from the backend {segment.plugin.name!r}, not {plugin.name!r}"
        )
    if segment.device != device:
        raise ValueError(f"the tensor is on {segment.device}, not on {device}")


def block_of(tensor: Tensor) -> Block | None:
    return blocks.get(tensor.untyped_storage().data_ptr())


def tensor_on(storage: UntypedStorage, dtype: torch.dtype, shape: Sequence[int], offset: int = 0) -> Tensor:
    """Return a contiguous tensor that starts this many elements into a storage."""
    if min(offset, *shape, 0) < 0 or (offset + math.prod(shape)) * dtype.itemsize > storage.nbytes():
        raise ValueError(
            f"a tensor of {dtype} with the shape {tuple(shape)} at the offset {offset} doesn't fit in the "
            f"buffer's {storage.nbytes()} bytes"
        )
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)  # type: ignore[call-overload]


def with_index(device: torch.device) -> torch.device:
    if device.type == "cpu":
        return torch.device("cpu")
    return torch.empty(0, device=device).device if device.index is None else device
