"""What import-linter can't see. Its contracts, in pyproject.toml, hold the directions of imports."""

import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SDK = sorted((ROOT / "accel_plugins").rglob("*.py"))


def test_every_class_has_a_docstring():
    paths = [*SDK, *(ROOT / "plugins").rglob("*.py")]
    nodes = [(path.name, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    classes = [(name, node) for name, node in nodes if isinstance(node, ast.ClassDef)]
    assert classes and not [(name, node.name) for name, node in classes if not ast.get_docstring(node)]


def test_only_the_bridge_touches_the_private_side_of_c10d():
    private = re.compile(r"_distributed_c10d|distributed_c10d\._|Backend\._plugins")
    users = {path.relative_to(ROOT).parts[1] for path in SDK if private.search(path.read_text())}
    # Inductor's graphs refer to groups by name, and the suite looks into torch's registry of Works.
    assert users == {"bridge", "support", "cost", "conformance"}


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
    assert result.stdout.count("Usage:") == 10
