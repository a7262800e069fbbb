"""Two hosts, played by two containers with a virtual cable between them."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.slow

# Every operation on one dtype and a few sizes, and a death on each host.
SELECTION = "(int64 and (n37 or n512 or n1)) or (dead_peer and recovery)"
GROUP_TIMEOUT = 10
CUT_JOB = f"""
import json, pathlib, sys, time
from datetime import timedelta
import torch, torch.distributed as dist

dist.init_process_group("relay")
group = dist.new_group(timeout=timedelta(seconds={GROUP_TIMEOUT}))
folder, rank, tensor = pathlib.Path(sys.argv[1]), dist.get_rank(), torch.zeros(2**22)
try:
    while True:
        dist.all_reduce(tensor, group=group)
        (folder / f"running{{rank}}").touch()
except Exception as error:
    ending = {{"type": type(error).__name__, "text": str(error), "time": time.monotonic()}}
    (folder / f"ending{{rank}}").write_text(json.dumps(ending))
dist.destroy_process_group()
"""
ISLANDS_JOB = """
import pathlib, sys, torch, torch.distributed as dist, accel_plugins

dist.init_process_group("shm")
dist.all_reduce(total := torch.tensor([1]))
island = accel_plugins.get_communicator().group.global_ranks
pathlib.Path(sys.argv[1], f"island{dist.get_rank()}").write_text(f"{island} {total.item()}")
dist.destroy_process_group()
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True, timeout=30)


class Hosts:
    def __init__(self, folder):
        self.names = [f"accel-plugins-{os.getpid()}-{node}" for node in range(2)]
        self.folder = folder
        self.launchers = []

    def connect(self):
        for name in self.names:
            ip("netns", "add", name)
        first, second = self.names
        ip("-n", first, "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", second)
        for node, name in enumerate(self.names):
            ip("-n", name, "address", "add", f"192.0.2.{node + 1}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            ip("-n", name, "link", "set", "lo", "up")

    def torchrun(self, ranks_per_host, *job):
        for node, name in enumerate(self.names):
            command = ["ip", "netns", "exec", name, "unshare", "--ipc"]
            command += [sys.executable, "-m", "torch.distributed.run"]
            command += ["--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={ranks_per_host[node]}"]
            command += ["--master-addr=192.0.2.1", *job]
            with open(self.folder / f"node{node}.log", "w") as log:
                environment = {**os.environ, "GLOO_SOCKET_IFNAME": "cable"}
                self.launchers.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))

    def output(self):
        return "\n".join(log.read_text() for log in sorted(self.folder.glob("node*.log")))

    def wait_for_files(self, pattern, count, seconds):
        deadline = time.monotonic() + seconds
        while len(list(self.folder.glob(pattern))) < count:
            assert time.monotonic() < deadline, self.output()
            time.sleep(0.1)

    def cut(self):
        ip("-n", self.names[1], "link", "set", "cable", "down")

    def remove(self):
        for launcher in self.launchers:
            launcher.terminate()  # torchrun passes it on to its ranks
        for launcher in self.launchers:
            try:
                launcher.wait(timeout=40)
            except subprocess.TimeoutExpired:
                launcher.kill()
        for name in self.names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True, timeout=30)


@pytest.fixture
def hosts(tmp_path):
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    hosts = Hosts(tmp_path)
    try:
        try:
            hosts.connect()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces are not allowed here: {error.stderr.strip()}")
        yield hosts
    finally:
        hosts.remove()


@pytest.mark.heavy
@pytest.mark.timeout(1900)
@pytest.mark.parametrize("backend", ["shm", "simccl"])
def test_the_whole_suite_passes_on_two_hosts_islands(hosts, backend, monkeypatch):
    monkeypatch.setenv("ACCEL_PLUGINS_SIM", "2" if backend == "simccl" else "")
    hosts.torchrun((2, 1), "-m", "--", "accel_plugins", "test", "--backend", backend, "--level", "all")
    assert [launcher.wait(timeout=1800) for launcher in hosts.launchers] == [0, 0], hosts.output()


@pytest.mark.parametrize("backend", ["shm", pytest.param("relay", marks=pytest.mark.heavy)])
def test_the_suite_passes_across_two_hosts(hosts, tmp_path, backend):
    report = tmp_path / "report.json"
    suite = ["test", "--backend", backend, "--level", "all", "-k", SELECTION, "--json", report]
    hosts.torchrun((2, 1), "-m", "--", "accel_plugins", *suite)

    assert [launcher.wait(timeout=250) for launcher in hosts.launchers] == [0, 0], hosts.output()
    (run,) = json.loads(report.read_text())["runs"]
    assert run["world_size"] == 3
    assert sum(case["verdict"] == "pass" for case in run["cases"]) > 100


def test_ranks_that_cannot_share_memory_are_separate_islands(hosts, tmp_path):
    (job := tmp_path / "job.py").write_text(ISLANDS_JOB)
    hosts.torchrun((1, 2), job, tmp_path)

    assert [launcher.wait(timeout=200) for launcher in hosts.launchers] == [0, 0], hosts.output()
    assert [(tmp_path / f"island{rank}").read_text() for rank in range(3)] == ["(0,) 3", *["(1, 2) 3"] * 2]


def test_every_rank_raises_in_time_when_the_link_is_cut(hosts, tmp_path):
    (job := tmp_path / "job.py").write_text(CUT_JOB)
    hosts.torchrun((2, 2), job, tmp_path)
    hosts.wait_for_files("running*", 4, seconds=200)

    hosts.cut()
    cut = time.monotonic()

    hosts.wait_for_files("ending*", 4, seconds=GROUP_TIMEOUT + 30)
    time.sleep(0.2)
    for file in tmp_path.glob("ending*"):
        ending = json.loads(file.read_text())
        assert ending["type"] == "DistBackendError", ending
        assert "all_reduce" in ending["text"]
        assert 0 < ending["time"] - cut < GROUP_TIMEOUT + 5, ending
