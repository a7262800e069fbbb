"""The default level of the conformance suite with 4 ranks, start-up included."""

from __future__ import annotations

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from figure import Figure


def measure(backends: Sequence[str] = ("gloo", "relay", "shm")) -> Iterator[Figure]:
    for backend in backends:
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "report.json")
            command = [
                sys.executable,
                "-m",
                "accel_plugins",
                "test",
                "--backend",
                backend,
                "--world-size",
                "4",
            ]
            started, cpu_before = time.perf_counter(), _cpu_seconds()
            subprocess.run([*command, "--json", report], check=True, stdout=subprocess.DEVNULL)
            seconds = time.perf_counter() - started
            cases = json.loads(report.read_text())["runs"][0]["cases"]
        ran = sum(case["verdict"] != "skipped" for case in cases)
        yield Figure(f"cases run on {backend}", ran, unit="", at_least=3000)
        yield Figure(f"the default level on {backend}", seconds, unit=" s", at_most=60)
        yield Figure(f"its CPU time on {backend}", _cpu_seconds() - cpu_before, unit=" s")


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    for figure in measure(sys.argv[1:]) if sys.argv[1:] else measure():
        print(figure, flush=True)
