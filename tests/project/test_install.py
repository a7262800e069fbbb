"""Installs the project as a user would, outside the checkout. Only its dependencies are borrowed."""

import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def run(*command, cwd, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A wheel, an sdist and a git URL, from the files that are in the checkout now."""
    folder = tmp_path_factory.mktemp("release")
    shutil.copytree(ROOT, folder / "project", ignore=shutil.ignore_patterns(".venv*", ".git", "*_cache"))
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "project", cwd=folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        run("git", *command, cwd=folder / "project")
    (wheel,), (sdist,) = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://{folder}/project"}


@pytest.fixture
def environment(tmp_path):
    venv.create(tmp_path / "env")
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    for folder in reversed([Path(each) for each in sys.path if each.endswith("site-packages")]):
        for entry in folder.iterdir():
            is_ours = "accel_" in entry.name or entry.suffix == ".pth" or entry.name == "__pycache__"
            if not is_ours and not (site / entry.name).exists():
                (site / entry.name).symlink_to(entry)
    return tmp_path / "env/bin"


def test_the_wheel_holds_what_is_needed_at_run_time_and_no_stray_package(sources):
    names = zipfile.ZipFile(sources["wheel"]).namelist()
    assert all(name.startswith("accel_") for name in names)
    assert {
        "accel_plugins/py.typed",
        "accel_plugins/csrc/work_queue.h",
        "accel_plugins/include/accel_plugins.h",
        "accel_shm/csrc/shm.cpp",
    } <= set(names)
    assert sum(name.startswith("accel_shm/libshm-") for name in names) == 1
    templates = {path.relative_to(ROOT) for path in (ROOT / "templates").rglob("*") if path.is_file()}
    assert {f"accel_plugins/{path}" for path in templates} <= set(names)


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_commands_work_and_an_uninstall_leaves_torch_as_it_was(sources, source, environment, tmp_path):
    python, command = environment / "python", environment / "accel-plugins"
    tables = "from torch.distributed import Backend as B; print(B.backend_list, B.default_device_backend_map)"
    before = run(python, "-c", tables, cwd=tmp_path)
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", sources[source], cwd=tmp_path)
    assert "relay" in run(python, "-c", tables, cwd=tmp_path)

    assert "compiled_path" in run(command, "build", cwd=tmp_path)
    assert "shm on cpu takes the" in run(command, "doctor", cwd=tmp_path)
    assert "all_reduce" in run(command, "explain", "all_reduce", "--backend", "shm", cwd=tmp_path)
    run(command, "new", "acme", "--template", "ccl", cwd=tmp_path)
    assert (tmp_path / "acme/pyproject.toml").exists()
    run(
        command,
        "test",
        "--device",
        "sim",
        "--world-size",
        "2",
        "-k",
        "barrier",
        "--json",
        "r.json",
        cwd=tmp_path,
    )
    runs = json.loads((tmp_path / "r.json").read_text())["runs"]
    assert "simccl" in {each["backend"] for each in runs}

    run(python, "-m", "pip", "uninstall", "--yes", "accel-plugins", cwd=tmp_path)
    assert run(python, "-c", tables, cwd=tmp_path) == before


def test_an_install_without_a_compiler_has_a_working_shm(sources, environment, tmp_path):
    """It takes the compiler from PyPI, as pip's own isolated build does."""
    install = environment / "python", "-m", "pip", "install", "--no-deps", "--no-cache-dir", sources["sdist"]
    run(*install, cwd=tmp_path, CXX="no-such-compiler")
    suite = environment / "accel-plugins", "test", "--backend", "shm", "--world-size", "2", "-k", "all_reduce"
    assert "passed" in run(*suite, cwd=tmp_path, CXX="no-such-compiler")
