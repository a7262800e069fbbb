"""One traced call on one rank: its buffers, the real call, and the check of what arrived."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from accel_plugins.replay.calls import EXCHANGES, GATHERS, IN_PLACE, ROOTED, TracedCall, part
from accel_plugins.support.exact_data import Segment, pattern

# Newer torch releases renamed these two, and warn about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_LIST_FORMS = ("all_gather", "all_gather_coalesced", "gather", "scatter", "reduce_scatter", "all_to_all")


class ReplayedCall:
    """A traced call with real buffers. ``seed`` tells the data of one replay from that of the next."""

    def __init__(self, call: TracedCall, group: dist.ProcessGroup, device: torch.device, seed: int) -> None:
        assert call.sizes is not None and call.dtypes is not None
        self.call, self._group, self._device, self._seed = call, group, device, seed
        self._me, self._size = group.rank(), group.size()
        self._sizes, self._dtypes = call.sizes, call.dtypes
        # For each tensor of the call: one buffer, or in a list form one for each rank.
        self._inputs: list[list[torch.Tensor]] = []
        self._outputs: list[list[torch.Tensor]] = []
        for tensor in range(len(self._dtypes)):
            self._inputs.append(self._allocate(tensor, list(self._given(tensor))))
            if call.op in IN_PLACE:
                self._outputs.append(self._inputs[-1])
            else:
                poison = [segment.poison() for segment in self._expected(tensor)]
                self._outputs.append(self._allocate(tensor, poison))

    def start(self, blocking: bool) -> Any:
        """Make the call, and return what there is to wait for."""
        call = self.call
        options: dict[str, Any] = {"group": self._group, "async_op": not blocking}
        if call.reduce_op:
            options["op"] = getattr(dist.ReduceOp, call.reduce_op.upper())
        if call.op == "barrier":
            return dist.barrier(**options)
        if call.is_coalesced:
            return self._start_coalesced(options)
        inputs, outputs = self._inputs[0], self._outputs[0]
        match call.op:
            case "send":
                return dist.isend(inputs[0], group=self._group, tag=call.tag or 0, group_dst=call.peer)
            case "recv":
                return dist.irecv(inputs[0], group=self._group, tag=call.tag or 0, group_src=call.peer)
            case "all_reduce":
                return dist.all_reduce(inputs[0], **options)
            case "broadcast":
                return dist.broadcast(inputs[0], group_src=call.peer, **options)
            case "reduce":
                return dist.reduce(inputs[0], group_dst=call.peer, **options)
            case "gather":
                return dist.gather(inputs[0], outputs or None, group_dst=call.peer, **options)
            case "scatter":
                return dist.scatter(outputs[0], inputs or None, group_src=call.peer, **options)
            case "all_gather":
                return dist.all_gather(outputs, inputs[0], **options)
            case "all_gather_into_tensor":
                return _all_gather(outputs[0], inputs[0], **options)
            case "reduce_scatter":
                return dist.reduce_scatter(outputs[0], inputs, **options)
            case "reduce_scatter_tensor":
                return _reduce_scatter(outputs[0], inputs[0], **options)
            case "all_to_all":
                return dist.all_to_all(outputs, inputs, **options)
            case _:
                received, sent = self._splits(call.received), self._splits(self._sizes)
                return dist.all_to_all_single(outputs[0], inputs[0], received, sent, **options)

    def as_p2p_op(self) -> dist.P2POp:
        function = dist.isend if self.call.op == "send" else dist.irecv
        tensor, tag = self._inputs[0][0], self.call.tag or 0
        return dist.P2POp(function, tensor, group=self._group, tag=tag, group_peer=self.call.peer)

    def check(self) -> str | None:
        """Describe the first wrong value that the call left, if there is one."""
        for tensor, buffers in enumerate(self._outputs):
            expected = list(self._expected(tensor))
            views = _views(buffers, expected) if expected else ()
            for index, (view, segment) in enumerate(zip(views, expected, strict=True)):
                if problem := segment.first_wrong(view):
                    where = f"in tensor {tensor}, " * self.call.is_coalesced
                    return where + f"in the part from group rank {index}, " * (len(expected) > 1) + problem
        return None

    def _start_coalesced(self, options: dict[str, Any]) -> Any:
        inputs = [buffers[0] for buffers in self._inputs]
        if self.call.op == "all_reduce_coalesced":
            return dist.all_reduce_coalesced(inputs, **options)
        if self.call.op == "all_gather_coalesced":
            by_rank = [list(tensors) for tensors in zip(*self._outputs, strict=True)]
            return dist.all_gather_coalesced(by_rank, inputs, **options)
        function = _all_gather if self.call.op in GATHERS else _reduce_scatter
        asynchronous = options.pop("async_op")
        # The other two forms have no function of their own.
        with dist._coalescing_manager(self._group, async_ops=asynchronous) as manager:
            for (output,), input in zip(self._outputs, inputs, strict=True):
                function(output, input, **options)
        return manager if asynchronous else None

    def _splits(self, sizes: tuple[int, ...]) -> list[int] | None:
        return None if self.call.even_everywhere else [part(sizes, peer) for peer in range(self._size)]

    def _given(self, tensor: int) -> Iterator[Segment]:
        """Yield what this rank's input holds."""
        call, me = self.call, self._me
        is_source = me == call.peer if call.op in ("broadcast", "scatter") else call.op != "recv"
        if call.op in IN_PLACE and not is_source:
            yield from (segment.poison() for segment in self._expected(tensor))
        elif call.op in IN_PLACE or call.op in GATHERS:
            yield self._segment(tensor, 0, self._count(tensor, me), me)
        elif is_source:
            for peer in range(self._size):
                yield self._segment(tensor, peer, self._count(tensor, peer), me)

    def _expected(self, tensor: int) -> Iterator[Segment]:
        """Yield what this rank's output should hold."""
        call, me = self.call, self._me
        if call.op == "send" or (call.op in ("reduce", "gather") and me != call.peer):
            return
        if call.op in GATHERS:
            for peer in range(self._size):
                yield self._segment(tensor, 0, self._count(tensor, peer), peer)
        elif call.op in EXCHANGES:
            for peer in range(self._size):
                yield self._segment(tensor, me, part(call.received, peer), peer)
        else:
            source = call.peer if call.op in (*ROOTED, "recv") and not call.reduce_op else None
            yield self._segment(tensor, 0 if call.op in IN_PLACE else me, self._count(tensor, me), source)

    def _count(self, tensor: int, group_rank: int) -> int:
        return self._sizes[tensor] if self.call.is_coalesced else part(self._sizes, group_rank)

    def _segment(self, tensor: int, destination: int, count: int, source: int | None) -> Segment:
        """Return what ``source`` gives to ``destination``, or with no source the reduction of all."""
        # Each call, replay, tensor and destination starts at another place in the pattern.
        start = 101 * self.call.match + 1777 * self._seed + 619 * tensor + 1237 * destination
        return pattern(self._dtypes[tensor], self.call.reduce_op, self._size).segment(source, start, count)

    def _allocate(self, tensor: int, segments: list[Segment]) -> list[torch.Tensor]:
        counts = [segment.count for segment in segments]
        dtype = getattr(torch, self._dtypes[tensor])
        lengths = counts if self.call.op in _LIST_FORMS else [sum(counts)]
        buffers = [torch.empty(length, dtype=dtype, device=self._device) for length in lengths]
        for view, segment in zip(_views(buffers, segments), segments, strict=True):
            segment.fill(view)
        return buffers


def _views(buffers: list[torch.Tensor], segments: list[Segment]) -> list[torch.Tensor]:
    if len(buffers) == len(segments):
        return buffers
    return list(buffers[0].split([segment.count for segment in segments]))
