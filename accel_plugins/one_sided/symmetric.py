"""torch's symmetric memory: what its allocator and its handles do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed._symmetric_memory as symm_mem
from torch import Tensor

from accel_plugins.api.plugin import Plugin
from accel_plugins.one_sided import extension
from accel_plugins.one_sided.memory import Block, blocks, tensor_on, with_index
from accel_plugins.one_sided.peers import Offer, Peers
from accel_plugins.one_sided.pool import new_segment
from accel_plugins.one_sided.signals import Signals, check_rank
from accel_plugins.one_sided.words import Words

#: The words in which a rank describes its tensor to an all_reduce.
NOTE_WORDS = 3
_OLD_SIGNAL_PAD_BYTES = 2048


class Allocator:
    """Serves one type of device. It caches nothing, since peers may write to a buffer that has been freed.

    :param find_plugin: Returns the backend that allocates, since ``symm_mem.empty`` names no group.
    :param find_peers: Takes a group's name.
    """

    def __init__(
        self, device_type: str, find_plugin: Callable[[], Plugin], find_peers: Callable[[str], Peers]
    ) -> None:
        self._device_type, self._find_plugin, self._find_peers = device_type, find_plugin, find_peers
        self._held: dict[int, tuple[torch.UntypedStorage, str | None]] = {}

    def alloc(self, nbytes: int, index: int, group_name: str | None) -> int:
        device = with_index(torch.device(self._device_type + f":{index}" * (index >= 0)))
        plugin = self._find_plugin() if group_name is None else self._usable(group_name).group.plugin
        storage = Block(new_segment(plugin, device, max(nbytes, 1)), 0, nbytes).storage()
        self._held[storage.data_ptr()] = storage, group_name
        return storage.data_ptr()

    def free(self, address: int) -> None:
        del self._held[address]

    def get_alloc_size(self, address: int) -> int:
        return blocks[address].nbytes

    def has_allocation(self, address: int) -> bool:
        return address in blocks

    def rendezvous(self, address: int, group_name: str | None) -> Any:
        """As on CUDA, it returns ``None`` for an ordinary tensor."""
        if (group_name := group_name or self._held.get(address, (None, None))[1]) is None:
            raise ValueError("rendezvous needs a group, since the tensor was allocated without one")
        return handle_for(self._usable(group_name), blocks.get(address))

    def _usable(self, group_name: str) -> Peers:
        (peers := self._find_peers(group_name)).require_mapping("symmetric memory")
        return peers


def handle_for(peers: Peers, block: Block | None) -> Any:
    """Return torch's handle, whose ``target`` is a ``Buffers``. The first time, this is a collective."""
    if block is not None and peers not in block.handles:
        block.handles = {its: each for its, each in block.handles.items() if its.health.failure is None}
        block.handles[peers] = extension.load().SymmetricMemory(Buffers(peers, block))
    return block and block.handles[peers]


def _signal_pad_size() -> int:
    """The program can set it from torch 2.10."""
    return getattr(symm_mem, "get_signal_pad_size", lambda: _OLD_SIGNAL_PAD_BYTES)()


class Buffers:
    """Every rank's buffer, with signals of their own. Its methods are those of torch's handle."""

    def __init__(self, peers: Peers, block: Block) -> None:
        self.peers, self.rank, self.world_size = peers, peers.rank, peers.size
        self.buffer_size, self.signal_pad_size = block.nbytes, _signal_pad_size()
        sizes = [self.buffer_size, self.signal_pad_size]
        self._buffers, notes = peers.map_all(lambda: (Offer(block, 0, block.nbytes), sizes))
        if any(each != sizes for each in notes):
            raise ValueError(
                f"{peers.health.label}: symmetric memory must have one size on all ranks, but the bytes of "
                f"their buffers and signal pads are {notes}"
            )
        self.device, self.group_name = block.segment.device, peers.group.info.name
        pad_words = -(-self.signal_pad_size // Words.BYTES)
        #: The program's signal pads, each followed by a note.
        self.pads, self.note_start = peers.new_words(pad_words + NOTE_WORDS), pad_words
        #: As many as CUDA has. Signals take one set, barriers another, and the all_reduces one more channel.
        self._channels = max(pad_words // peers.size, 1)
        self._signals = Signals(peers, 2 * self._channels + 1)

    def buffer_ptrs(self) -> list[int]:
        return [each.data_ptr() for each in self._buffers]

    def signal_pad_ptrs(self) -> list[int]:
        return [each.storage.data_ptr() for each in self.pads]

    def get_buffer(
        self, rank: int, sizes: Sequence[int], dtype: torch.dtype, storage_offset: int = 0
    ) -> Tensor:
        check_rank(rank, self.world_size)
        return tensor_on(self._buffers[rank], dtype, sizes, storage_offset)

    def get_remote_tensor(self, peer: int, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.get_buffer(peer, sizes, dtype)

    def get_signal_pad(
        self, rank: int, sizes: Sequence[int] = (), dtype: torch.dtype | None = None, storage_offset: int = 0
    ) -> Tensor:
        check_rank(rank, self.world_size)
        pad, dtype = self.pads[rank].storage[: self.signal_pad_size], dtype or torch.uint32
        return tensor_on(pad, dtype, sizes or [self.signal_pad_size // dtype.itemsize], storage_offset)

    def barrier(self, channel: int, timeout_ms: int) -> None:
        name = f"the symmetric memory's barrier on channel {channel}"
        self._signals.barrier(self._channels + self._checked(channel), name, timeout_ms / 1000)

    def put_signal(self, dst_rank: int, channel: int, timeout_ms: int) -> None:
        self._signals.send(dst_rank, self._checked(channel))

    def wait_signal(self, src_rank: int, channel: int, timeout_ms: int) -> None:
        signal = self._signals.expect(src_rank, self._checked(channel))
        self._signals.wait([signal], f"wait_signal on channel {channel}", timeout_ms / 1000)

    def meet(self, name: str) -> None:
        """A barrier for the operator of this name, which none of the program's can be taken for."""
        self._signals.barrier(2 * self._channels, name)

    def _checked(self, channel: int) -> int:
        if not 0 <= channel < self._channels:
            raise ValueError(
                f"there is no channel {channel}: the signal pad has room for {self._channels} in this group"
            )
        return channel
