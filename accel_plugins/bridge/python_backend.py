"""The bridge for torch 2.14 and later: a Python subclass of c10d's ``Backend``."""

from __future__ import annotations

from typing import Any

import torch
from torch._C._distributed_c10d import Backend

_FORWARDED = (
    "broadcast",
    "allreduce",
    "allreduce_sparse",
    "allreduce_coalesced",
    "reduce",
    "allgather",
    "all_gather_single",
    "allgather_coalesced",
    "all_gather_single_coalesced",
    "gather",
    "gather_single",
    "scatter",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_single_coalesced",
    "alltoall",
    "all_to_all_single",
    "barrier",
    "monitored_barrier",
    "send",
    "recv",
    "recv_anysource",
    "start_coalescing",
    "end_coalescing",
    "set_timeout",
    "abort",
    "shutdown",
    "_get_sequence_number_for_group",
    "_wait_for_pending_works",
)


class PythonBackend(Backend):
    def __init__(self, target: Any) -> None:
        super().__init__(target.rank, target.size)
        self.target = target
        # torch finds overrides on the instance too, so its calls reach the target with no frame between.
        for name in _FORWARDED:
            if hasattr(target, name):
                setattr(self, name, getattr(target, name))

    def getBackendName(self) -> str:
        return self.target.name

    @property
    def supports_coalescing(self) -> bool:
        return self.target.supports_coalescing

    @property
    def supports_splitting(self) -> bool:
        return self.target.supports_splitting

    @property
    def options(self) -> Any:
        return Backend.Options(self.target.name, self.target.timeout)

    def split(self, store: Any, ranks: list[int], options: Any) -> Any:
        return self.target.split(store, ranks, options.group_name, options._timeout)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Ranks outside a new group have no part in making it."""

    def _set_sequence_number_for_group(self) -> None:
        """Sequence numbers start at zero on every rank."""
