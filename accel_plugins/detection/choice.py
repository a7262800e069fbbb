"""Chooses a backend and a device, and keeps the reason for every no."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import BasePlugin, Probe
from accel_plugins.bridge import registration
from accel_plugins.detection.candidates import Staged, all_candidates, candidates_named
from accel_plugins.detection.probing import explain, probe_here, probe_isolated
from accel_plugins.loading.registry import BLOCK_VARIABLE, registry

BACKEND_VARIABLE = "ACCEL_PLUGINS_BACKEND"
DEVICE_VARIABLE = "ACCEL_PLUGINS_DEVICE"


@dataclass(frozen=True, kw_only=True)
class Detection:
    """The backend and the device for this host.

    :param device_count: How many devices are usable. The CPU counts as one.
    :param passed_over: For each other pair of a backend and a device type, why it was not chosen.
    :param warnings: What a user should hear about this choice, such as a probe that failed on the way.
    """

    backend: str
    device_type: str
    device_count: int
    passed_over: Mapping[tuple[str, str], str]
    warnings: tuple[str, ...]


def detect(
    backend: str | None = None, device: str | torch.device | None = None, *, isolated: bool = False
) -> Detection:
    """Find the accelerator that is present, and its backend. No device is acquired.

    :param backend: Insist on this backend. Default: ``ACCEL_PLUGINS_BACKEND``.
    :param device: Insist on this type of device. Default: ``ACCEL_PLUGINS_DEVICE``.
    :param isolated: Probe in forked processes, so that no vendor library can enter, hang or kill this one.
    :raises SetupError: If what was asked for is not usable here.
    """
    return choose(backend, device, probe_isolated if isolated else probe_here)[1]


def probe_backend(backend: str, device: str | torch.device | None = None) -> Probe:
    """Say whether any backend is usable here. The answer is true or false, and a no has its reason.

    The backend need not have a plugin, and may be a list such as ``"cpu:gloo,cuda:nccl"``.
    """
    if ":" in backend:
        probes = [probe_backend(name, served) for served, name in split_backend_list(backend).items()]
        return next((probe for probe in probes if not probe), probes[-1])
    name, device_type = backend.lower(), _device_type(device)
    refusals = []
    for plugin in candidates_named(name, device_type):
        if probe := probe_here(plugin):
            return probe
        refusals.append(probe)
    refusals.sort(key=lambda probe: probe.problem == "package missing")
    return refusals[0] if refusals else _no_such_backend(name, device_type)


def default_backend(device: str | torch.device) -> str:
    """Return the name of a device's preferred backend, whether or not that device is present.

    :raises SetupError: If neither torch nor a plugin knows the device.
    """
    for plugin in all_candidates(_known_device_type(device)):
        return plugin.name
    raise SetupError(f"no backend serves the device {device!r}. Install its plugin.")


def choose(
    backend: str | None, device: str | torch.device | None, probe: Callable[[BasePlugin], Probe]
) -> tuple[BasePlugin, Detection]:
    """Probe the candidates in order until one is usable, so that no other vendor's library is loaded."""
    name = (backend or os.environ.get(BACKEND_VARIABLE, "")).strip().lower()
    if not device and ":" in os.environ.get(DEVICE_VARIABLE, ""):
        raise SetupError(f"{DEVICE_VARIABLE} takes a type such as 'cuda'. Give the index in LOCAL_RANK.")
    device_type = _device_type(device or os.environ.get(DEVICE_VARIABLE))
    backend_source = f" (from {BACKEND_VARIABLE})" if name and not backend else ""
    device_source = f" (from {DEVICE_VARIABLE})" if device_type and not device else ""
    if ":" in name:
        device_type, name = _main_backend(split_backend_list(name), device_type, device_source)
    if name:
        candidates = candidates_named(name, device_type)
    else:
        candidates = all_candidates(_known_device_type(device_type) if device_type else None)

    refusals: dict[BasePlugin, Probe] = {}
    for plugin in candidates:
        if found := probe(plugin):
            return plugin, _detection(plugin, found, refusals, backend_asked=bool(name))
        refusals[plugin] = found

    reasons = [_refusal(plugin, probe) for plugin, probe in refusals.items()]
    if name and not reasons:
        reasons = [explain(_no_such_backend(name, device_type))]
    wishes = [
        f"{kind} {value!r}{source}"
        for kind, value, source in (("backend", name, backend_source), ("device", device_type, device_source))
        if value
    ]
    headline = f"{' on '.join(wishes)} can't be used here." if wishes else "no backend can be used here."
    raise SetupError("\n  ".join([headline, *reasons]))


