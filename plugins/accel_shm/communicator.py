"""Joins the ranks in a segment, and hands each call to the library."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from accel_plugins import Communicator, CompiledCalls, GroupInfo, Handle, Message
from accel_shm import regions
from accel_shm.library import NOTE_BYTES, Calls, code, load
from accel_shm.segment import Layout, Segment


class ShmCommunicator(Communicator):
    """Every channel has rings for messages. The one for collectives has slots for those too."""

    def __init__(self, group: GroupInfo) -> None:
        super().__init__(group)
        load()  # before the peers count on this rank
        self._segment = Segment(group, layout := Layout.of(group))
        self._calls = Calls(self._segment, layout)

    @staticmethod
    def share_memory(device: torch.device, nbytes: int, handle: bytes | None) -> tuple[Tensor, bytes]:
        return regions.allocate(nbytes) if handle is None else (regions.map_from_peer(nbytes, handle), handle)

    def compiled_calls(self) -> CompiledCalls:
        return self._calls

    def transfer(self, sends: Sequence[Message], recvs: Sequence[Message]) -> Handle:
        return self._calls.start(sends, recvs)

    def all_gather_bytes(self, data: bytes) -> Sequence[bytes]:
        notes = ctypes.create_string_buffer(data, NOTE_BYTES * self.group.size)
        address = ctypes.addressof(notes)
        self._calls.run(code("all_gather_bytes", torch.uint8, None), address, address, NOTE_BYTES)
        joined = notes.raw
        return [joined[start : start + NOTE_BYTES] for start in range(0, len(joined), NOTE_BYTES)]

    def barrier(self) -> None:
        self._calls.run(code("barrier", torch.uint8, None), 0, 0, 0)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._collective("broadcast", tensor, tensor, tensor, None, root)

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        self._collective("all_gather", output, input, input)

    def gather(self, output: Tensor | None, input: Tensor, root: int) -> None:
        self._collective("gather", output, input, input, None, root)

    def scatter(self, output: Tensor, input: Tensor | None, root: int) -> None:
        self._collective("scatter", output, input, output, None, root)

    def all_to_all(self, output: Tensor, input: Tensor) -> None:
        count = input.numel() // self.group.size
        self._calls.run(code("all_to_all", input.dtype, None), output.data_ptr(), input.data_ptr(), count)

    def all_reduce(self, tensor: Tensor, op: str) -> None:
        self._collective("all_reduce", tensor, tensor, tensor, op)

    def reduce(self, tensor: Tensor, op: str, root: int) -> None:
        self._collective("reduce", tensor, tensor, tensor, op, root)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str) -> None:
        self._collective("reduce_scatter", output, input, output, op)

    def check(self) -> None:
        self._segment.check()

    def abort(self) -> None:
        self._segment.abort()
        self._calls.abort()

    def close(self) -> None:
        self._calls.close()
        self._segment.leave()
        del self._calls, self._segment  # the memory is unmapped once nothing refers to it

    def _collective(
        self,
        method: str,
        output: Tensor | None,
        input: Tensor | None,
        part: Tensor,
        op: str | None = None,
        root: int = 0,
    ) -> None:
        target = 0 if output is None else output.data_ptr()
        source = 0 if input is None else input.data_ptr()
        self._calls.run(code(method, part.dtype, op), target, source, part.numel(), root)
