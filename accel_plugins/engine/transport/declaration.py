"""What a plugin's declaration means for one rank of one group."""

from __future__ import annotations

import math
from numbers import Integral

import torch

from accel_plugins.api.capabilities import ALGORITHMS, Support, each_support
from accel_plugins.api.communicator import implements
from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import Plugin
from accel_plugins.engine import switches
from accel_plugins.engine.call import dtype_name
from accel_plugins.engine.transport.fit import Fit
from accel_plugins.engine.transport.tensors import DeviceLimits
from accel_plugins.loading import validation
from accel_plugins.loading.registry import registry

_BYTES_ONLY = Support(dtypes=["uint8"])


class Declaration:
    """Says which calls a Communicator accepts on a group. It needs no Communicator, and no other rank."""

    def __init__(
        self, plugin: Plugin, rank: int, global_ranks: tuple[int, ...], world_size: int, device: torch.device
    ) -> None:
        self.plugin, self.capabilities = plugin, plugin.capabilities
        self.communicator_class = validation.communicator_class(plugin)
        self.rank, self.size, self.device = rank, len(global_ranks), device
        self.global_ranks, self.world_size = global_ranks, world_size
        self.limits = DeviceLimits(self.capabilities)
        #: Once a call has failed, no thread goes on with it.
        self.can_be_stopped = self.capabilities.abort or self.capabilities.stream_ordered
        setting = switches.check_setting()
        is_wanted = not self.capabilities.stream_ordered if setting is None else setting
        #: The ranks compare their calls before these run. Otherwise they may do so afterwards.
        self.compares_first = is_wanted or self.capabilities.always_check
        self.compares_later = setting is None and not self.compares_first
        for op in self.capabilities.ops:
            for support in self.supports(op):
                validation.check_sizes(plugin.name, op, support, self.size)

    def supports(self, op: str) -> list[Support]:
        """Return what is declared for ``op`` on this group."""
        if op == "transfer" and op not in self.capabilities.ops:
            return [_BYTES_ONLY] if implements(self.communicator_class, op) else []
        declared = self.capabilities.supports(op)
        return [
            each for each in declared if not each.groups or each.groups(self.global_ranks, self.world_size)
        ]

    def fallback(self) -> Declaration | None:
        """Return the backend that carries messages through the host, if this one has no ``transfer``."""
        if self.supports("transfer"):
            return None
        for other in registry.plugins():
            if (
                isinstance(other, Plugin)
                and other.any_device
                and other is not self.plugin
                and other.installed()
            ):
                return Declaration(other, self.rank, self.global_ranks, self.world_size, torch.device("cpu"))
        raise SetupError(
            f"backend {self.plugin.name!r} has no `transfer` for this group, and no installed plugin can "
            "carry its messages through the host. Write `transfer`, or reinstall accel-plugins."
        )

    def algorithm(self, op: str, nbytes: int | None) -> str | None:
        """Return the name of the algorithm that the plugin wants for a derived ``op``, if it has a wish."""
        wish = self.capabilities.algorithms.get(op)
        name = wish(nbytes or 0, self.size) if callable(wish) else wish
        if name is not None and name not in ALGORITHMS[op]:
            raise ValueError(
                f"the plugin's algorithms[{op!r}] gives {name!r} for {nbytes} bytes and {self.size} rank(s). "
                f"It must give None or one of: {', '.join(ALGORITHMS[op])}"
            )
        return name

    def decides_by_size(self, op: str) -> bool:
        """Say whether the plugin has its own thresholds that the route of ``op`` may depend on."""
        has_sizes = any(support.sizes for each in self.capabilities.ops for support in self.supports(each))
        return has_sizes or callable(self.capabilities.algorithms.get(op))

    def reduces_locally(self, dtype: torch.dtype, reduce_op: str) -> bool:
        """Say whether the Communicator's ``reduce_into`` takes these."""
        return any(
            dtype_name(dtype) in support.dtypes and reduce_op in support.reduce_ops
            for support in each_support(self.capabilities.local_reductions)
        )

    def fit(
        self, op: str, dtype: torch.dtype, reduce_op: str | None = None, nbytes: int | None = None
    ) -> Fit | None:
        """Return how the vendor's ``op`` can take this dtype. Any declared one can carry what only moves.

        :param nbytes: The size of one rank's part. Without it, the answer holds for every size.
        """
        supports = [
            each
            for each in self.supports(op)
            if each.sizes is None or (nbytes is not None and nbytes in each.size_range(self.size))
        ]
        for support in supports:
            if dtype_name(dtype) in support.dtypes and (reduce_op is None or reduce_op in support.reduce_ops):
                return self._fit(support, dtype, dtype)
        carriers = [
            (support, carrier)
            for support in (supports if reduce_op is None else ())
            for name in support.dtypes
            if name != "bool" and (carrier := getattr(torch, name, None)) and self.limits.stores(carrier)
        ]
        if not carriers:
            return None
        support, carrier = min(carriers, key=lambda option: _unfitness_to_carry(option[1]))
        return self._fit(support, dtype, carrier)

    def _fit(self, support: Support, dtype: torch.dtype, carrier: torch.dtype) -> Fit:
        unit = dtype.itemsize if carrier is dtype else 1
        alignment = math.lcm(support.multiple_of, carrier.itemsize)
        limit = support.byte_limit(self.size)
        if limit is not None and not (isinstance(limit, Integral) and limit >= alignment):
            raise ValueError(
                f"the plugin's max_bytes is {limit!r} for {self.size} rank(s). It must be an integer, and "
                f"hold one aligned piece ({alignment} bytes)"
            )
        longest = None if limit is None else limit // alignment * alignment // unit
        needs_host = not self.limits.stores(dtype)
        return Fit(
            dtype, carrier, alignment // unit, longest, needs_host, support.aligned_to, support.allocates
        )


def _unfitness_to_carry(dtype: torch.dtype) -> tuple[bool, int, str]:
    """Integers come first, since a device may rewrite a float's NaN."""
    return dtype.is_floating_point or dtype.is_complex, dtype.itemsize, str(dtype)