def split_backend_list(backends: str) -> dict[str, str]:
    """Turn ``"cpu:gloo,cuda:nccl"`` into the backend of each device type."""
    pairs = [[word.strip() for word in item.lower().split(":")] for item in backends.split(",")]
    if any(len(pair) != 2 or not all(pair) for pair in pairs) or len(dict(pairs)) != len(pairs):
        raise SetupError(f"{backends!r} is no list of backends. Name each device once: 'cpu:gloo,cuda:nccl'.")
    return dict(pairs)


def _main_backend(backends: dict[str, str], device_type: str | None, source: str) -> tuple[str, str]:
    device_type = device_type or min(backends, key=lambda device: device == "cpu")
    if device_type not in backends:
        raise SetupError(
            f"the list of backends has none for {device_type}{source}. Add '{device_type}:NAME' to it."
        )
    return device_type, backends[device_type]


def _detection(
    chosen: BasePlugin, found: Probe, refusals: dict[BasePlugin, Probe], backend_asked: bool
) -> Detection:
    passed_over = {
        (plugin.name, plugin.device_type): _outranked(plugin, chosen, backend_asked)
        for plugin in registry.plugins()
        if plugin is not chosen
    }
    passed_over.update({(plugin.name, plugin.device_type): explain(no) for plugin, no in refusals.items()})
    for broken in registry.broken():
        passed_over[broken.name, broken.device_type or "unknown"] = broken.problem

    warnings = [_refusal(plugin, no) for plugin, no in refusals.items() if no.problem == "probe failed"]
    if isinstance(chosen, Staged) and not backend_asked:
        own = [
            _refusal(plugin, no)
            for plugin, no in refusals.items()
            if plugin.device_type == chosen.device_type
        ]
        fallback = (
            f"{chosen.device_type} has no usable backend of its own, so {chosen.name!r} will copy every "
            "tensor through the host, which is slow."
        )
        warnings.append(" ".join([fallback, *own]))
    return Detection(
        backend=chosen.name,
        device_type=chosen.device_type,
        device_count=found.devices,
        passed_over=passed_over,
        warnings=tuple(warnings),
    )


def _outranked(plugin: BasePlugin, chosen: BasePlugin, backend_asked: bool) -> str:
    if backend_asked:
        return f"{chosen.name} on {chosen.device_type} was asked for."
    if plugin.device_type == chosen.device_type:
        return f"{chosen.name} comes first on {chosen.device_type}; name this backend to use it."
    return f"{chosen.device_type} comes first; name this device to use it."


def _refusal(plugin: BasePlugin, probe: Probe) -> str:
    return f"{plugin.name} on {plugin.device_type}: {explain(probe)}"


def _no_such_backend(name: str, device_type: str | None) -> Probe:
    for broken in registry.broken():
        if broken.name == name:
            return Probe(0, "probe failed", f"its plugin is broken: {broken.problem}")
    if registry.is_blocked(name):
        return Probe(0, "package missing", "its plugin is blocked", f"take it out of {BLOCK_VARIABLE}")
    served = [plugin.device_type for plugin in registry.named(name)] or registration.torch_devices(name)
    if served:
        reason = f"{name} serves {' and '.join(served)}, not {device_type}"
        return Probe(0, "no device", reason, "choose another backend or device")
    known = ", ".join(sorted({plugin.name for plugin in registry.plugins()}))
    reason = f"neither torch nor a plugin provides the backend {name!r}"
    return Probe(0, "package missing", reason, f"install or import its package, or choose from: {known}")


def _device_type(device: str | torch.device | None) -> str | None:
    # Not through torch.device, which refuses a type until its vendor's package is imported.
    return str(device or "").strip().lower().partition(":")[0] or None


def _known_device_type(device: str | torch.device) -> str:
    device_type = _device_type(device) or ""
    known = sorted({plugin.device_type for plugin in registry.plugins()})
    if device_type not in known:
        try:
            torch.device(device_type)
        except RuntimeError:
            raise SetupError(
                f"neither torch nor a plugin knows the device {device_type!r}. Install or import its "
                f"package, or choose from: {', '.join(known)}."
            ) from None
    return device_type
