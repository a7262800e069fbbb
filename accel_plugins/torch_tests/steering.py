"""Makes the processes of a test use the target, and notes whether they really did."""

# mypy: disable-error-code="method-assign, assignment"
from __future__ import annotations

import functools
import inspect
import multiprocessing.context
import os
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from accel_plugins.api.plugin import NativePlugin
from accel_plugins.launch import Target
from accel_plugins.launch.target import backend_plugin, bind, import_modules
from accel_plugins.torch_tests.gates import open_gates

#: They touch no device, and take seconds to import.
_PRELOAD = [
    "torch._dynamo",
    "torch._inductor.utils",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    __name__,
]
#: Stand-ins that a test wants for their own sake.
_KEPT = ("fake", "threaded")


@dataclass(frozen=True)
class Steering:
    """The same in a test's own process and in each that it starts.

    :param evidence: Is made when the target's backend is given a tensor of its device, in a group of several.
    """

    target: Target
    evidence: Path

    def install(self) -> None:
        import_modules(self.target.imports)
        open_gates(self.target)
        dist.init_process_group = dist.distributed_c10d.init_process_group = self._redirected(
            dist.init_process_group
        )
        dist.device_mesh.init_process_group = dist.init_process_group  # type: ignore[attr-defined]
        # Unpickling calls `_start` first, and only then imports the test's module.
        BaseProcess.__reduce__ = lambda process: (
            _start,
            (self, dict(os.environ), type(process)),
            vars(process),
        )
        multiprocessing.set_forkserver_preload(_PRELOAD)
        multiprocessing.context.SpawnProcess._Popen = staticmethod(
            multiprocessing.context.ForkServerProcess._Popen
        )

    def _redirected(self, original: Any) -> Any:
        target = self.target

        @functools.wraps(original)
        def init_process_group(*arguments: Any, **keywords: Any) -> None:
            given = inspect.signature(original).bind(*arguments, **keywords).arguments
            if (wanted := given.get("backend")) in _KEPT:
                return original(**given)
            rank = given.get("rank", -1)
            rank = rank if rank >= 0 else int(os.environ.get("LOCAL_RANK", 0))
            os.environ.update(target.environment_of(rank))
            plugin = backend_plugin(target.backend, target.device_type)
            device = bind(target.device_type, rank % target.devices, plugin)
            if isinstance(plugin, NativePlugin):
                from accel_plugins.bridge.registration import load_native

                load_native(plugin)
            # A test that asks for gloo, or for nothing, may use the CPU too.
            has_cpu = (
                device.type != "cpu"
                and "gloo" in (wanted or "gloo")
                and not getattr(plugin, "any_device", False)
            )
            given["backend"] = f"cpu:gloo,{device.type}:{target.backend}" if has_cpu else target.backend
            if given.get("device_id") is not None:
                given["device_id"] = device if device.type != "cpu" else None
            original(**given)
            return _watch(self, dist.get_world_size() > 1)

        return init_process_group


def _start(steering: Steering, environment: dict[str, str], kind: type[BaseProcess]) -> BaseProcess:
    os.environ.update(environment)
    steering.install()
    return kind.__new__(kind)


_libraries: list[torch.library.Library] = []


def _watch(steering: Steering, has_peers: bool) -> None:
    """Every backend's calls pass the dispatcher, those of DDP's C++ and functional collectives too."""
    if _libraries or not has_peers:
        return
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def watch(operator: Any, keys: Any, *arguments: Any, **keywords: Any) -> Any:
        result = operator.redispatch(keys & below, *arguments, **keywords)
        leaves = tree_leaves(arguments)
        group = dist.ProcessGroup.unbox(next(each for each in leaves if isinstance(each, torch.ScriptObject)))
        devices = {each.device.type for each in leaves if isinstance(each, torch.Tensor) and each.numel()}
        target = steering.target
        if (
            devices == {target.device_type}
            and group.size() > 1
            and _backend_of(group, target) == target.backend
        ):
            steering.evidence.touch()
        return result

    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, short = name.partition("::")
        schema = (
            str(getattr(torch.ops.c10d, short).default._schema)
            if namespace == "c10d" and "." not in short
            else ""
        )
        if "ProcessGroup" in schema and "barrier" not in short:
            kernel = functools.partial(watch, getattr(torch.ops.c10d, short).default)
            library.impl(short, kernel, "BackendSelect", with_keyset=True)


def _backend_of(group: dist.ProcessGroup, target: Target) -> str | None:
    try:
        config = dist.BackendConfig(dist.Backend(dist.get_backend(group)))
    except ValueError:  # it is in none of torch's tables
        return None
    return config.get_device_backend_map().get(target.device_type)
