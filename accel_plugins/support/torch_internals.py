"""The private names of torch that the SDK can do without, and what is lost when a release lacks one."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_HAS_CALLBACKS = "_ZN2at12hasCallbacksEv"
#: They add an event with given times, return a thread's profiler, and give that to another thread.
RANGES = (
    "_ZN5torch8autograd8profiler40reportBackendEventToActiveKinetoProfilerElllN2at11RecordScopeE"
    "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESB_",
    "_ZN3c1020ThreadLocalDebugInfo7currentEv",
    "_ZN3c1020ThreadLocalDebugInfo22_forceCurrentDebugInfoESt10shared_ptrIS0_E",
)
RESIZABLE_FLAG = "StorageImpl::resizable_"
_FRAMES = "_C._dynamo.eval_frame"
#: Every release's ``StorageImpl`` is at least this long.
_STORAGE_BYTES = 64
_OPTIONAL = {
    _HAS_CALLBACKS: "Execution Traces lack the SDK's records unless the profiler runs too",
    **dict.fromkeys(RANGES, "a profile shows only the launch of an asynchronous call"),
    **dict.fromkeys(
        [f"{_FRAMES}._FrameExecStrategy", f"{_FRAMES}._FrameAction", f"{_FRAMES}.set_code_exec_strategy"],
        "after a graph break, torch.compile traces the SDK's own code",
    ),
    **dict.fromkeys(
        ["_C._current_graph_task_id", "autograd.Variable._execution_engine.queue_callback"],
        "Ctrl-C is not seen while DDP waits for its gradients",
    ),
    **dict.fromkeys(
        [RESIZABLE_FLAG, "UntypedStorage._swap_data_ptr_"],
        "resizing a storage waits for the operations that use it, and `Tensor.resize_` is not guarded",
    ),
    "_C._distributed_c10d._allow_inflight_collective_as_graph_input": "torch's registry may keep Works",
    "_C._distributed_c10d._create_work_from_future": "blocking calls take a little longer",
}


def find(name: str) -> Any:
    """Return the listed attribute of ``torch``, or ``None`` if this release lacks it."""
    assert name in _OPTIONAL, f"list {name} with what depends on it"
    if name.startswith("_ZN"):
        return _cpp_function(name)
    if name == RESIZABLE_FLAG:
        return _resizable_flag()
    found: Any = torch
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def missing() -> list[str]:
    """Return a sentence for each name that this release lacks."""
    return [f"this torch has no {name}, so {loss}." for name, loss in _OPTIONAL.items() if find(name) is None]


def observer_check() -> Any:
    """Return a quick function that says whether a profiler or an Execution Trace observer is running."""
    return find(_HAS_CALLBACKS) or torch.autograd._profiler_enabled


def group_description(name: str) -> str:
    try:
        return torch._C._distributed_c10d._resolve_process_group(name).group_desc  # type: ignore[arg-type]
    except RuntimeError:  # it is in none of torch's tables
        return ""


def hide_from_dynamo(*functions: Any) -> None:
    """After a graph break, ``torch.compile`` would compile these functions and all that they call."""
    strategy, action, apply = (find(name) for name in _OPTIONAL if name.startswith(_FRAMES))
    for function in functions if strategy and action and apply else ():
        if code := getattr(function, "__code__", None):
            apply(code, strategy(action.SKIP, action.SKIP))


def _resizable_flag() -> Callable[[Any], ctypes.c_bool] | None:
    """Return a function that finds a storage's flag. ``numpy()`` clears it, and nothing in Python sets it."""
    tensor = torch.empty(1, device="cpu")
    address = tensor.untyped_storage()._cdata
    before = ctypes.string_at(address, _STORAGE_BYTES)
    tensor.numpy()
    after = ctypes.string_at(address, _STORAGE_BYTES)
    changes = [(offset, *pair) for offset, pair in enumerate(zip(before, after, strict=True))]
    match [change for change in changes if change[1] != change[2]]:
        case [(offset, 1, 0)]:
            return lambda storage: ctypes.c_bool.from_address(storage._cdata + offset)
    return None


def _cpp_function(symbol: str) -> Any:
    try:
        function = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))[symbol]
    except (OSError, AttributeError):
        return None
    function.restype = ctypes.c_bool
    return function
