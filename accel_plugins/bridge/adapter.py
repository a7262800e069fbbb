"""c10d's ``Backend`` operations, under their names in torch 2.14, as calls to the engine."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp, Work

from accel_plugins.api.capabilities import REDUCE_OPS
from accel_plugins.bridge import callers, timings
from accel_plugins.bridge.batch import Batch
from accel_plugins.bridge.estimates import Estimate
from accel_plugins.bridge.futures import FinishedFuture
from accel_plugins.bridge.timings import WorkInfo
from accel_plugins.bridge.work import EngineWork, LastWork, finished_work, is_registering
from accel_plugins.engine.call import Reduction, Splits
from accel_plugins.engine.dispatch.channel import Compiled
from accel_plugins.engine.group.group import Group
from accel_plugins.engine.threads import CountedDict
from accel_plugins.support import torch_internals

Tensors = list[Tensor]
_REDUCTIONS = {
    int(getattr(ReduceOp.RedOpType, op.upper())): Reduction(op) for op in REDUCE_OPS if op != "premul_sum"
}
_ALWAYS_IN_PYTHON = 0, 1 << 62, None
_NO_TIMEOUT = timedelta(0)
#: torch's own defaults, for a caller that goes to the ``Backend`` and not to its ``ProcessGroup``.
_OPTIONS: Any = SimpleNamespace(
    asyncOp=True, timeout=_NO_TIMEOUT, reduceOp=ReduceOp(ReduceOp.SUM), rootRank=0
)


class Adapter:
    """Every operation returns a Work: DDP and functional collectives crash on ``None``."""

    #: For the Work of the compiled path.
    finished_future = FinishedFuture
    _completion_hook: Callable[[WorkInfo], object] | None = None

    def __init__(self, groups: list[Group]) -> None:
        #: torch keeps one custom backend for each group, so those of further devices are added here.
        self.groups = groups
        #: By thread: the batch that it is in, or the estimate that takes its calls.
        self._open = CountedDict()
        self._finished = finished_work()
        self._finds_batches = self._must_find_batches()
        #: On the compiled path, what sees each call first and keeps those that have a program.
        self.plan_cache: Any = None
        if (compiled := groups[0].compiled) and self._finished:
            self.plan_cache = compiled.PlanCache(weakref.proxy(self), self._finished, self._open.size)

    def _must_find_batches(self) -> bool:
        # Without coalescing torch doesn't say where a batch ends, and messages that run in order must know.
        coalesces = self.groups[0].plugin.capabilities.supports_coalescing
        # Nor does torch-npu's replacement of its function, for CPU tensors.
        coalesces &= dist.batch_isend_irecv.__module__ == dist.distributed_c10d.__name__
        return self.groups[0].messages.runs_in_order and not coalesces

    def group_for(self, tensors: Sequence[Tensor]) -> Group:
        for group in self.groups:
            if tensors and group.info.device.type == tensors[0].device.type:
                return group
        return next((group for group in self.groups if group.plugin.any_device), self.groups[0])

    def find_program(
        self, name: str, outputs: Tensors, inputs: Tensors, op: int | None, rank: Any, tag: int, *splits: Any
    ) -> Compiled | None:
        """The plan cache asks this. ``rank`` is the root or the peer, if the call has one."""
        group = self.groups[0] if len(self.groups) == 1 else self.group_for(outputs or inputs)
        channel: Any = group.collectives
        if not group.compiled or (self._finds_batches and name in ("send", "recv")):
            return _ALWAYS_IN_PYTHON
        if (op is not None and op not in _REDUCTIONS) or (name == "barrier" and len(self.groups) > 1):
            return _ALWAYS_IN_PYTHON
        if name in ("send", "recv"):
            try:
                channel = group.messages.channel_for(
                    call := group.messages.describe(name, outputs[0], rank, tag)
                )
            except (TypeError, ValueError, dist.DistBackendError):
                return None  # the call itself raises this, or has its batch do so
            found = channel.find_program(call)
        else:
            reduction = None if op is None else _REDUCTIONS[op]
            found = channel.find_program(name, outputs, inputs, reduction, rank, _splits(*splits))
        if found and found[2]:
            found[2].set_make_work(functools.partial(EngineWork, group))
        return found

    def set_completion_hook(self, hook: Callable[[WorkInfo], object]) -> None:
        if self._completion_hook is not None:
            raise RuntimeError(f"{self.groups[0].health.label}: the group has a completion hook already.")
        # While anything is open, the plan cache leaves every call to this class.
        self._completion_hook = self._open["completion hook"] = hook

    def take_over_batch(self) -> None:
        """Go on here with the batch that the plan cache has open on this thread, if it has one."""
        if self.plan_cache and (taken := self.plan_cache.take_batch()):
            (work, calls), batch = taken, self._start_batch()
            for call in calls:
                self._message(*call)
            work.move_to_python(_work_of(batch, self.groups[0]))

    def broadcast(self, tensors: Tensors, opts: Any = _OPTIONS) -> Work:
        return self._collective("broadcast", tensors, (), opts, None, opts.rootRank)

    def allreduce(self, tensors: Tensors, opts: Any = _OPTIONS) -> Work:
        return self._collective("all_reduce", tensors, (), opts, opts.reduceOp)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = _OPTIONS) -> Work:
        return self._collective("all_reduce_coalesced", tensors, (), opts, opts.reduceOp)

    def reduce(self, tensors: Tensors, opts: Any = _OPTIONS) -> Work:
        return self._collective("reduce", tensors, (), opts, opts.reduceOp, opts.rootRank)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = _OPTIONS) -> Work:
        return self._collective("all_gather", _chain(outputs), inputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = _OPTIONS) -> Work:
        return self._collective("all_gather_into_tensor", [output], [input], opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = _OPTIONS) -> Work:
        return self._collective("all_gather_coalesced", _chain(outputs), inputs, opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = _OPTIONS) -> Work:
        return self._collective("all_gather_into_tensor_coalesced", outputs, inputs, opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = _OPTIONS) -> Work:
        return self._collective("gather", _chain(outputs), inputs, opts, None, opts.rootRank)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = _OPTIONS) -> Work:
        outputs = [output] if opts.rootRank == self.groups[0].info.rank else []
        return self._collective("gather_into_tensor", outputs, [input], opts, None, opts.rootRank)

    gather_into_tensor = gather_single

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = _OPTIONS) -> Work:
        return self._collective("scatter", outputs, _chain(inputs), opts, None, opts.rootRank)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = _OPTIONS) -> Work:
        return self._collective("reduce_scatter", outputs, _chain(inputs), opts, opts.reduceOp)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = _OPTIONS) -> Work:
        return self._collective("reduce_scatter_tensor", [output], [input], opts, opts.reduceOp)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _OPTIONS
    ) -> Work:
        return self._collective("reduce_scatter_tensor_coalesced", outputs, inputs, opts, opts.reduceOp)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = _OPTIONS) -> Work:
        return self._collective("all_to_all", outputs, inputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = _OPTIONS,
    ) -> Work:
        splits = _splits(output_splits, input_splits)
        return self._collective("all_to_all_single", [output], [input], opts, None, None, splits)

    def barrier(self, opts: Any = _OPTIONS) -> Work:
        """With several devices it is one on each, since the ranks' options may name different ones."""
        if len(self.groups) == 1:
            return self._collective("barrier", (), (), opts)
        works = [self._collective("barrier", (), (), opts, group=group) for group in self.groups]
        operations = [each.operations for each in works if isinstance(each, EngineWork)]
        return EngineWork(self.groups[0], lambda: [each for started in operations for each in started()])

    def monitored_barrier(self, timeout: Any, wait_all_ranks: bool = False) -> None:
        """Any barrier names the ranks that it times out on. C++ passes options in place of the timeout."""
        # Here, as in gloo, zero means at once.
        limit = getattr(timeout, "timeout", timeout) or timedelta(milliseconds=1)
        self.barrier(SimpleNamespace(asyncOp=False, timeout=limit))

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._message("send", tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._message("recv", tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._message("recv", tensors, None, tag)

    def batch_isend_irecv(self, kinds: Sequence[str], tensors: Tensors, peers: Sequence[int]) -> Work:
        """torch-npu calls this instead of coalescing, on some chips and releases of CANN."""
        self.start_coalescing()
        for kind, tensor, peer in zip(kinds, tensors, peers, strict=True):
            self._message(kind.removeprefix("i"), [tensor], peer, 0)
        return self.end_coalescing()

    def start_coalescing(self) -> None:
        self.take_over_batch()
        if not isinstance(self._open.get(threading.get_ident()), Estimate):
            self._start_batch()

    def end_coalescing(self) -> Work:
        self.take_over_batch()
        if isinstance(self._open.get(threading.get_ident()), Estimate):
            return EngineWork(self.groups[0], ())
        if not isinstance(batch := self._open.pop(threading.get_ident(), None), Batch):
            raise RuntimeError("no batch is open: one of its calls was waited for before the batch's end")
        work = _work_of(batch, self.groups[0])
        try:
            batch.end()
        except BaseException:
            for group in self.groups:
                group.health.note_report()
            raise
        return self._reported(work)

    def _start_time_estimate(self) -> None:
        info = self.groups[0].info
        self._open[threading.get_ident()] = Estimate(self.groups[0].plugin.name, info.device.type, info.size)

    def _end_time_estimate(self) -> float:
        """Return microseconds, as NCCL does."""
        if not isinstance(estimate := self._open.pop(threading.get_ident(), None), Estimate):
            raise RuntimeError(
                f"{self.groups[0].health.label}: no time estimate has been started on this thread"
            )
        return estimate.seconds * 1e6

    def _start_batch(self, listed: Sequence[object] | None = None) -> Batch:
        thread = threading.get_ident()
        batch = self._open[thread] = Batch(functools.partial(self._open.pop, thread, None), listed)
        return batch

    def _collective(
        self,
        name: str,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        opts: Any,
        reduce_op: Any = None,
        root: int | None = None,
        splits: Splits | None = None,
        group: Group | None = None,
    ) -> Work:
        group = group or (self.groups[0] if len(self.groups) == 1 else self.group_for(outputs or inputs))
        batch = None
        if self.plan_cache:
            self.take_over_batch()
        if self._open and (opened := self._open.get(threading.get_ident())):
            if isinstance(opened, Estimate):
                opened.add(name, outputs, inputs)
                return EngineWork(group, ())
            batch = None if opened.listed else opened  # a listed one is still open only after an exception
        try:
            # A ReduceOp's hash is its kind, and much quicker to get.
            reduction = None if reduce_op is None else _REDUCTIONS.get(hash(reduce_op)) or _scaled(reduce_op)
            timeout = limit.total_seconds() if (limit := opts.timeout) > _NO_TIMEOUT else None
            is_async = opts.asyncOp or batch is not None
            operation = group.collectives.call(
                name, outputs, inputs, is_async, timeout, reduction, root, splits
            )
        except BaseException as error:
            if batch is None:
                group.health.note_report()
                raise
            batch.error = batch.error or error
            return _work_of(batch, group)
        if batch is not None:
            batch.operations.append(operation)
        elif self._completion_hook:
            timings.report(group, [operation], self._completion_hook)
        if not is_async:
            return EngineWork(group, ()) if is_registering() or not self._finished else self._finished
        return EngineWork(group, [operation])

    def _reported(self, work: EngineWork) -> Work:
        if self._completion_hook:
            timings.report(work.group, work.operations(), self._completion_hook)
        return work

    def _message(self, name: str, tensors: Tensors, peer: int | None, tag: int) -> Work:
        group = self.groups[0] if len(self.groups) == 1 else self.group_for(tensors)
        if self.plan_cache:
            self.take_over_batch()
        batch = self._open.get(threading.get_ident()) if self._open else None
        if isinstance(batch, Estimate):
            batch.add(name, tensors, ())
            return EngineWork(group, ())
        if self._finds_batches and (batch is None or batch.listed):
            listed = callers.batch_being_started()
            if batch is None or batch.listed is not listed:
                batch = self._start_batch(listed) if listed else None
        channel = group.messages
        if batch is None:
            try:
                calls = [(channel.describe(name, tensor, peer, tag), tensor) for tensor in tensors]
                return self._reported(EngineWork(group, channel.start(calls, is_batch=False)))
            except BaseException:
                group.health.note_report()
                raise
        try:
            for tensor in tensors:
                batch.messages.setdefault(group, []).append(
                    (channel.describe(name, tensor, peer, tag), tensor)
                )
        except BaseException as error:
            batch.error = batch.error or error
        if batch.listed and (batch.error or sum(map(len, batch.messages.values())) == len(batch.listed)):
            return self.end_coalescing()
        return _work_of(batch, group)


def _splits(of_output: Sequence[int], of_input: Sequence[int]) -> Splits | None:
    return (tuple(of_output), tuple(of_input)) if of_output or of_input else None


def _work_of(batch: Batch, group: Group) -> EngineWork:
    if batch.work is None:
        batch.work = EngineWork(group, batch.started)
    else:
        LastWork.note(batch.work)
    return batch.work


def _chain(lists: list[Tensors]) -> Tensors:
    return [tensor for tensors in lists for tensor in tensors]


def _scaled(reduce_op: Any) -> Reduction:
    if reduce_op.op.name != "PREMUL_SUM":
        raise ValueError(f"`op` is {reduce_op.op}. Use one of: {', '.join(REDUCE_OPS).upper()}.")
    factor = reduce_op.__getstate__()[1]  # `factor` is an attribute only on newer releases
    return Reduction("premul_sum", float(factor.item() if isinstance(factor, torch.Tensor) else factor))


torch_internals.hide_from_dynamo(*vars(Adapter).values())
