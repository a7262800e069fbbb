"""What a process holds, to be compared before and after. A count would also change with a passing thread."""

import contextlib
import os
import threading
from pathlib import Path


def resources():
    """Return this process's Python threads, open files and mappings of shared memory, each by identity."""
    found = {*threading.enumerate()}
    found |= {line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/#" in line}
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # it has been closed since, as the listing's own has
            found.add((descriptor, os.readlink(f"/proc/self/fd/{descriptor}")))
    return found
