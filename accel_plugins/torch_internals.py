"""The private names of torch that the SDK can do without, and what is lost when a release lacks one."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

import torch

_HAS_CALLBACKS = "_ZN2at12hasCallbacksEv"
_FRAMES = "_C._dynamo.eval_frame"
_OPTIONAL = {
    _HAS_CALLBACKS: "Execution Traces lack the SDK's records unless the profiler runs too",
    **dict.fromkeys(
        [f"{_FRAMES}._FrameExecStrategy", f"{_FRAMES}._FrameAction", f"{_FRAMES}.set_code_exec_strategy"],
        "after a graph break, torch.compile traces the SDK's own code",
    ),
    **dict.fromkeys(
        ["_C._current_graph_task_id", "autograd.Variable._execution_engine.queue_callback"],
        "Ctrl-C is not seen while DDP waits for its gradients",
    ),
    **dict.fromkeys(
        ["_C._construct_storage_from_data_pointer", "UntypedStorage._swap_data_ptr_"],
        "resizing a storage waits for the operations that use it, and `Tensor.resize_` is not guarded",
    ),
    "_C._distributed_c10d._allow_inflight_collective_as_graph_input": "torch's registry may keep Works",
    "_C._distributed_c10d._create_work_from_future": "blocking calls take a little longer",
}


def find(name: str) -> Any:
    """Return the listed attribute of ``torch``, or ``None`` if this release lacks it."""
    assert name in _OPTIONAL, f"list {name} with what depends on it"
    if name == _HAS_CALLBACKS:
        return _has_callbacks()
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


def hide_from_dynamo(*functions: Any) -> None:
    """After a graph break, ``torch.compile`` would compile these functions and all that they call."""
    strategy, action, apply = (find(name) for name in _OPTIONAL if name.startswith(_FRAMES))
    for function in functions if strategy and action and apply else ():
        if code := getattr(function, "__code__", None):
            apply(code, strategy(action.SKIP, action.SKIP))


def _has_callbacks() -> Any:
    try:
        check = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))[_HAS_CALLBACKS]
    except (OSError, AttributeError):
        return None
    check.restype = ctypes.c_bool
    return check
