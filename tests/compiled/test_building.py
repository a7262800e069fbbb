"""When the compiled path is built and used, and what ``doctor`` says of it."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from accel_plugins import SetupError
from accel_plugins.bridge.release import bridge_name
from accel_plugins.ccl import compiled as ccl
from accel_plugins.loading import compiler
from python_frames import engine_frames
from ranks import run_ranks
from toy_backends import init


@pytest.fixture
def cache(tmp_path):
    """Return the variables of a cache that lacks only the engine's library, and of a stand-in compiler."""
    own = compiler.COMPILED_PATH
    tables = [compiler.Build(ccl.SOURCE, is_tuned=True)]
    bridges = [compiler.CPP_BRIDGE] if bridge_name() == "C++" else []
    (folder := tmp_path / "cache").mkdir()
    for library in (each.make() for each in (*tables, *bridges)):
        (folder / library.name).symlink_to(library)
    (stand_in := tmp_path / "compiler").write_text(
        f'#!/bin/sh\necho run >> {tmp_path}/runs; sleep 1; for last; do :; done; cp {own.make()} "$last"\n'
    )
    stand_in.chmod(0o755)
    return {"ACCEL_PLUGINS_CACHE": str(folder), "CXX": str(stand_in), "ACCEL_PLUGINS_COMPILED": ""}


def command(env, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "accel_plugins", *arguments],
        env={**os.environ, **env},
        capture_output=True,
        text=True,
        check=False,
        timeout=200,
    )


def is_compiled(rank, size):
    dist.all_reduce(total := torch.ones(1))
    with engine_frames() as frames:
        dist.all_reduce(total)
    assert total.item() == size**2
    return not frames


def test_it_is_used_once_build_has_run_and_doctor_says_so(cache, tmp_path):
    def doctor():
        shown = command(cache, "doctor", "--json", tmp_path / "doctor.json").stdout
        plugins = json.loads((tmp_path / "doctor.json").read_text())["plugins"]
        return shown, next(each["path"]["compiled"] for each in plugins if each["name"] == "shm")

    assert run_ranks(is_compiled, 2, "shm", env={**cache, "CXX": "no-such-compiler"}) == [False] * 2
    shown, is_in_use = doctor()
    assert not is_in_use and "shm on cpu takes the Python path: `accel-plugins build`" in shown
    refused = command({**cache, "CXX": "no-such-compiler"}, "build")
    assert refused.returncode == 2 and "'no-such-compiler' was not found" in refused.stderr
    assert "Compiling compiled_path.cpp" in command(cache, "build").stdout
    assert run_ranks(is_compiled, 2, "shm", env={**cache, "CXX": "no-such-compiler"}) == [True] * 2
    shown, is_in_use = doctor()
    assert is_in_use and "shm on cpu takes the compiled path" in shown
    assert run_ranks(is_compiled, 2, "shm", env={**cache, "ACCEL_PLUGINS_COMPILED": "0"}) == [False] * 2


def wait_for(pattern, folder):
    deadline = time.monotonic() + 120
    while not list(Path(folder).glob(pattern)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_first_job_has_it_built_once_and_the_second_uses_it(cache, tmp_path):
    assert run_ranks(is_compiled, 2, "shm", env=cache) == [False] * 2
    wait_for("compiled_path-*.so", cache["ACCEL_PLUGINS_CACHE"])
    assert run_ranks(is_compiled, 2, "shm", env=cache) == [True] * 2
    assert (tmp_path / "runs").read_text() == "run\n"


def test_a_compiler_that_fails_fails_no_job_and_is_not_started_again(cache, tmp_path):
    Path(cache["CXX"]).write_text(f"#!/bin/sh\necho run >> {tmp_path}/runs; exit 1\n")
    for _ in range(2):
        assert run_ranks(is_compiled, 1, "shm", env=cache) == [False]
        wait_for("*.failed", cache["ACCEL_PLUGINS_CACHE"])
    assert (tmp_path / "runs").read_text() == "run\n"


def test_a_plugins_package_can_carry_it_to_a_host_with_no_compiler_and_no_cache(tmp_path):
    (package := tmp_path / "accel_acme").mkdir()
    (package / "__init__.py").write_text(
        "from accel_plugins import register\nfrom accel_shm import Shm\n\n@register\nclass Acme(Shm):\n    "
        "name = 'acme'\n"
    )
    assert command({}, "build", "--into", package / "built").returncode == 0

    def main(rank, size):
        sys.path.append(str(tmp_path))
        import accel_acme  # noqa: F401

        init("acme", rank, size)
        return is_compiled(rank, size)

    bare = {
        "ACCEL_PLUGINS_CACHE": str(tmp_path / "cache"),
        "CXX": "no-such-compiler",
        "ACCEL_PLUGINS_COMPILED": "",
    }
    assert run_ranks(main, 2, env=bare) == [True] * 2


def test_ranks_that_demand_it_compile_it_once(cache, tmp_path):
    assert run_ranks(is_compiled, 4, "shm", env={**cache, "ACCEL_PLUGINS_COMPILED": "1"}) == [True] * 4
    assert (tmp_path / "runs").read_text() == "run\n"


@pytest.mark.parametrize(("setting", "words"), [("1", "or unset ACCEL_PLUGINS_COMPILED"), ("auto", "0 or 1")])
def test_a_setting_that_cannot_be_met_is_refused(cache, setting, words):
    def main(rank, size):
        with pytest.raises(SetupError, match=words):
            init("shm", rank, size)

    run_ranks(main, 1, env={**cache, "ACCEL_PLUGINS_COMPILED": setting, "CXX": "no-such-compiler"})


def spoil_by_cutting(library):
    library.write_bytes(library.read_bytes()[:9000])


def spoil_for_this_machine(library):
    library.write_bytes((junk := b"another machine's") + hashlib.sha256(junk).digest())


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (spoil_by_cutting, "it is damaged"),
        (spoil_for_this_machine, "it can't be loaded"),
        (lambda library: library.chmod(0o666), "other users can write to"),
        pytest.param(
            lambda library: os.chown(library, 12345, -1),
            "belongs to another user",
            marks=pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away"),
        ),
    ],
)
def test_a_library_that_is_spoilt_or_open_to_others_is_not_loaded_and_is_built_again(cache, spoil, words):
    def main(rank, size):
        with pytest.warns(UserWarning, match=words):
            init("shm", rank, size)
        return is_compiled(rank, size)

    own = compiler.COMPILED_PATH.make()
    spoil(Path(shutil.copy(own, cache["ACCEL_PLUGINS_CACHE"])))
    assert run_ranks(main, 2, env=cache) == [False] * 2
    assert run_ranks(is_compiled, 2, "shm", env={**cache, "ACCEL_PLUGINS_COMPILED": "1"}) == [True] * 2


def test_nothing_is_built_in_a_folder_that_others_can_write_to(cache):
    def main(rank, size):
        with pytest.raises(SetupError, match=r"other users can write to .*Set ACCEL_PLUGINS_CACHE"):
            init("shm", rank, size)

    os.chmod(cache["ACCEL_PLUGINS_CACHE"], 0o777)
    run_ranks(main, 1, env={**cache, "ACCEL_PLUGINS_COMPILED": "1"})
