"""c10d's ``Backend`` methods, under their names in torch 2.14, as calls to the engine."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp, Work

from accel_plugins.bridge import callers
from accel_plugins.bridge.batch import Batch, FoundBatch
from accel_plugins.bridge.work import EngineWork, finished_work
from accel_plugins.capabilities import REDUCE_OPS
from accel_plugins.engine.call import Reduction, Splits
from accel_plugins.engine.group import Group

Tensors = list[Tensor]
_REDUCTIONS = {
    int(getattr(ReduceOp.RedOpType, op.upper())): Reduction(op) for op in REDUCE_OPS if op != "premul_sum"
}
_NO_TIMEOUT = timedelta(0)


@callers.hidden_from_dynamo
class Adapter:
    """Every method returns a Work: DDP and functional collectives crash on ``None``."""

    def __init__(self, group: Group) -> None:
        #: torch keeps one custom backend for each group, so those of further devices are added here.
        self.groups = [group]
        self._batches: dict[int, Batch] = {}
        self._finished = finished_work()
        # Without coalescing torch doesn't say where a batch ends, and messages that run in order must know.
        capabilities = group.messages.link.capabilities
        self._finds_batches = not (
            group.plugin.capabilities.supports_coalescing or capabilities.independent_p2p
        )
        self._found_batches: dict[int, FoundBatch] = {}

    def group_for(self, tensors: Sequence[Tensor]) -> Group:
        for group in self.groups:
            if tensors and group.device.type == tensors[0].device.type:
                return group
        return next((group for group in self.groups if group.plugin.any_device), self.groups[0])

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        return self._collective("broadcast", tensors, (), opts, None, opts.rootRank)

    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        return self._collective("all_reduce", tensors, (), opts, opts.reduceOp)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        return self._collective("all_reduce_coalesced", tensors, (), opts, opts.reduceOp)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        return self._collective("reduce", tensors, (), opts, opts.reduceOp, opts.rootRank)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        return self._collective("all_gather", _chain(outputs), inputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self._collective("all_gather_into_tensor", [output], [input], opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        return self._collective("all_gather_coalesced", _chain(outputs), inputs, opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._collective("all_gather_into_tensor_coalesced", outputs, inputs, opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        return self._collective("gather", _chain(outputs), inputs, opts, None, opts.rootRank)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        outputs = [output] if opts.rootRank == self.groups[0].rank else []
        return self._collective("gather_into_tensor", outputs, [input], opts, None, opts.rootRank)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        return self._collective("scatter", outputs, _chain(inputs), opts, None, opts.rootRank)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        return self._collective("reduce_scatter", outputs, _chain(inputs), opts, opts.reduceOp)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self._collective("reduce_scatter_tensor", [output], [input], opts, opts.reduceOp)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._collective("reduce_scatter_tensor_coalesced", outputs, inputs, opts, opts.reduceOp)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._collective("all_to_all", outputs, inputs, opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_splits: list[int], input_splits: list[int], opts: Any
    ) -> Work:
        splits = (tuple(output_splits), tuple(input_splits)) if output_splits or input_splits else None
        return self._collective("all_to_all_single", [output], [input], opts, None, None, splits)

    def barrier(self, opts: Any) -> Work:
        return self._collective("barrier", (), (), opts)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        """Any barrier names the ranks that it times out on."""
        if opts.timeout == _NO_TIMEOUT:  # here, as in gloo, zero means at once
            opts.timeout = timedelta(milliseconds=1)
        self.barrier(opts).wait()

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._message("send", tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._message("recv", tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._message("recv", tensors, None, tag)

    def start_coalescing(self) -> None:
        thread = threading.get_ident()
        self._batches[thread] = Batch(functools.partial(self._batches.pop, thread, None))

    def end_coalescing(self) -> Work:
        if (batch := self._batches.pop(threading.get_ident(), None)) is None:
            raise RuntimeError("no batch is open: one of its calls was waited for before the batch's end")
        return EngineWork(batch.end())

    def set_timeout(self, timeout: timedelta) -> None:
        for group in self.groups:
            group.set_timeout(timeout.total_seconds())

    def _get_sequence_number_for_group(self) -> int:
        return sum(group.recorder.collectives for group in self.groups)

    def _wait_for_pending_works(self) -> None:
        for group in self.groups:
            group.wait_for_collectives()

    def _collective(
        self,
        name: str,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        opts: Any,
        reduce_op: Any = None,
        root: int | None = None,
        splits: Splits | None = None,
    ) -> Work:
        batch = self._batches.get(threading.get_ident()) if self._batches else None
        try:
            group = self.groups[0] if len(self.groups) == 1 else self.group_for(outputs or inputs)
            # A ReduceOp's hash is its kind, and much quicker to get.
            reduction = None if reduce_op is None else _REDUCTIONS.get(hash(reduce_op)) or _scaled(reduce_op)
            timeout = limit.total_seconds() if (limit := opts.timeout) > _NO_TIMEOUT else None
            is_async = opts.asyncOp or batch is not None
            operation = group.collectives.call(
                name, outputs, inputs, is_async, timeout, reduction, root, splits
            )
        except Exception as error:
            if batch is None:
                raise
            batch.error = batch.error or error
            return self._finished
        if operation is None:
            return self._finished
        if batch is not None:
            batch.operations.append(operation)
        return EngineWork([operation])

    def _message(self, name: str, tensors: Tensors, peer: int | None, tag: int) -> Work:
        group = self.groups[0] if len(self.groups) == 1 else self.group_for(tensors)
        batch = self._batches.get(threading.get_ident()) if self._batches else None
        if batch is None and self._finds_batches and (calls := callers.locals_of("batch_isend_irecv")):
            return self._add_to_found_batch(calls["p2p_op_list"], group, name, tensors[0], peer, tag)
        if batch is None:
            channel = group.messages
            requests = [channel.request(name, tensor, peer, tag) for tensor in tensors]
            return EngineWork(channel.start(requests, is_batch=False))
        try:
            for tensor in tensors:
                batch.requests.setdefault(group, []).append(group.messages.request(name, tensor, peer, tag))
        except Exception as error:
            batch.error = batch.error or error
        return batch.member()

    def _add_to_found_batch(self, calls: list[Any], group: Group, *message: Any) -> Work:
        batch = self._found_batches.pop(threading.get_ident(), None)
        if batch is None or batch.calls is not calls:
            batch = FoundBatch(calls)
        batch.requests.setdefault(group, []).append(group.messages.request(*message))
        if batch.is_whole():
            batch.end()
        else:
            self._found_batches[threading.get_ident()] = batch
        return batch.member()


def _chain(lists: list[Tensors]) -> Tensors:
    return [tensor for tensors in lists for tensor in tensors]


def _scaled(reduce_op: Any) -> Reduction:
    if reduce_op.op.name != "PREMUL_SUM":
        raise ValueError(f"`op` is {reduce_op.op}. Use one of: {', '.join(REDUCE_OPS).upper()}.")
    factor = reduce_op.__getstate__()[1]  # `factor` is an attribute only on newer releases
    return Reduction("premul_sum", float(factor.item() if isinstance(factor, torch.Tensor) else factor))
