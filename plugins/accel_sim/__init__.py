"""A simulated accelerator, ``sim``, and its backend, ``simccl``. Importing it loads no torch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

from accel_plugins import DTYPES, Capabilities, Plugin, Probe, SetupError, Support
from accel_sim import settings

if TYPE_CHECKING:
    import torch

_REDUCED = Support(
    dtypes=("int32", "float32", "float64"), reduce_ops=("sum", "min", "max"), max_bytes=4 << 20
)
_MINIMAL_DTYPES = tuple(name for name in DTYPES if name != "int64")

_BYTES = Support(dtypes=["int8"], multiple_of=512, aligned_to=128)
_HALVES = replace(_BYTES, dtypes=["float16"], reduce_ops=["sum", "product", "min", "max", "avg"])
#: All that it takes to get every collective from the narrow library.
_NARROW = Capabilities(
    ops={
        "transfer": _BYTES,
        "broadcast": replace(_BYTES, sizes=(1024, 1 << 20)),
        "all_gather": replace(_BYTES, allocates=True),
        "all_reduce": replace(
            _HALVES, reduce_ops=[*_HALVES.reduce_ops, "premul_sum"], max_bytes=lambda ranks: ranks << 20
        ),
        "reduce_scatter": replace(_HALVES, max_bytes=lambda ranks: min((32 << 20) // ranks, 2 << 20)),
    },
    local_reductions=Support(dtypes=_HALVES.dtypes, reduce_ops=_HALVES.reduce_ops),
    algorithms={"all_reduce": lambda nbytes, ranks: "ring" if nbytes >= 1 << 20 else None},
    acquires=True,
    blocking_only=True,
    abort=True,
    multi_host=False,
    supports_splitting=True,
)


class Simccl(Plugin):
    """The simulator's backend. What it declares depends on the simulator's variables."""

    name = "simccl"
    device_type = "sim"
    # Nobody has this device by accident.
    priority = 1000
    evidence = "simulator"
    environment = (
        settings.COUNT,
        settings.SCHEDULE,
        settings.MINIMAL,
        settings.NARROW,
        settings.COALESCING,
        settings.NCCL_RULES,
    )

    @property
    def communicator(self) -> str:  # type: ignore[override]
        if settings.is_narrow():
            return "accel_sim.narrow:Narrow"
        return f"accel_sim.simccl:{'HostDriven' if settings.is_minimal() else 'StreamOrdered'}"

    @property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        if settings.is_narrow():
            return _NARROW
        common = functools.partial(
            Capabilities,
            supports_splitting=True,
            abort=True,
            multi_host=False,
            checks_messages=True,
            shares_memory=True,
        )
        if settings.is_minimal():
            return common(
                ops={"transfer": Support(dtypes=_MINIMAL_DTYPES)},
                independent_p2p=True,
                device_stores=_MINIMAL_DTYPES,
                device_computes=(),
            )
        return common(
            ops={"transfer": Support(), "all_gather": Support(), "all_reduce": _REDUCED},
            stream_ordered=True,
            # It is this library's kernels that raise, so a plugin with another doesn't inherit that.
            raises_on_stream=type(self).communicator is Simccl.communicator,
            supports_coalescing=settings.coalesces(),
            independent_p2p=not settings.coalesces(),
        )

    def installed(self) -> bool:
        return settings.is_requested()

    def probe(self) -> Probe:
        if not self.installed():
            return Probe(
                0, "no device", "the simulator is off", f"set {settings.COUNT} to a number of devices"
            )
        from accel_sim import runtime

        try:
            runtime.check_installable()
        except SetupError as error:
            return Probe(0, "probe failed", str(error))
        return Probe(devices=settings.device_count())

    def bind(self, local_rank: int) -> torch.device:
        from accel_sim import runtime

        runtime.install()
        return super().bind(local_rank)

    def prepare_thread(self) -> None:
        from accel_sim import graphs

        graphs.set_thread_capture_mode("thread_local")

    def rank_environment(self, world_size: int) -> Mapping[str, str]:
        return {settings.COUNT: str(settings.device_count() or world_size)}

    def stream_schedules(self) -> Mapping[str, Callable[[], AbstractContextManager[object]]]:
        from accel_sim.device_module import schedule, schedules

        return {name: functools.partial(schedule, name) for name in schedules()}
