"""What the autoload hook adds to ``import torch``, with every installed plugin."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
from collections.abc import Iterator

from figure import Figure

# Two imports differ by more than the hook takes, so both parts are timed in one process, with autoload off.
# torch searches for entry points with or without this package, so that counts as its own time.
SCRIPT = """
import time
start = time.perf_counter()
import torch
from importlib.metadata import entry_points
(hook,) = entry_points(group="torch.backends", name="accel_plugins")
imported = time.perf_counter()
hook.load()()
print(imported - start, time.perf_counter() - imported)
"""


def measure() -> Iterator[Figure]:
    environment = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "PYTHONDONTWRITEBYTECODE": ""}
    runs = [subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment) for _ in range(6)]
    # The first run may have to write the bytecode that an installed package comes with.
    seconds = [[float(word) for word in output.split()] for output in runs[1:]]
    torch, hook = (statistics.median(part) for part in zip(*seconds, strict=True))
    print(f"import torch {torch * 1e3:.0f} ms, hook {hook * 1e3:.1f} ms")
    yield Figure("the autoload hook against import torch", 100 * hook / torch, "%", at_most=3)
