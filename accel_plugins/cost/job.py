"""Checks that a cost model suits the running job."""

from __future__ import annotations

import os
import warnings
from typing import Any

import torch.distributed as dist

from accel_plugins.api.errors import SetupError
from accel_plugins.cost.model import CostModel


def agreed_model(path: str | os.PathLike[str], dynamic_size: int, align_ranks: bool) -> CostModel:
    """Load the model on every rank. If any rank can't use it, all raise, so that none is left waiting."""
    if not dist.is_initialized():
        raise SetupError("a cost model belongs to a backend. Call init_process_group before installing one.")
    outcome: tuple[CostModel, int, bool] | str
    try:
        if type(dynamic_size) is not int or dynamic_size < 1:
            raise SetupError(f"dynamic_size is {dynamic_size!r}. Give a positive whole number.")
        model = CostModel.load(path)
        require_measured_for(model, None, model.device)
        outcome = (model, dynamic_size, align_ranks)
    except SetupError as error:
        outcome = str(error)
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, outcome)
    for rank, theirs in enumerate(outcomes):
        if isinstance(theirs, str):
            raise SetupError(f"on rank {rank}, {theirs}")
        if theirs != outcomes[0]:
            raise SetupError(
                f"rank {rank} has another cost model or other options than rank 0, so they could order their "
                "collectives differently and hang. Give every rank the same file."
            )
    if dist.get_world_size() > model.largest_group:
        warnings.warn(
            f"{path} was measured on {model.largest_group} ranks. Costs for larger groups are extrapolated.",
            stacklevel=3,
        )
    return model


def require_measured_for(model: CostModel, group: dist.ProcessGroup | None, device_type: str) -> None:
    config = dist.get_backend_config(group)
    if device_type != model.device or f"{model.device}:{model.backend}" not in config.split(","):
        found = config if device_type == model.device else f"{device_type} tensors"
        raise SetupError(
            f"the cost model was measured for {model.backend} on {model.device}, but the job uses {found}. "
            "Run `accel-plugins calibrate` with the job's --backend and --device."
        )
