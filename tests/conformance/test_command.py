"""The suite as users start it: the command, a launcher, and pytest."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

SEARCH_PATH = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(SEARCH_PATH)}
COMMAND = [sys.executable, "-m", "accel_plugins", "test"]
ONE_CASE = "all_reduce[float32-sum-n37]"


def run(*arguments, command=COMMAND, cwd=None, **variables):
    environment = {**ENVIRONMENT, **variables}
    return subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, env=environment, cwd=cwd
    )


def runs_in(report):
    return json.loads(report.read_text())["runs"]


@pytest.mark.slow
def test_every_backend_that_is_present_is_run_and_reported(tmp_path):
    files = {option: tmp_path / option for option in ("json", "html", "markdown")}
    options = [word for option, path in files.items() for word in (f"--{option}", path)]
    result = run("--world-size", 2, "-k", ONE_CASE, *options)
    assert result.returncode == 0, result.stdout + result.stderr
    runs = {each["backend"]: each for each in runs_in(files["json"])}
    assert {"gloo", "relay", "shm"} <= runs.keys()
    assert [(case["id"], case["op"], case["verdict"]) for case in runs["shm"]["cases"]] == [
        (ONE_CASE, "all_reduce", "pass")
    ]
    assert runs["gloo"]["ranks"][1]["environment"]["GLOO_SOCKET_IFNAME"] == "lo"
    assert all("relay on cpu" in text for text in (result.stdout, files["html"].read_text()))
    assert "## shm on cpu" in files["markdown"].read_text()


@pytest.mark.slow
def test_the_printed_command_reruns_a_failure():
    arguments = "--backend unplugged --device cpu --import conformance.stand_ins --world-size 2 -x"
    first = run(*arguments.split(), "-k", "bool and sum and n37")
    assert first.returncode == 1, first.stderr
    (rerun,) = [line for line in first.stdout.splitlines() if "accel-plugins test" in line]
    second = run(*shlex.split(rerun)[2:])
    assert second.returncode == 1
    assert "is 2, expected 1" in second.stdout


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-k and", "is not a -k expression"),
        ("--capabilities x.py", "describes one backend"),
        ("--json /no/such/folder/x.json", "No such file or directory"),
    ],
)
def test_a_wrong_call_exits_with_2_at_once(arguments, expected):
    result = run(*arguments.split())
    assert (result.returncode, expected in result.stderr) == (2, True)


@pytest.mark.slow
def test_too_few_devices_are_an_error_unless_ranks_may_share(tmp_path):
    arguments = ["--device", "sim", "--backend", "simccl", "--world-size", 2, "-k", ONE_CASE]
    result = run(*arguments, ACCEL_PLUGINS_SIM="1")
    assert result.returncode == 2
    assert "need 2 sim devices, but only 1 can be seen" in result.stderr

    report = tmp_path / "report.json"
    result = run(
        *arguments, "--share-devices", "--expect-devices", 2, "--json", report, ACCEL_PLUGINS_SIM="1"
    )
    (only,) = runs_in(report)
    assert [rank["device"] for rank in only["ranks"]] == ["sim:0", "sim:0"]
    assert [case["verdict"] for case in only["cases"]] == ["pass"]
    assert result.returncode == 1
    assert "has 1 sim device(s), but --expect-devices is 2" in result.stdout


@pytest.mark.slow
def test_without_a_compiler_the_rest_still_runs(tmp_path):
    no_compiler = {"CXX": "no-such-compiler", "ACCEL_PLUGINS_CACHE": str(tmp_path), "ACCEL_PLUGINS_SIM": "2"}
    result = run("--world-size", 2, "-k", ONE_CASE, **no_compiler)
    assert result.returncode == 2
    assert "gloo on cpu: 1 case" in result.stdout
    assert "simccl on sim" in result.stderr
    assert "'no-such-compiler' was not found" in result.stderr


@pytest.mark.slow
def test_ctrl_c_keeps_the_results_so_far(tmp_path):
    (tmp_path / "pause.py").write_text(
        "import pathlib, time, accel_plugins\n"
        "def cases(setting):\n"
        "    yield accel_plugins.Case(op='pause', run=pause)\n"
        "def pause(context):\n"
        "    pathlib.Path('paused').touch()\n"
        "    time.sleep(600)\n"
    )
    arguments = (
        f"--backend gloo --world-size 2 --cases pause --timeout 200 --json r.json -k 'pause or {ONE_CASE}'"
    )
    with subprocess.Popen([*COMMAND, *shlex.split(arguments)], cwd=tmp_path) as process:
        while not (tmp_path / "paused").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert [case["id"] for case in runs_in(tmp_path / "r.json")[0]["cases"]] == [ONE_CASE]


@pytest.mark.slow
def test_under_torchrun_a_crash_costs_one_case_too(tmp_path):
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, *torchrun.split(), "--local-addr", "127.0.0.1", *COMMAND[1:]]
    report = tmp_path / "report.json"
    arguments = ["--backend", "gloo", "--cases", "conformance.stand_ins", "--json", report]
    result = run(*arguments, "-k", "(dying and number0) or sound or exit_status", command=command)
    assert [case["verdict"] for case in runs_in(report)[0]["cases"]] == ["crash", "pass", "pass"]
    assert result.stdout.count("rank 1 was killed by SIGSEGV") == 1


@pytest.mark.slow
def test_one_line_makes_it_a_pytest_suite(tmp_path):
    selection = f"sound or dying[number0] or {ONE_CASE} or (all_reduce and sum and n37 and (int16 or bool))"
    (tmp_path / "test_mine.py").write_text(
        "import accel_plugins\n"
        "test_conformance = accel_plugins.conformance_tests(\n"
        f"    'gloo', world_size=2, cases=['conformance.stand_ins'], select={selection!r})\n"
    )
    pytest_command = [sys.executable, "-m", "pytest", "-q"]
    first = run("--junitxml", "junit.xml", "-k", "not float32", command=pytest_command, cwd=tmp_path)
    assert "1 failed, 1 passed, 1 skipped, 1 deselected, 1 xfailed" in first.stdout
    (failure,) = ElementTree.parse(tmp_path / "junit.xml").iter("failure")
    assert "rank 1 was killed by SIGSEGV" in failure.text
    last_line = run("--lf", "-x", command=pytest_command, cwd=tmp_path).stdout.splitlines()[-1]
    assert last_line.startswith("1 failed")
    assert "passed" not in last_line


@pytest.mark.slow
def test_under_pytest_too_refusals_alone_are_no_success(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import accel_plugins\n"
        "test = accel_plugins.conformance_tests('gloo', world_size=2, select='all_reduce[int16-sum-n37]')\n"
    )
    result = run(command=[sys.executable, "-m", "pytest"], cwd=tmp_path)
    assert (result.returncode, "Nothing of substance passed" in result.stdout) == (1, True)


def test_it_is_no_pytest_plugin():
    from importlib.metadata import distribution

    assert not distribution("accel-plugins").entry_points.select(group="pytest11")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", "shm"])
def test_the_whole_default_level_passes(tmp_path, backend):
    report = tmp_path / "report.json"
    result = run("--backend", backend, "--world-size", 3, "--timeout", 100, "--json", report)
    assert result.returncode == 0, result.stdout + result.stderr
    (only,) = runs_in(report)
    assert sum(case["verdict"] == "pass" for case in only["cases"]) >= 3000
    assert only["notes"] == []


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_suite_passes_on_the_capabilities_that_it_wrote(tmp_path):
    observed, report = tmp_path / "observed.py", tmp_path / "report.json"
    common = [
        "--device",
        "cpu",
        "--world-size",
        2,
        "-k",
        "broadcast or reduce_scatter_tensor or random0",
    ]
    first = run(
        "--backend", "unplugged", "--import", "conformance.stand_ins", *common, "--capabilities", observed
    )
    assert first.returncode == 1, first.stderr
    second = run(
        "--backend", "pasted", "--import", "conformance.pasted", *common, "--json", report, OBSERVED=observed
    )
    assert second.returncode == 0, second.stdout + second.stderr
    (only,) = runs_in(report)
    assert sum(case["verdict"] == "pass" and case["declared"] for case in only["cases"]) > 500
    assert not [note for note in only["notes"] if "known fault" in note]


def test_an_exception_of_any_class_is_an_error_and_junit_says_so(tmp_path):
    selection = "--cases", "conformance.odd_cases", "-k", f"odd or {ONE_CASE}"
    result = run("--backend", "shm", "--world-size", 2, *selection, "--junit", tmp_path / "report.xml")
    (suite,) = ElementTree.parse(tmp_path / "report.xml").getroot()
    assert (result.returncode, suite.get("tests"), suite.get("errors")) == (1, "4", "3")
    assert {(each.get("type"), each.get("message")) for each in suite.iter("error")} == {
        ("error", f"rank 0: {words}")
        for words in ("SystemExit: 3", "KeyboardInterrupt: from the case", "BaseException: ? <b>odd</b>")
    }


@pytest.mark.slow
def test_without_a_terminal_it_shows_progress_and_sigterm_leaves_the_report(tmp_path):
    words = ["--backend", "shm", "--world-size", "2", "--cases", "conformance.odd_cases", "-k", "slow"]
    command = [*COMMAND, *words, "--json", tmp_path / "report.json"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as process:
        assert " of 1,000 done, 0 failed" in process.stdout.readline()
        process.terminate()
        assert "Not finished" in process.stdout.read()
    assert process.returncode == 128 + signal.SIGTERM
    assert 0 < len(runs_in(tmp_path / "report.json")[0]["cases"]) < 1000


def test_one_rank_is_no_pass():
    result = run("--backend", "shm", "--world-size", 1, "-k", ONE_CASE)
    assert result.returncode == 1 and result.stdout.splitlines()[1].startswith("One rank moves no data")
