"""Compiles beside a job that goes on without the result. The compiler outlives the job, and yields to it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from accel_plugins.api.errors import SetupError

#: Compiling takes about 2 GiB, and a container that runs out of memory may lose all its processes.
_LEAST_MEMORY = 6 << 30


def start(command: list[str], library: Path) -> None:
    """Return at once. A build that has failed is left to ``accel-plugins build``, which shows its error."""
    if not library.with_suffix(".failed").exists() and _memory_limit() >= _LEAST_MEMORY:
        words = [sys.executable, "-m", "accel_plugins.loading.compiler", str(library), *command]
        # The shell leaves no child for this process to wait for, and no pipe of its launcher's open.
        subprocess.run(
            ["/bin/sh", "-c", '"$@" </dev/null >/dev/null 2>&1 &', "sh", *words],
            cwd="/",
            start_new_session=True,
            check=False,
        )


def run(library: Path, compile_it: Callable[[], object]) -> None:
    """In the process that ``start`` has made. Of those of many ranks, one does the work."""
    from filelock import FileLock, Timeout

    os.nice(19)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    with contextlib.suppress(Timeout), FileLock(library.with_suffix(".lock"), timeout=0):
        try:
            library.exists() or compile_it()
        except SetupError as error:
            library.with_suffix(".failed").write_text(str(error))


def _memory_limit() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)
