"""Lets the profiler and completion hooks see when an SDK backend's calls end."""

from __future__ import annotations

import functools
from typing import Any

from torch.autograd import profiler
from torch.distributed import ProcessGroup

from accel_plugins.bridge.backend import engine_backend
from accel_plugins.bridge.patches.group_methods import Method, replace_method
from accel_plugins.engine.supervision import timeline


def add_ranges() -> None:
    disable = profiler._disable_profiler

    @functools.wraps(disable)
    def add_and_disable() -> Any:
        try:
            timeline.add_to_profile()
        finally:
            result = disable()
        return result

    profiler._disable_profiler = add_and_disable


def take_completion_hooks() -> None:
    def register(original: Method) -> Method:
        def method(self: ProcessGroup, hook: Any) -> None:
            backend = engine_backend(self)
            backend.set_completion_hook(hook) if backend else original(self, hook)

        return method

    def enable_timing(original: Method) -> Method:
        # Ours are always timed.
        return lambda self: None if engine_backend(self) else original(self)

    replace_method("_register_on_completion_hook", register)
    replace_method("_enable_collectives_timing", enable_timing)
