"""Every change that the SDK makes to torch. Each is made when it is first needed.

tests/bridge/test_patches.py shows each fault on an unpatched torch, and fails once a release has mended it.
"""

from __future__ import annotations

import functools
import pkgutil
import threading
from typing import NamedTuple

import torch

from accel_plugins.api.errors import SetupError
from accel_plugins.bridge.release import bridge_name


class Patch(NamedTuple):
    """A fault of torch's, and where it is.

    :param bridge: The bridge whose releases have the fault, or ``None`` for all.
    :param mended_in: The first release that is known not to have it.
    """

    bridge: str | None
    fault: str
    mended_in: str | None = None

    @property
    def is_needed(self) -> bool:
        return self.bridge in (None, bridge_name()) and not (
            self.mended_in and torch.__version__ >= self.mended_in
        )


#: By the module and the function that make them.
PATCHES = {
    "works:see_through_holders": Patch(
        "Python",
        "A Python backend's Work comes back in a holder that forwards few methods, and hides its future.",
    ),
    "group_methods:forward_gather_single": Patch(
        "Python", "gather_single doesn't reach a Python backend.", "2.16"
    ),
    "group_methods:guard_split_group": Patch(
        "Python",
        "split_group copies a Python backend's options, and before 2.16 crashes on a rank that is left out.",
    ),
    "names:name_our_backends": Patch(
        None,
        'A group calls every backend from outside torch "custom", for which TorchRec skips its all_to_all.',
    ),
    "names:place_tensors_without_shards": Patch(
        None, "A ShardedTensor with no local shard takes every backend but gloo for CUDA's."
    ),
    "lazy_bits:pass_to_engine": Patch(
        None,
        "An output with the lazy conjugate or negative bit is replaced by a copy, so its result is lost.",
    ),
    "fused_operators:add_kernels": Patch(
        None, "symm_mem's fused operators, which async tensor parallel calls, run only on CUDA and XPU."
    ),
    "coalescing:keep_to_their_threads": Patch(
        None, "While one thread is in a batch, another's all_reduce on that group returns without running."
    ),
    "default_backend:hide_our_names": Patch(
        "C++", 'Once any backend is registered, a group such as "cpu:gloo" gets no default backend.'
    ),
    "default_backend:set_for_vendors": Patch(
        None,
        "Up to 2.13, and beside torch-npu, a backend that was detected or listed isn't its group's default.",
    ),
    "bound_device:keep_from_other_backends": Patch(
        None,
        "In a world with a device_id, new_group fails for a backend that lacks that device, such as gloo.",
    ),
    "standalone:answer_for_groups": Patch(
        None, "The functions that look up a group's ranks or backend know only the groups that torch made."
    ),
    "shrinking:keep_devices_and_ranks": Patch(
        None, "A shrunk group has one device, calls its backend gloo, and maps its ranks wrongly."
    ),
    "reconfiguring:let_rank_and_size_change": Patch(
        "Python",
        "A Python backend can't change its rank or size, and no reconfigure changes a group's ranks.",
    ),
    "timeouts:reach_our_backends": Patch("C++", "_set_pg_timeout skips every backend but gloo and NCCL."),
    "replacement:redirect_requests": Patch(
        None, "A program that names a backend can't be given another. Made only under ACCEL_PLUGINS_REPLACE."
    ),
    "replacement:allow_monitored_barrier": Patch(
        "C++", "monitored_barrier refuses every backend but gloo by its name, so also gloo's replacement."
    ),
    "device_module:supply_streams": Patch(
        None, "FSDP and distributed checkpoint fail on a device whose module has no streams or events."
    ),
    "profiling:add_ranges": Patch(
        None, "A range that another thread ends after the profiler has stopped is written to freed memory."
    ),
    "profiling:take_completion_hooks": Patch(
        None, "A completion hook takes an object that only C++ can make, so no Python backend can call it."
    ),
    "symmetric_memory:register_on_first_use": Patch(
        None, "Symmetric memory has no way to load a device's allocator when it is first needed."
    ),
    "symmetric_memory:add_reductions": Patch(
        None, "Symmetric memory's all_reduces have kernels only for CUDA."
    ),
    "recorder:add_to_dumps": Patch(
        None, "The flight recorder's dumps hold only the groups of torch's own backends."
    ),
}
_lock = threading.RLock()


def apply(name: str) -> None:
    """Make a patch, once, if this release has its fault."""
    with _lock:  # ranks may be threads
        _apply_once(name)


@functools.cache
def _apply_once(name: str) -> None:
    if PATCHES[name].is_needed:
        try:
            pkgutil.resolve_name(f"{__name__}.{name}")()
        except (AttributeError, KeyError) as error:
            raise SetupError(
                f"torch {torch.__version__} has changed what accel-plugins needs to repair this fault of it: "
                f"{PATCHES[name].fault} ({error!r}) Upgrade accel-plugins."
            ) from error
