"""The bridge for torch 2.14 and later: a Python subclass of c10d's ``Backend``."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch._C._distributed_c10d import Backend

#: The target's methods that torch's C++ or its Python looks for under a name that ``Backend`` doesn't have.
_OTHER_NAMES = {
    **{
        name: name
        for name in ("start_coalescing", "end_coalescing", "_start_time_estimate", "_end_time_estimate")
    },
    "batch_isend_irecv": "batch_isend_irecv",
    "registerAbortHook": "register_abort_hook",
    "unregisterAbortHook": "unregister_abort_hook",
}

#: The target's versions of these take other arguments.
_ADAPTED = ("split", "merge", "reconfigure")


class PythonBackend(Backend):
    """Forwards to a target. torch itself refuses any method that the target lacks, by name."""

    def __init__(self, target: Any) -> None:
        if plan_cache := getattr(target, "plan_cache", None):
            target.groups[0].compiled.init_backend(self, plan_cache, target.rank, target.size)
        else:
            super().__init__(target.rank, target.size)
        self.target = target
        # torch finds overrides on the instance too, so its calls reach the target with no frame between.
        shared = {name: name for name in vars(Backend) if not name.startswith("__") and name not in _ADAPTED}
        for name, its_name in (shared | _OTHER_NAMES).items():
            if callable(method := getattr(target, its_name, None)):
                setattr(self, name, method)

    def getBackendName(self) -> str:
        return self.target.name

    @property
    def options(self) -> Any:
        return Backend.Options(self.target.name, self.target.timeout)

    @property
    def mem_allocator(self) -> NoReturn:
        raise RuntimeError(f"Backend {self.target.name} does not support getMemAllocator")

    def split(self, store: Any, ranks: list[int], options: Any) -> Any:
        return self.target.split(
            store, ranks, options.group_name, options._timeout, self.target.split_options
        )

    def merge(self, store: Any, options: Any, rank: int, size: int) -> Any:
        return self.target.merge(store, options.group_name, options._timeout, rank, size)

    def reconfigure(self, options: Any) -> Any:
        return self.target.reconfigure(options, self)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Ranks outside a new group have no part in making it."""

    def _set_sequence_number_for_group(self) -> None:
        """Sequence numbers start at zero on every rank."""

    def _add_ephemeral_timeout(self, timeout: Any) -> NoReturn:
        raise RuntimeError(
            f"Backend {self.target.name} does not support ephemeral timeouts. Use set_timeout."
        )


def _flag(name: str) -> property:
    return property(lambda backend: getattr(backend.target, name.lstrip("_"), False))


# Unless a subclass has its own, each of these properties calls itself for ever.
for _name, _member in vars(Backend).items():
    if isinstance(_member, property) and _name.lstrip("_").startswith("supports_"):
        setattr(PythonBackend, _name, _flag(_name))
