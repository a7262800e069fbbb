"""Everything that touches Inductor's private API."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from accel_plugins.api.errors import SetupError
from accel_plugins.cost.estimator import Estimator

_PASSES = "torch._inductor.fx_passes"
_SCHEDULING = f"{_PASSES}.overlap_scheduling"
_ALIGN = "_align_compute_nodes_runtime_estimations_across_all_distributed_ranks"
_PROFILE = "profile_guided_estimations_profile_path"

_Hook = Callable[[Node, int | None], float | None]

_installed: Estimator


@dataclass(frozen=True)
class _UsersFirst:
    """Holds the user's estimator beside ours in Inductor's config, so that both are in its cache key."""

    users: _Hook
    ours: Estimator

    def __call__(self, node: Node, size: int | None = None) -> float | None:
        return _estimate(self.users, node, size)


def has_hooks() -> bool:
    if importlib.util.find_spec(_SCHEDULING) is None:
        return False
    scheduling = importlib.import_module(_SCHEDULING)
    return hasattr(scheduling, "get_custom_estimation") and hasattr(scheduling.OverlapScheduler, _ALIGN)


def require_hooks(align_ranks: bool) -> None:
    release = f"torch {torch.__version__}"
    if not has_hooks():
        raise SetupError(f"{release} has no overlap scheduler that takes an estimator. Use 2.10 or later.")
    if align_ranks and not hasattr(importlib.import_module(_SCHEDULING), "align_estimations_across_ranks"):
        raise SetupError(f"{release} can't exchange its estimates. Use 2.13 or later for align_ranks.")


def install(estimator: Estimator) -> None:
    global _installed
    _installed = estimator
    _patch_scheduler()
    config = _config()
    options = config.aten_distributed_optimizations
    users = _users_hook(options.custom_runtime_estimation)
    options.custom_runtime_estimation = estimator if users is None else _UsersFirst(users, estimator)
    options.enable_overlap_scheduling = True
    if options.collective_bucketing is None:
        options.collective_bucketing = True
    if (users is not None or getattr(options, _PROFILE, None)) and not estimator.align_ranks:
        warnings.warn(
            "Inductor will ask your own estimator or profile before the cost model. Unless that gives the "
            "same figures on every rank, pass align_ranks=True: ranks that order their collectives "
            "differently hang.",
            stacklevel=3,
        )
    if config.reorder_for_compute_comm_overlap and config.estimate_op_runtime == "default":
        warnings.warn(
            "reorder_for_compute_comm_overlap is on, and prices collectives with NCCL's formula, not with "
            "the cost model. Turn it off to keep the order that the model chose.",
            stacklevel=3,
        )


def _config() -> Any:
    return importlib.import_module("torch._inductor.config")


def _users_hook(hook: _Hook | None) -> _Hook | None:
    """Return what is the user's in a hook that an ``install`` may have set."""
    if isinstance(hook, _UsersFirst):
        return hook.users
    return None if isinstance(hook, Estimator) else hook


def _first_to_ask(hook: _Hook | None, profile: str | None) -> _Hook | None:
    """Return the user's estimator or else, as Inductor would without ours, one made from their profile."""
    if (users := _users_hook(hook)) is not None:
        return users
    if hook is not None:  # Inductor withholds the config's profile when the config has an estimator.
        profile = profile or getattr(_config().aten_distributed_optimizations, _PROFILE, None)
    if not profile:
        return None
    return importlib.import_module(f"{_PASSES}.profile_guided_estimation").ProfileGuidedEstimator(profile)


