"""Writes a vendor's package from the templates."""

from __future__ import annotations

import ast
import importlib.util
import os
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2

from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import API_VERSION, NativePlugin
from accel_plugins.launch.target import import_modules
from accel_plugins.loading.registry import registry
from accel_plugins.loading.validation import NAME_PATTERN


def write_package(
    name: str,
    template: str,
    device_type: str | None = None,
    wraps: str | None = None,
    observed: Path | None = None,
    imports: Sequence[str] = (),
) -> Path:
    """Write the package into the folder ``name``, and return the path of its backend.

    :param observed: For ``wraps``, the file that ``accel-plugins test --capabilities`` wrote.
    :param imports: The modules that register that backend.
    :raises SetupError: If the name is bad or taken, or the folder holds anything.
    """
    if (template == "wrap") != bool(wraps) or ((observed or imports) and not wraps):
        raise SetupError(
            "--template wrap needs --wraps BACKEND. It, --capabilities and --import are for no other."
        )
    values: dict[str, object] = {"wraps": wraps, "imports": imports, "observed": _read_observed(observed)}
    device_type = (
        _device_to_wrap(wraps, device_type, imports, bool(observed)) if wraps else device_type or "cpu"
    )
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
        values["is_registered"] = _check_name(name, package, template)
        for path, text in _render(name, package, template, device_type, values).items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with open(folder / path, "x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise SetupError(f"could not write {folder}: {error}.") from error
    return folder / "src" / package / "backend.py"


def _check_name(name: str, package: str, template: str) -> bool:
    """Return whether torch has a backend of this name, which a ``native`` package may describe."""
    from accel_plugins.bridge.registration import is_taken, torch_devices

    is_registered = bool(torch_devices(name))
    if registry.named(name) or (is_taken(name) and not (is_registered and template == "native")):
        raise SetupError(
            f"torch or an installed plugin already has a backend called {name!r}. Choose another."
        )
    if importlib.util.find_spec(package):
        raise SetupError(f"its package would replace the installed {package}. Choose another name.")
    return is_registered


def _device_to_wrap(backend: str, device_type: str | None, imports: Sequence[str], is_observed: bool) -> str:
    from accel_plugins.bridge.registration import torch_devices

    import_modules(imports)
    plugins = [each for each in registry.named(backend) if device_type in (None, each.device_type)]
    if not all(isinstance(each, NativePlugin) for each in plugins):
        raise SetupError(f"{backend} is built with the SDK, and so is complete already.")
    devices = [each.device_type for each in plugins] or torch_devices(backend)
    if not (devices and re.fullmatch(NAME_PATTERN, backend)):
        raise SetupError(
            f"there is no backend {backend!r}. Name the package that registers it with --import."
        )
    if not (plugins or is_observed):
        raise SetupError(
            f"no plugin says what {backend} does right. Run `accel-plugins test --backend {backend} "
            "--capabilities FILE`, and pass --capabilities FILE here."
        )
    if device_type is None and len(devices) > 1:
        raise SetupError(f"{backend} serves {' and '.join(devices)}. Choose one with --device.")
    return device_type or devices[0]


def _read_observed(path: Path | None) -> str:
    """Return the file's code, without running it."""
    if path is None:
        return ""
    try:
        text = importlib.util.decode_source(path.read_bytes())
        names = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
    except (OSError, SyntaxError, ValueError) as error:
        raise SetupError(f"{path} can't be read as Python: {error}") from error
    if not {"capabilities", "Capabilities"} <= names:
        raise SetupError(
            f"{path} sets no `capabilities`. `accel-plugins test --capabilities` writes such a file."
        )
    return text


def _render(
    name: str, package: str, template: str, device_type: str, values: dict[str, object]
) -> dict[Path, str]:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    values |= {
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
