import ctypes
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import accel_plugins
from accel_plugins.bridge.release import bridge_name
from ranks import run_ranks
from toy_backends import init


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_PLUGINS_CACHE", str(tmp_path / "cache"))
    (path := tmp_path / "answer.cpp").write_text('extern "C" int answer() { return 42; }')
    return path


def compiler_that(folder, first_does):
    (path := folder / "compiler").write_text(f'#!/bin/sh\n{first_does}\nexec c++ "$@"\n')
    path.chmod(0o755)
    return str(path)


def test_builds_that_start_together_compile_once(source, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", compiler_that(tmp_path, f"echo run >> {tmp_path}/runs"))
    with ThreadPoolExecutor(4) as pool:
        (library,) = set(pool.map(accel_plugins.build_extension, [source] * 4))
    assert ctypes.CDLL(str(library)).answer() == 42
    assert (tmp_path / "runs").read_text() == "run\n"


def test_a_build_that_was_killed_is_not_in_the_way(source, tmp_path):
    killer = compiler_that(
        tmp_path, f'for last; do :; done; echo half > "$last"; kill -{signal.SIGKILL} $PPID; exit'
    )
    run_ranks(lambda rank, size: accel_plugins.build_extension(source), 1, env={"CXX": killer}, may_die=[0])
    assert any(name.endswith(".partial") for name in os.listdir(tmp_path / "cache"))
    assert ctypes.CDLL(str(accel_plugins.build_extension(source))).answer() == 42


def test_a_compilers_complaint_is_shown(source):
    source.write_text("this is not C++")
    with pytest.raises(accel_plugins.SetupError, match=r"this is not C\+\+"):
        accel_plugins.build_extension(source)


def test_only_the_cpp_bridge_needs_a_compiler(tmp_path):
    def main(rank, size):
        if bridge_name() == "Python":
            return init("shm", rank, size)
        with pytest.raises(accel_plugins.SetupError, match=r"Install one .* or use torch 2\.14"):
            return init("shm", rank, size)

    run_ranks(main, 1, env={"CXX": "no-such-compiler", "ACCEL_PLUGINS_CACHE": str(tmp_path)})
