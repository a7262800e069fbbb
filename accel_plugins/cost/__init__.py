"""Gives Inductor's overlap scheduler the costs that ``accel-plugins calibrate`` measured."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.fx import Node

__all__ = ["install"]


def install(
    path: str | os.PathLike[str], *, dynamic_size: int = 1024, align_ranks: bool = False
) -> Callable[[Node, int | None], float | None]:
    """Make a cost model Inductor's estimator, and turn on overlap scheduling and bucketing.

    Call it on every rank, after ``init_process_group`` and before anything is compiled. An SDK backend
    then answers ``dist._time_estimator`` from the model too.

    :param path: A file that ``accel-plugins calibrate`` wrote.
    :param dynamic_size: The length to assume for a dynamic dimension that may differ between ranks.
    :param align_ranks: Price each rank's own sizes, and have the ranks agree on the medians. This is for jobs
        whose *static* shapes differ between ranks. All ranks must then compile each graph together.
    :return: The estimator, which gives a node's milliseconds.
    :raises SetupError: If the model is damaged, was measured for another backend or device, or differs
        between ranks, or if this torch has no overlap scheduler.
    """
    from accel_plugins.bridge.estimates import cost_models
    from accel_plugins.cost import inductor, job
    from accel_plugins.cost.estimator import Estimator

    inductor.require_hooks(align_ranks)
    model = job.agreed_model(path, dynamic_size, align_ranks)
    inductor.install(estimator := Estimator(model, dynamic_size, align_ranks))
    cost_models[model.backend, model.device] = model.collective_seconds
    return estimator
