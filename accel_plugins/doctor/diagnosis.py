"""Gathers what ``doctor`` reports. All of it runs in other processes: even ``import torch`` may fail."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import platform
from collections.abc import Sequence
from typing import Any

from packaging.version import Version

from accel_plugins.api.errors import PluginError, SetupError
from accel_plugins.api.plugin import BasePlugin, Plugin, Probe
from accel_plugins.detection.probing import CallFailed, IsolatedCall, failed_probe, probe_here, probe_isolated
from accel_plugins.doctor.device import find_gaps
from accel_plugins.launch.target import import_modules
from accel_plugins.loading import compiler
from accel_plugins.loading.registry import blocked_names, registry
from accel_plugins.loading.validation import communicator_class

#: The oldest and the newest torch release that the tests have run on.
TESTED_TORCH = ("2.8", "2.16")
_IMPORT_SECONDS = 120

Report = dict[str, Any]


def diagnose(backend: str | None, device: str | None, imports: Sequence[str], timeout: float) -> Report:
    """Return the report as JSON data. ``timeout`` is each probe's.

    :raises SetupError: If torch, or a module in ``imports``, can't be imported.
    """

    def survey(autoload: bool) -> Report | SetupError:
        if not autoload:
            os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        try:
            return _survey(backend, device, imports, timeout)
        except SetupError as error:
            return error

    import_error = None
    for autoload in (True, False):
        try:
            report = IsolatedCall(functools.partial(survey, autoload), 7 * timeout + _IMPORT_SECONDS).result()
        except CallFailed as failure:
            import_error = import_error or f"importing torch and its plugins {failure}"
            continue
        if isinstance(report, SetupError):
            raise report
        report["torch"]["import_error"] = import_error
        return report
    raise SetupError(f"{import_error}. Repair or uninstall the package that does so.")


def untested_note(torch_version: str) -> str | None:
    """Say so if this release lies outside the tested ones."""
    oldest, newest = TESTED_TORCH
    release = Version(torch_version).release[:2]
    if release > Version(newest).release:
        return (
            f"torch {torch_version} is newer than any tested release ({oldest} to {newest}). It is used "
            "anyway; run `accel-plugins test` to check it."
        )
    if release < Version(oldest).release:
        return f"torch {torch_version} is older than any tested release ({oldest} to {newest}). Upgrade it."
    return None


def _survey(backend: str | None, device: str | None, imports: Sequence[str], timeout: float) -> Report:
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        raise SetupError(f"torch {torch.__version__} has no torch.distributed. Install a build that has.")
    from accel_plugins.autoload import register_backends
    from accel_plugins.bridge.release import bridge_name
    from accel_plugins.support import torch_internals

    compiler.compiled_path_setting()  # refuses a wrong value
    register_backends()
    import_modules(imports)
    plugins = sorted(registry.plugins(), key=lambda plugin: (plugin.device_type, plugin.name))
    calls = {plugin: IsolatedCall(functools.partial(_examine, plugin), timeout) for plugin in plugins}
    probes, entries = {}, []
    for plugin, call in calls.items():
        try:
            probes[plugin], details = call.result()
        except CallFailed as failure:
            probes[plugin], details = failed_probe(str(failure)), {"versions": {}, "flags": {}, "path": None}
        entries.append(_entry(plugin, probes[plugin]) | details)
    note, choice = untested_note(torch.__version__), _choice(backend, device, probes, timeout)
    is_on_device = choice["device_type"] not in (None, "cpu")
    return {
        "format": 1,
        "python": platform.python_version(),
        "torch": {
            "version": str(torch.__version__),
            "tested": note is None,
            "note": note,
            "lacks": torch_internals.missing(),
        },
        "bridge": bridge_name(),
        "plugins": entries,
        "default_backends": dict(sorted(dist.Backend.default_device_backend_map.items())),
        "choice": choice,
        "slow_calls": _slow_calls(choice, timeout),
        "gaps": find_gaps(choice["device_type"], imports, timeout) if is_on_device else [],
        "broken": [dataclasses.asdict(broken) for broken in registry.broken()],
        "blocked": {
            name: any(name in (entry, entry.partition(".")[0]) for entry in registry.blocked)
            for name in blocked_names()
        },
        "replaced": _replaced(probes, timeout),
    }


def _examine(plugin: BasePlugin) -> tuple[Probe, Report]:
    probe = probe_here(plugin)
    details: Report = {"versions": {}, "flags": {}, "path": None}
    try:
        details["flags"] = {
            name: value for name, value in vars(plugin.capabilities).items() if isinstance(value, bool)
        }
        if probe and isinstance(plugin, Plugin):
            communicator_class(plugin)
            details["path"] = _path(plugin)
    except Exception as error:
        problem = error.problem if isinstance(error, PluginError) else f"`capabilities` raised {error!r}"
        probe = Probe(0, "probe failed", problem)
    try:
        details["versions"] = {name: str(version) for name, version in plugin.versions().items()}
    except Exception as error:
        details["versions"] = {"unknown": f"`versions` raised {error!r}"}
    return probe, details


def _entry(plugin: BasePlugin, probe: Probe) -> Report:
    return {
        "name": plugin.name,
        "device_type": plugin.device_type,
        "kind": "sdk" if isinstance(plugin, Plugin) else "native",
        "class": f"{type(plugin).__module__}:{type(plugin).__qualname__}",
        "priority": plugin.priority,
        "evidence": plugin.evidence,
        "environment": {name: os.environ[name] for name in plugin.environment if name in os.environ},
        **dataclasses.asdict(probe),
    }


def _path(plugin: Plugin) -> Report:
    """Say whether a backend's planned calls run in C++ or in Python, and why."""
    import torch

    builds, setting = compiler.builds_for(plugin), compiler.compiled_path_setting()
    if not builds:
        return {"compiled": False, "reason": "its Communicator's calls need Python"}
    if plugin.device_type != "cpu" and not hasattr(torch.Stream, "is_capturing"):
        return {"compiled": False, "reason": "on a device the compiled path needs torch 2.12 or later"}
    if setting is False:
        return {"compiled": False, "reason": f"{compiler.VARIABLE} forbids the compiled path"}
    if all(each.is_built() for each in builds):
        return {"compiled": True, "reason": f"built in {builds[-1].make().parent}"}
    if setting:
        return {"compiled": True, "reason": "to be built on first use"}
    return {
        "compiled": False,
        "reason": "`accel-plugins build` compiles the faster path, as a first job does with a C++ compiler",
    }


