"""Prices the nodes of an FX graph from a cost model."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from accel_plugins.cost.job import require_measured_for
from accel_plugins.cost.model import CostModel

_PRICED_AS = {
    "all_reduce": "all_reduce",
    "all_gather_into_tensor": "all_gather_into_tensor",
    "reduce_scatter_tensor": "reduce_scatter_tensor",
    "all_to_all_single": "all_to_all_single",
    "shard_dim_alltoall": "all_to_all_single",
    "broadcast": "broadcast",
    "isend": "send_recv",
    "irecv": "send_recv",
    "batch_p2p_ops": "send_recv",
}


@dataclass(frozen=True)
class Estimator:
    """Gives a node's milliseconds. It is plain data, since Inductor pickles it into its cache key."""

    model: CostModel
    dynamic_size: int
    align_ranks: bool

    def __call__(self, node: Node, override_size: int | None = None) -> float | None:
        if node.op != "call_function":
            return None
        if op := _collective(node):
            return 1e3 * self._collective_seconds(node, op, override_size)
        return self.compute_ms(node, node.all_input_nodes, writes=True)

    def compute_ms(self, node: Node, reads: list[Node], writes: bool) -> float:
        """Price an operator that fetches ``reads`` from memory and, if it ``writes``, stores its result."""
        outputs = _tensors(node)
        target: Any = node.target
        if not outputs or not isinstance(target, torch._ops.OperatorBase) or _moves_nothing(target):
            return 0.0
        sizes = self._sizes(node.graph)
        moved = sizes.bytes(_tensors(reads)) + (sizes.bytes(outputs) if writes else 0)
        flops = 0
        if count_flops := flop_registry.get(getattr(target, "overloadpacket", target)):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
            if isinstance(
                target, torch._ops.HigherOrderOperator
            ):  # flex_attention's sparsity is noted there.
                kwargs = {**kwargs, "_node_meta": node.meta}
            flops = sizes.value(count_flops(*args, **kwargs, out_val=node.meta["val"]))
        return 1e3 * self.model.compute_seconds(moved, flops, str(outputs[0].dtype).removeprefix("torch."))

    def footprint(self, node: Node) -> int:
        """Return the bytes that a collective holds while it runs."""
        outputs = [] if _collective(node) == "all_reduce" else _tensors(node)
        return self._sizes(node.graph).bytes(_inputs(node) + outputs)

    def _sizes(self, graph: Graph) -> _Sizes:
        sizes = _sizes_by_graph.get(graph)
        if sizes is None or sizes.estimator is not self:
            sizes = _sizes_by_graph[graph] = _Sizes(graph, self)
        return sizes

    def _collective_seconds(self, node: Node, op: str, override_size: int | None) -> float:
        inputs = _inputs(node)
        group = _group(_arguments(node)["group_name"])
        require_measured_for(self.model, group, inputs[0].device.type if inputs else self.model.device)
        ranks = group.size()
        size = self._sizes(node.graph).bytes(inputs) * (ranks if op == "all_gather_into_tensor" else 1)
        if override_size is not None:  # It counts the input and the output together.
            unequal = op in ("all_gather_into_tensor", "reduce_scatter_tensor")
            size = override_size * ranks // (ranks + 1) if unequal else override_size // 2
        return self.model.collective_seconds(op, size, ranks, tensors=len(inputs))


class _Sizes:
    """A number for each symbol in a graph, which is the same on every rank.

    A symbol's hint is the size that this rank happened to see. It is used only where a collective requires
    all ranks to have that size. Data-dependent splits are taken to be even.
    """

    def __init__(self, graph: Graph, estimator: Estimator) -> None:
        self.estimator = estimator
        self._values: dict[Any, int] = {}
        exchanges = []
        for node in graph.nodes:
            op = _collective(node)
            splits = _splits(node) if op == "all_to_all_single" else []
            even = len({str(split) for split in splits}) <= 1
            if estimator.align_ranks:
                self._take_hints(_tensors(node))
            elif op and op != "send_recv" and even:
                self._take_hints(_tensors(node.args[0]))
            if splits:
                exchanges.append((_tensors(node.args[0])[0], splits))
        for sent, splits in exchanges:
            share = max(2 * self.value(sent.shape[0]) // len(splits), 1)
            for split in splits:
                if isinstance(split, torch.SymInt) and split.node.expr.is_Symbol and split.node.hint is None:
                    self._values.setdefault(split.node.expr, share)

    def value(self, size: Any) -> int:
        if not isinstance(size, torch.SymInt):
            return int(size)
        expression = size.node.expr
        default = self.estimator.dynamic_size
        values = {symbol: self._values.get(symbol, default) for symbol in expression.free_symbols}
        return max(int(expression.subs(values)), 0)

    def bytes(self, tensors: list[torch.Tensor]) -> int:
        return sum(self.value(tensor.numel()) * tensor.element_size() for tensor in tensors)

    def _take_hints(self, tensors: list[torch.Tensor]) -> None:
        sizes: list[Any] = [size for tensor in tensors for size in tensor.shape]
        for size in (size for size in sizes if isinstance(size, torch.SymInt)):
            shapes: Any = size.node.shape_env
            hints = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
            self._values |= {each: int(hints[each]) for each in size.node.expr.free_symbols if each in hints}


_sizes_by_graph: weakref.WeakKeyDictionary[Graph, _Sizes] = weakref.WeakKeyDictionary()


def _collective(node: Node) -> str | None:
    """Return the operation in the model that prices this node."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return None
    namespace, _, name = node.target._schema.name.partition("::")
    if not namespace.startswith(("_c10d_functional", "_dtensor")):
        return None
    return _PRICED_AS.get(name.rstrip("_").removesuffix("_out").removesuffix("_coalesced"))


def _moves_nothing(target: Any) -> bool:
    return getattr(target, "is_view", False) or "wait_tensor" in str(target) or "_unsafe_view" in str(target)


def _arguments(node: Node) -> dict[str, Any]:
    target: Any = node.target
    names = (argument.name for argument in target._schema.arguments)
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def _values(arguments: Any) -> list[Any]:
    return tree_leaves(torch.fx.map_arg(arguments, lambda node: node.meta.get("val")))


def _tensors(arguments: Any) -> list[torch.Tensor]:
    return [value for value in _values(arguments) if isinstance(value, torch.Tensor)]


def _inputs(node: Node) -> list[torch.Tensor]:
    return _tensors([value for name, value in _arguments(node).items() if name != "out"])


def _splits(node: Node) -> list[Any]:
    arguments = _arguments(node)
    return _values([arguments.get("output_split_sizes", []), arguments.get("input_split_sizes", [])])


def _group(name: Any) -> dist.ProcessGroup:
    name = name.meta["val"] if isinstance(name, Node) else name
    return dist.distributed_c10d._resolve_process_group(getattr(name, "group_name", name))
