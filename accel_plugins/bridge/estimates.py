"""Answers ``dist._time_estimator`` from the cost model that ``accel_plugins.cost.install`` has set."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

#: Gives the seconds of an operation from its name, bytes, group size and tensors. By backend and device type.
cost_models: dict[tuple[str, str], Callable[[str, int, int, int], float]] = {}
#: The operation of a cost model that each of the engine's is priced as.
_PRICED_AS = {
    **dict.fromkeys(["all_reduce", "reduce", "barrier"], "all_reduce"),
    **dict.fromkeys(
        ["all_gather", "all_gather_into_tensor", "gather", "gather_into_tensor"], "all_gather_into_tensor"
    ),
    **dict.fromkeys(["reduce_scatter", "reduce_scatter_tensor", "scatter"], "reduce_scatter_tensor"),
    **dict.fromkeys(["all_to_all", "all_to_all_single"], "all_to_all_single"),
    **dict.fromkeys(["send", "recv"], "send_recv"),
    "broadcast": "broadcast",
}


class Estimate:
    """Adds up the time of calls, which are then not made."""

    def __init__(self, backend: str, device_type: str, group_size: int) -> None:
        if (backend, device_type) not in cost_models:
            raise RuntimeError(
                f"backend {backend!r} has no cost model for {device_type}. Make one with `accel-plugins "
                "calibrate`, and pass it to accel_plugins.cost.install."
            )
        self._price, self._group_size = cost_models[backend, device_type], group_size
        self.seconds = 0.0

    def add(self, name: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        op = name.removesuffix("_coalesced")
        sizes = [sum(tensor.nbytes for tensor in side) for side in (outputs, inputs)]
        # Only the root has the whole buffer, and all ranks should reach the same estimate.
        own_part = {"gather": sizes[1], "gather_into_tensor": sizes[1], "scatter": sizes[0]}.get(op, 0)
        tensors = len(inputs or outputs) if op != name else 1
        self.seconds += self._price(
            _PRICED_AS[op], max(*sizes, own_part * self._group_size), self._group_size, tensors
        )
