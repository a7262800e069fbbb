"""Which of a plugin's known faults the installed software has."""

from __future__ import annotations

import importlib.metadata
import platform
from collections.abc import Iterable, Mapping

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from accel_plugins.api.capabilities import KnownFault
from accel_plugins.api.errors import PluginError, SetupError
from accel_plugins.api.plugin import BasePlugin
from accel_plugins.support.selection import select


def installed_versions(plugins: Iterable[BasePlugin]) -> dict[str, str]:
    import torch

    return {
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "accel-plugins": importlib.metadata.version("accel-plugins"),
        **{name: str(version) for each in plugins for name, version in each.versions().items()},
    }


def applies(fault: KnownFault, plugin: str, versions: Mapping[str, str]) -> bool:
    try:
        if not select(fault.cases, ()) and not fault.cases.strip():
            raise SetupError("`cases` is empty.")
        return all(
            SpecifierSet(wanted).contains(Version(versions[name]).base_version)
            for name, wanted in fault.versions.items()
        )
    except KeyError as error:
        problem = f"it names the version of {error}, but only these are known: {', '.join(versions)}."
    except (InvalidSpecifier, InvalidVersion, SetupError) as error:
        problem = str(error)
    raise PluginError(plugin, f"the known fault {fault.summary!r} can't be read: {problem}")