@functools.cache
def _patch_scheduler() -> None:
    """The hook alone is not enough: the pass asks a GPU for its speed before it asks the hook.

    A direct call of the pass doesn't read the config either, so the installed estimator becomes the default.
    """
    scheduling: Any = importlib.import_module(_SCHEDULING)
    original = scheduling.OverlapScheduler.__init__
    prices_up_front = hasattr(scheduling, "gather_node_runtime_estimations")

    @functools.wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(original).bind(*args, **kwargs)
        given = _first_to_ask(*map(bound.arguments.get, ("custom_runtime_estimation", "pge_profile_path")))
        bound.arguments["custom_runtime_estimation"] = functools.partial(_estimate, given)
        if not prices_up_front and "enable_fusion_regions" in bound.arguments:
            bound.arguments["enable_fusion_regions"] = False  # There, regions bypass the hook.
        original(*bound.args, **bound.kwargs)

    scheduling.OverlapScheduler.__init__ = initialize
    # Nothing is benchmarked, so there is nothing to exchange. An exchange would also hang whenever one rank
    # finds its graph in the cache and another doesn't.
    setattr(scheduling.OverlapScheduler, _ALIGN, lambda scheduler: None)
    if not prices_up_front:
        scheduling.benchmark_node = lambda node, estimate=None: _estimate(estimate, node, None)
    elif "tuple" not in str(inspect.signature(scheduling.gather_node_runtime_estimations).return_annotation):
        scheduling.gather_node_runtime_estimations = _estimate_graph
    else:  # it also returns the regions that it has collapsed, which ours leaves as they are
        scheduling.gather_node_runtime_estimations = lambda *args, **kwargs: (
            _estimate_graph(*args, **kwargs),
            {},
        )
    # Inductor's own figure depends on this rank's hints, and is gigabytes for data-dependent splits.
    scheduling.estimate_fx_collective_memory_footprint = lambda node: _installed.footprint(node)
    fsdp: Any = importlib.import_module(f"{_PASSES}.fsdp")
    if hasattr(fsdp, "compute_pre_bucket_cap_mb"):
        fsdp.compute_pre_bucket_cap_mb = _bucket_megabytes


def _estimate(given: _Hook | None, node: Node, size: int | None) -> float | None:
    estimate = None if given is None or given == _installed else given(node, size)
    return _installed(node, size) if estimate is None else estimate


def _estimate_graph(
    module: GraphModule, custom_runtime_estimation: Any = None, *_: Any, **options: Any
) -> dict[Node, float]:
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    estimates = {node: _estimate(custom_runtime_estimation, node, None) or 0.0 for node in nodes}
    if options.get("enable_fusion_regions"):
        regions = importlib.import_module(f"{_PASSES}.fusion_regions").build_fusion_regions(module)
        for node, region in regions.items():  # What stays inside a fused kernel never reaches memory.
            reads = [each for each in node.all_input_nodes if each not in region]
            writes = any(user not in region for user in node.users)
            estimates[node] = _installed.compute_ms(node, reads, writes)
    if _installed.align_ranks:
        return importlib.import_module(_SCHEDULING).align_estimations_across_ranks(estimates)
    return estimates


def _bucket_megabytes(group_size: int, bucket_cap_mb_override: float | None = None) -> float:
    """Follow Inductor's rule, with the measured size in place of its figure for NCCL."""
    if bucket_cap_mb_override is not None:
        return bucket_cap_mb_override
    scale, floor, ceiling = (
        getattr(_config().aten_distributed_optimizations, f"pre_bucketing_fsdp_collectives_{name}")
        for name in ("saturation_calibration_multiplier", "min_bucket_cap_mb", "max_bucket_cap_mb")
    )
    measured = _installed.model.saturating_bytes("all_gather_into_tensor", group_size) / 2**20
    return max(floor, min(ceiling, scale * measured))


def nccl_formula_seconds(op: str, size: int, group_size: int) -> float | None:
    """Return what Inductor assumes without a cost model, or ``None`` where it has no figure."""
    analysis: Any = importlib.import_module("torch._inductor.comm_analysis")
    if op in ("broadcast", "send_recv") or not hasattr(analysis, "estimate_nccl_collective_runtime_impl"):
        return None
    smaller = size // group_size if op.startswith(("all_gather", "reduce_scatter")) else size
    kind = analysis.get_collective_type_from_kernel_name(op)
    return analysis.estimate_nccl_collective_runtime_impl(size + smaller, group_size, kind) / 1e3
