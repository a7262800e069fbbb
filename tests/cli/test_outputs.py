"""A finished run writes its files whatever happens to stdout, and an unusable path is refused first."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from accel_plugins.cli import main
from trace_files import Comm, write_job

OUTPUT_OPTIONS = [
    ("test", "--json"),
    ("test", "--html"),
    ("test", "--markdown"),
    ("test", "--capabilities"),
    ("bench", "--json"),
    ("bench", "--plot"),
    ("replay", "--json"),
    ("calibrate", "--json"),
    ("doctor", "--json"),
]
ASCII = "env -u PYTHONIOENCODING LC_ALL=C PYTHONUTF8=0"
FULL = "No space left on device"


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_job(tmp_path / "job", [[Comm("allreduce", (4,))]])


def shell(arguments, before="", stdout=subprocess.PIPE):
    command = f"exec {before} '{sys.executable}' -m accel_plugins {arguments}"
    return subprocess.run(command, shell=True, stdout=stdout, stderr=subprocess.PIPE, text=True, timeout=200)


def written(name="out.json"):
    return json.loads(Path(name).read_text())


@pytest.mark.parametrize(("command", "option"), OUTPUT_OPTIONS)
def test_an_unusable_path_is_refused_before_the_run(command, option):
    Path("file").touch()
    Path("dangling.png").symlink_to("absent/out.png")
    Path("loop.png").symlink_to("loop.png")
    causes = {
        "": "the path is empty",
        "job": "is a directory",
        "new/": "names a folder",
        "absent/out.png": "No such file or directory",
        "absent/../out.png": "No such file or directory",
        "dangling.png": "No such file or directory",
        "file/out.png": "Not a directory",
        "loop.png": "Too many levels of symbolic links",
        "x" * 300 + ".png": "File name too long",
        "/proc/out.png": "can't be written",
    }
    for path, cause in causes.items():
        result = CliRunner().invoke(main, [command, "--backend=absent", option, path])
        assert result.exit_code == 2
        assert f"'{option}'" in result.output and cause in result.output


def test_two_outputs_may_not_share_a_file_and_the_check_leaves_it_alone():
    Path("out").write_text("earlier")
    result = CliRunner().invoke(main, ["test", "--markdown", "new", "--json", "out", "--html", "job/../out"])
    assert result.exit_code == 2
    assert "--json writes job/../out too" in result.output
    assert Path("out").read_text() == "earlier"
    assert sorted(os.listdir()) == ["job", "out"]


def test_a_closed_pipe_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        result = shell("replay job --dry-run --json out.json", stdout=pipe)
    assert (result.returncode, result.stderr) == (0, "")
    assert written()["world_size"] == 1


@pytest.mark.parametrize(
    ("redirection", "status", "message"),
    [
        (">/dev/full", 2, f"Error: standard output could not be written: {FULL}.\n"),
        (">/dev/full 2>&1", 2, ""),
        (">&- 2>&-", 0, ""),
    ],
)
def test_a_full_or_closed_stdout_loses_no_file(redirection, status, message):
    result = shell(f"replay job --dry-run --json out.json {redirection}")
    assert (result.returncode, result.stderr) == (status, message)
    assert written()["world_size"] == 1


def test_a_file_on_a_full_disk_is_named_and_the_rest_is_still_printed():
    result = CliRunner().invoke(main, ["replay", "job", "--dry-run", "--json", "/dev/full"])
    assert result.exit_code == 2
    assert f"/dev/full could not be written: {FULL}" in result.output
    assert "1 all_reduce" in result.output


@pytest.mark.slow
def test_the_suite_writes_its_other_files_in_an_ascii_locale_with_stdin_closed():
    files = "--json /dev/full --html out.html --markdown out.md"
    result = shell(f"test --backend gloo --world-size 2 -k 'all_reduce[float32-sum-n37]' {files} <&-", ASCII)
    assert result.returncode == 2
    assert result.stderr == f"Error: /dev/full could not be written: {FULL}.\n"
    assert "+ all pass" in result.stdout
    assert all("✓" in Path(name).read_text(encoding="utf-8") for name in ("out.html", "out.md"))


@pytest.mark.slow
def test_the_benchmark_writes_its_plot_without_its_json_or_a_stdout():
    sweep = "--backend gloo --world-size 1 --collective all_reduce -e 8"
    result = shell(f"bench {sweep} --json /dev/full --plot out.svg >&-")
    assert result.returncode == 2
    assert f"/dev/full could not be written: {FULL}" in result.stderr
    assert "<svg" in Path("out.svg").read_text(encoding="utf-8")


def test_a_star_import_needs_no_pytest():
    script = (
        "import sys; sys.modules['pytest'] = None\nfrom accel_plugins import *\nconformance_tests('gloo')"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert "SetupError: conformance_tests needs pytest" in result.stderr
