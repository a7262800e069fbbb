"""Time and memory of ``replay --dry-run`` on generated Execution Traces of 100 MB and 1 GB.

python benchmarks/trace_size.py
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from figure import Figure

#: A training step has some fifty operators for each collective.
OPERATORS_PER_CALL = 50
RANKS = 2


def node(name: str, values: list[Any], types: list[str]) -> str:
    """Return a node's text, with ``#`` for its id."""
    side = {"values": values, "shapes": [[1024, 1024]] * len(values), "types": types}
    attributes = [{"name": key, "type": "uint64", "value": 1} for key in ("rf_id", "seq_id", "scope", "tid")]
    fields = {"id": "#", "name": name, "ctrl_deps": 1, "inputs": side, "outputs": side, "attrs": attributes}
    return json.dumps(fields).replace('"#"', "#")


def write_trace(path: Path, rank: int, size: int) -> None:
    tensor = [1, 2, 0, 1 << 20, 4, "cuda:0"]
    details = [["#", False], ["0", "default_pg"], rank]
    ending = [[], [], 0, 1, RANKS, True]
    types = ["Tuple", "Tuple", "Int", "String", *["Other"] * len(ending)]
    operator = node("aten::mm", [tensor, tensor], ["Tensor(float)"] * 2)
    call = node("record_param_comms", [tensor, *details, "allreduce", *ending], ["Tensor(float)", *types])
    wait = node("record_param_comms", [*details, "wait", *ending], types)
    filler = ",\n".join([operator.replace("#", "0")] * OPERATORS_PER_CALL)
    with path.open("w") as file:
        file.write('{"schema": "1.1.1", "nodes": [')
        for number in range(size // len(filler + call + wait)):
            file.write(",\n".join([filler, *(text.replace("#", str(number)) for text in (call, wait)), ""]))
        file.write(operator.replace("#", "0") + "]}")


def measure(size: int) -> tuple[float, float]:
    """Return the CPU seconds and the peak MiB."""
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(RANKS):
            write_trace(Path(folder, f"rank{rank}.json"), rank, size // RANKS)
        with subprocess.Popen(
            [sys.executable, "-m", "accel_plugins", "replay", "--dry-run", folder]
        ) as command:
            _, status, usage = os.wait4(command.pid, 0)
            command.returncode = os.waitstatus_to_exitcode(status)
    if command.returncode:
        sys.exit(command.returncode)
    seconds, memory = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    print(f"{size // 10**6} MB: {seconds:.1f} s of CPU, {memory:.0f} MiB")
    return seconds, memory


def main() -> None:
    small, large = measure(10**8), measure(10**9)
    figures = [
        Figure(f"{what} for ten times the trace", after / before, at_most=11)
        for what, before, after in zip(("time", "memory"), small, large, strict=True)
    ]
    print(*figures, sep="\n")
    sys.exit(0 if all(figure.met for figure in figures) else 1)


if __name__ == "__main__":
    main()
