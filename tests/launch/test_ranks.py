import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from accel_plugins import SetupError
from accel_plugins.launch import RankFailure, Ranks, resolve_target, values

HERE = str(Path(__file__).parent)
ENVIRONMENT = {**os.environ, "PYTHONPATH": HERE}


@pytest.fixture(scope="module")
def ranks():
    with pytest.MonkeyPatch.context() as patch, Ranks(resolve_target("gloo", world_size=2)) as ranks:
        patch.syspath_prepend(HERE)
        yield ranks


def test_results_come_back_in_rank_order_and_ranks_exit_cleanly(ranks):
    assert values(ranks.call("launch_jobs:add_ranks", 10, timeout=60)) == [(0, 21), (1, 21)]
    assert [reply.status for reply in ranks.stop()] == ["returned", "returned"]


@pytest.mark.parametrize(
    ("how", "timeout", "expected"),
    [
        ("segfault", 60, "was killed by SIGSEGV"),
        ("raise", 60, "raised KeyError"),
        ("hang", 2, "gave no answer"),
    ],
)
def test_a_failure_names_the_rank_keeps_its_stack_and_output_and_costs_one_call(
    ranks, how, timeout, expected
):
    values(ranks.call("launch_jobs:add_ranks", 0, timeout=60))
    with pytest.raises(RankFailure, match=f"rank 1 {expected}") as failure:
        values(ranks.call("launch_jobs:fail_on_rank_one", how, timeout=timeout))
    assert "in fail_on_rank_one" in str(failure.value)
    assert "last words" in str(failure.value)
    assert values(ranks.call("launch_jobs:add_ranks", 0, timeout=60)) == [(0, 1), (1, 1)]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"backend": "nonesuch"}, "knows the backend 'nonesuch'"),
        ({"device_type": "cuda:0"}, "no index"),
        ({"imports": ["no_such_module"]}, "--import no_such_module failed"),
    ],
)
def test_a_wrong_request_says_why(arguments, expected):
    with pytest.raises(SetupError, match=expected):
        resolve_target(**arguments)


def test_a_shell_from_srun_may_start_its_own_ranks(monkeypatch):
    for name, value in {"PROCID": "0", "LOCALID": "0", "STEP_NUM_TASKS": "1", "PTY_PORT": "1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    target = resolve_target("gloo", world_size=4)
    assert (target.world_size, target.placement) == (4, None)


def test_a_rank_with_no_world_size_does_not_run_the_command_alone(monkeypatch):
    monkeypatch.setenv("PALS_RANKID", "0")
    with pytest.raises(SetupError, match="Set WORLD_SIZE"):
        resolve_target("gloo")


def script(function, argument):
    return (
        "from accel_plugins.launch import *;"
        f"print(run_on_ranks('launch_jobs:{function}', [{argument!r}], resolve_target('gloo', None, 2), 100))"
    )


def is_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_or_file_outlives_the_command(tmp_path, ending):
    (tmp_path / "temp").mkdir()
    command = [sys.executable, "-c", script("record_processes_and_sleep", str(tmp_path))]
    with subprocess.Popen(command, env={**ENVIRONMENT, "TMPDIR": str(tmp_path / "temp")}) as parent:
        try:
            wait_until(lambda: len(list(tmp_path.glob("ids*"))) == 2)
        finally:
            parent.send_signal(ending)
    process_ids = [word for file in tmp_path.glob("ids*") for word in file.read_text().split()]
    wait_until(lambda: not any(map(is_running, process_ids)))
    wait_until(lambda: not list((tmp_path / "temp").glob("accel-plugins-*")))


@pytest.mark.slow
def test_under_mpirun_the_given_ranks_are_used():
    with socket.create_server(("127.0.0.1", 0)) as server:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "PMI_SIZE": "2"}
    copies = [
        subprocess.Popen(
            [sys.executable, "-c", script("add_ranks", 1)],
            env={**ENVIRONMENT, **shared, "PMI_RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    assert [copy.communicate(timeout=200)[0] for copy in copies] == ["[(0, 3), (1, 3)]\n"] * 2
