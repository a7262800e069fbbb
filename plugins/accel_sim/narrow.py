"""Stands in for a new chip's first library. It checks each of its limits, and knows no declaration."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from accel_plugins import Communicator, GroupInfo, Message, reduce_into
from accel_sim.simccl import exchange, open_wire

_MIB = 1 << 20
_REDUCE_OPS = ("sum", "product", "min", "max", "avg")


class Narrow(Communicator):
    """Every call blocks, and a message waits for its peer."""

    def __init__(self, group: GroupInfo) -> None:
        super().__init__(group)
        self._wire = open_wire(group)
        self._peers = [peer for peer in range(group.size) if peer != group.rank]
        self._acquired: Counter[int] = Counter()
        self._allocated: dict[int, Tensor] = {}

    def transfer(self, sends: Sequence[Message], recvs: Sequence[Message]) -> None:
        _require(len(sends) + len(recvs) == 1, "takes one message at a time")
        outgoing, incoming = (
            [(self._memory(each.tensor, torch.int8), each.peer) for each in side] for side in (sends, recvs)
        )
        self._exchange(outgoing, incoming)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        _require(1024 <= tensor.nbytes <= _MIB, "broadcasts only from 1 KiB to 1 MiB")
        memory = self._memory(tensor, torch.int8)
        if self.group.rank == root:
            self._exchange([(memory, peer) for peer in self._peers], [])
        else:
            self._exchange([], [(memory, root)])

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        for tensor in (output, input):
            is_ours = tensor.untyped_storage().data_ptr() in self._allocated
            _require(is_ours, "gathers only in memory from its own allocator")
        rows = self._memory(output, torch.int8).view(self.group.size, -1)
        self._all_to_all(rows, [self._memory(input, torch.int8)] * self.group.size)

    def all_reduce(self, tensor: Tensor, op: str, *, factor: float = 1.0) -> None:
        _require(tensor.nbytes <= _MIB * self.group.size, "reduces at most 1 MiB times the ranks")
        memory = self._memory(tensor, torch.float16)
        values = memory.float() * factor
        self._reduce(memory, [values] * self.group.size, "sum" if op == "premul_sum" else op)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str) -> None:
        _require(input.nbytes <= 32 * _MIB and output.nbytes <= 2 * _MIB, "scatters at most 2 MiB of 32")
        rows = self._memory(input, torch.float16).float().view(self.group.size, -1)
        self._reduce(self._memory(output, torch.float16), rows.unbind(), op)

    def reduce_into(self, output: Tensor, parts: Sequence[Tensor], op: str) -> None:
        _require(op in _REDUCE_OPS, f"has no {op}")
        for tensor in (output, *parts):
            self._check(tensor, torch.float16)
        reduce_into(_host_view(output), [_host_view(part) for part in parts], op)

    def allocate(self, nbytes: int) -> Tensor:
        buffer = torch.empty(nbytes, dtype=torch.uint8, device=self.group.device)
        self._allocated[buffer.data_ptr()] = buffer
        return buffer

    def acquire(self, tensor: Tensor) -> int:
        self._acquired[tensor.data_ptr()] += 1
        return tensor.data_ptr()

    def release(self, tensor: Tensor, address: int) -> None:
        _require(address == tensor.data_ptr() and address in self._acquired, "releases only what it holds")
        self._acquired -= Counter([address])

    def check(self) -> None:
        self._wire.check()

    def abort(self) -> None:
        self._wire.abort()

    def close(self) -> None:
        self._wire.close()
        self._allocated.clear()
        _require(not self._acquired, "can't close while it holds a tensor")

    def _check(self, tensor: Tensor, dtype: torch.dtype) -> None:
        _require(tensor.device == self.group.device, f"takes only tensors on {self.group.device}")
        _require(tensor.dtype is dtype, f"takes only {dtype} here")
        _require(tensor.data_ptr() in self._acquired, "takes only tensors that it has acquired")

    def _memory(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Return what the wire sees of a tensor."""
        self._check(tensor, dtype)
        _require(tensor.nbytes > 0 and tensor.nbytes % 512 == 0, "takes only multiples of 512 bytes")
        _require(tensor.data_ptr() % 128 == 0, "takes only addresses that are multiples of 128")
        return _host_view(tensor)

    def _reduce(self, output: Tensor, shares: Sequence[Tensor], op: str) -> None:
        _require(op in _REDUCE_OPS, f"has no {op}")
        self._all_to_all(rows := shares[0].new_empty(self.group.size, len(output)), shares)
        reduce_into(rows[0], rows.unbind(), op)
        output.copy_(rows[0])

    def _all_to_all(self, rows: Tensor, shares: Sequence[Tensor]) -> None:
        rows[self.group.rank] = shares[self.group.rank]
        self._exchange(*([(side[peer], peer) for peer in self._peers] for side in (shares, rows)))

    def _exchange(self, sends: Sequence[tuple[Tensor, int]], recvs: Sequence[tuple[Tensor, int]]) -> None:
        outgoing, incoming = ([Message(*edge) for edge in side] for side in (sends, recvs))
        exchange(self._wire, outgoing, incoming, self.check)


def _host_view(tensor: Tensor) -> Tensor:
    return torch.ops.accel_sim.host_view(tensor)


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise ValueError(f"the narrow library {rule}")
