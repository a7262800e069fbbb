"""The directions in which the project's packages may depend on each other."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import accel_plugins

ROOT = Path(__file__).parents[2]
SDK = sorted((ROOT / "accel_plugins").rglob("*.py"))
PLUGINS = sorted((ROOT / "plugins").rglob("*.py"))
BESIDE_THE_PATH = ("conformance", "bench", "replay", "cost", "launch", "cli", "ccl")
FORBIDDEN = {
    "engine": {"bridge", "detection", *BESIDE_THE_PATH},
    "bridge": set(BESIDE_THE_PATH),
    **{part: {"engine", "bridge", "cli"} - {part} for part in BESIDE_THE_PATH},
}


def imports(path):
    """Return the dotted name of everything that a file imports, wherever in it."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which this test can't follow"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def test_the_sdk_imports_no_plugin():
    packages = {path.name for path in (ROOT / "plugins").iterdir()}
    assert {"accel_shm", "accel_gloo"} <= packages
    assert not [(path, name) for path in SDK for name in imports(path) if name.split(".")[0] in packages]


def test_plugins_import_only_the_public_api():
    public = {"accel_plugins", *(f"accel_plugins.{name}" for name in accel_plugins.__all__)}
    used = {name for path in PLUGINS for name in imports(path) if name.startswith("accel_plugins")}
    assert used and used <= public


@pytest.mark.parametrize("part", FORBIDDEN)
def test_each_part_keeps_to_its_side(part):
    used = {name for path in (ROOT / "accel_plugins" / part).rglob("*.py") for name in imports(path)}
    if part == "launch":  # a rank must load what it is to test, and compile the bridge outside any timeout
        used -= {"accel_plugins.bridge.registration.load_native", "accel_plugins.bridge.prepare_bridge"}
    parts = {name.split(".")[1] for name in used if name.startswith("accel_plugins.")}
    assert parts and not parts & FORBIDDEN[part]


def test_only_the_bridge_touches_the_private_side_of_c10d():
    private = re.compile(r"_distributed_c10d|distributed_c10d\._|Backend\._plugins")
    users = {path.parent.name for path in SDK if private.search(path.read_text())}
    assert users == {"bridge", "cost"}  # Inductor's graphs refer to groups by name


def test_help_answers_without_importing_torch():
    script = """
import sys
from accel_plugins.cli import main
for command in ([], *([name] for name in main.list_commands(None))):
    main([*command, "--help"], standalone_mode=False)
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Usage:") == 7
