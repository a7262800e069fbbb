"""Writes a vendor's package from the templates."""

from __future__ import annotations

import importlib.util
import os
import re
from pathlib import Path

import jinja2

from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import API_VERSION
from accel_plugins.loading.registry import registry
from accel_plugins.loading.validation import NAME_PATTERN


def write_package(name: str, template: str, device_type: str) -> Path:
    """Write the package into the folder ``name``, and return the path of its backend.

    :raises SetupError: If the name is bad or taken, or the folder holds anything.
    """
    for kind, value, example in (("name", name, "myccl"), ("device type", device_type, "npu")):
        if not re.fullmatch(NAME_PATTERN, value) or value.endswith("_"):
            raise SetupError(
                f"{value!r} can't be a {kind}. Use lower-case letters, digits and inner '_', starting with "
                f"a letter, such as {example!r}."
            )
    folder, package = Path(name), f"accel_{name}"
    try:
        if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise SetupError(f"{folder} exists, and is not an empty folder. Move it, or choose another name.")
        _refuse_taken(name, package)
        for path, text in _render(name, package, template, device_type).items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with open(folder / path, "x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise SetupError(f"could not write {folder}: {error}.") from error
    return folder / "src" / package / "backend.py"


def _refuse_taken(name: str, package: str) -> None:
    from accel_plugins.bridge.registration import is_taken

    if registry.named(name) or is_taken(name):
        raise SetupError(
            f"torch or an installed plugin already has a backend called {name!r}. Choose another."
        )
    if importlib.util.find_spec(package):
        raise SetupError(f"its package would replace the installed {package}. Choose another name.")


def _render(name: str, package: str, template: str, device_type: str) -> dict[Path, str]:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    values = {
        "name": name,
        "title": name.title().replace("_", ""),
        "package": package,
        "distribution": package.replace("_", "-"),
        "template": template,
        "device": device_type,
        "api_version": API_VERSION,
    }
    files = {}
    for root in (_templates_folder() / "common", _templates_folder() / template):
        for source in filter(Path.is_file, root.rglob("*")):
            path = Path(*(package if part == "package" else part for part in source.relative_to(root).parts))
            text = source.read_text(encoding="utf-8")
            if source.suffix != ".jinja":
                files[path] = text
            # A file that is all inside one condition is left out when that doesn't hold.
            elif rendered := environment.from_string(text).render(values):
                files[path.with_suffix("")] = rendered
    return files


def _templates_folder() -> Path:
    in_wheel = Path(__file__).parents[1] / "templates"
    return in_wheel if in_wheel.is_dir() else Path(__file__).parents[2] / "templates"
