"""What torch knows about a call and doesn't pass to the backend, read from its frames."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Class = TypeVar("Class", bound=type)
_NEARBY = 10


def locals_of(function_name: str, depth: int | None = _NEARBY) -> dict[str, Any]:
    """Return the variables of the nearest caller with this name, or none."""
    frames = itertools.islice(_frames(), depth)
    return next((dict(frame.f_locals) for frame in frames if frame.f_code.co_name == function_name), {})


def is_ddp_in_backward() -> bool:
    """Say whether DDP's reducer, or a communication hook of it, is asking the bridge for a future."""
    if torch._C._current_graph_task_id() == -1:
        return False
    outside = (
        frame for frame in _frames() if not frame.f_globals.get("__name__", "").startswith(__package__)
    )
    hooks = list(itertools.takewhile(lambda frame: frame.f_code.co_name != "_engine_run_backward", outside))
    return not hooks or any(isinstance(value, dist.GradBucket) for value in hooks[-1].f_locals.values())


def hide_from_dynamo(*functions: Callable[..., Any]) -> None:
    """After a graph break, ``torch.compile`` would compile these functions and all that they call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)  # type: ignore[call-arg]
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


def hidden_from_dynamo(cls: Class) -> Class:
    hide_from_dynamo(*filter(inspect.isfunction, vars(cls).values()))
    return cls


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