def _slow_calls(choice: Report, timeout: float) -> list[Report]:
    from accel_plugins.doctor.slow_calls import slow_calls

    with contextlib.suppress(SetupError, CallFailed):  # the rest of the report says what is wrong
        plugin = registry.find(choice["backend"] or "", choice["device_type"])
        if isinstance(plugin, Plugin):
            return IsolatedCall(
                functools.partial(slow_calls, plugin, choice["device_type"]), timeout
            ).result()
    return []


def _replaced(probes: dict[BasePlugin, Probe], timeout: float) -> Report:
    from accel_plugins.bridge.replacement import replacements

    try:
        table = replacements()
    except SetupError as error:
        return {"backends": {}, "unusable": [], "error": str(error)}
    errors = (_choice(name, None, probes, timeout)["error"] for name in dict.fromkeys(table.values()))
    return {"backends": table, "unusable": list(filter(None, errors)), "error": None}


def _choice(
    backend: str | None, device: str | None, probes: dict[BasePlugin, Probe], timeout: float
) -> Report:
    from accel_plugins.bridge.backend import require_bridge
    from accel_plugins.detection.choice import choose

    def probe(plugin: BasePlugin) -> Probe:
        return probes[plugin] if plugin in probes else probe_isolated(plugin, timeout)

    try:
        _, detection = choose(backend, device, probe)
        if any(isinstance(each, Plugin) for each in registry.named(detection.backend)):
            require_bridge()
    except SetupError as error:
        return {"backend": None, "device_type": None, "passed_over": [], "warnings": [], "error": str(error)}
    passed_over = [
        {"name": name, "device_type": device_type, "reason": reason}
        for (name, device_type), reason in detection.passed_over.items()
    ]
    return {**vars(detection), "passed_over": passed_over, "error": None}
