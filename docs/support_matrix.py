"""Prints docs/support-matrix.md from the declarations of the installed plugins."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from accel_plugins import DTYPES, Plugin
from accel_plugins.api.capabilities import OPERATIONS
from accel_plugins.api.plugin import BasePlugin
from accel_plugins.conformance.report.markdown import plain, table
from accel_plugins.loading.registry import registry

EVIDENCE = {
    "hardware": "run on real hardware",
    "cpu library": "run on a CPU library",
    "simulator": "run on the simulator",
    "source": "vendor's source only; **not run on hardware**",
}
FLAGS = {
    "Batches as one": "supports_coalescing",
    "Tags": "tags",
    "Any source": "any_source",
    "Splits groups": "supports_splitting",
    "Several hosts": "multi_host",
    "[Pool](one-sided.md)": "shares_memory",
}
INTRODUCTION = """\
# Support matrix

What each plugin declares, and what that was checked against. `python docs/support_matrix.py` prints this
page. For a measured matrix of your own machine, run `accel-plugins test --markdown FILE`."""
SPLITTING = """\
"Splits groups" is the backend's side only. torch's `split_group` needs an accelerator and a default group
that was made with a `device_id`, and before torch 2.13 it needs CUDA. On a host with no accelerator torch
refuses it on every backend, `shm` and `relay` included: use `new_group` there."""
ON_A_GPU = """\
On a host with one or more NVIDIA GPUs, `scripts/check-gpu` runs a sample of the suite on `nccl`, `pynccl`
and `relay`. To share a GPU, each rank tells NCCL that it is on another host. That has not been tried."""
SDK = """\
## Backends built with the SDK

Users get every operation, dtype, reduce op and layout. The engine derives what the backend lacks."""


def blocks() -> Iterator[str]:
    plugins = sorted(registry.plugins(), key=lambda plugin: (plugin.name, plugin.device_type))
    yield INTRODUCTION
    yield table(["Backend", "Device", "Kind", "Evidence", *FLAGS], map(overview, plugins))
    yield SPLITTING
    yield ON_A_GPU
    yield SDK
    built_with_sdk = [plugin for plugin in plugins if isinstance(plugin, Plugin)]
    yield table(["Backend", "Does itself"], ([f"`{each.name}`", own_work(each)] for each in built_with_sdk))
    for plugin in plugins:
        if plugin not in built_with_sdk:
            yield from native(plugin)


def overview(plugin: BasePlugin) -> list[str]:
    device = "any" if getattr(plugin, "any_device", False) else plugin.device_type
    kind = "SDK" if isinstance(plugin, Plugin) else "native"
    otherwise = {"multi_host": "as [islands](islands.md)"} if kind == "SDK" else {}
    flags = (
        "yes" if getattr(plugin.capabilities, flag) else otherwise.get(flag, "no") for flag in FLAGS.values()
    )
    return [f"`{plugin.name}`", device, kind, EVIDENCE[plugin.evidence], *flags]


def own_work(plugin: Plugin) -> str:
    if isinstance(type(plugin).capabilities, property):
        return "depends on the installed library or the settings"
    return ", ".join(op for op in OPERATIONS if op == "transfer" or plugin.capabilities.supports(op))


def native(plugin: BasePlugin) -> Iterator[str]:
    capabilities = plugin.capabilities
    rows: dict[tuple[str, str], list[str]] = {}
    for op in OPERATIONS:
        for support in capabilities.supports(op) if op != "barrier" else ():
            reduce_ops = ", ".join(support.reduce_ops) if "reduce" in op else ""
            rows.setdefault((dtype_names(support.dtypes), reduce_ops), []).append(
                op.replace("transfer", "send")
            )
    yield f"## `{plugin.name}` on {plugin.device_type}"
    yield table(["Operations", "Dtypes", "Reduce ops"], ([", ".join(ops), *key] for key, ops in rows.items()))
    if capabilities.refuses:
        yield f"Forms that it may refuse: {', '.join(capabilities.refuses)}."
    if capabilities.known_faults:
        yield table(
            ["Known fault", "Versions"],
            (
                [
                    plain(fault.summary) + f" ([report]({fault.link}))" * bool(fault.link),
                    ", ".join(f"`{name}{wanted}`" for name, wanted in fault.versions.items()),
                ]
                for fault in capabilities.known_faults
            ),
        )


def dtype_names(dtypes: Collection[str]) -> str:
    return "all" if set(DTYPES) <= set(dtypes) else ", ".join(name for name in DTYPES if name in dtypes)


if __name__ == "__main__":
    print("\n\n".join(blocks()))
